import os
import re
import signal
import time
from pathlib import Path

import psutil
import pytest

from mdfe.cli import signals
from mdfe.training.session import TrainingSession
from search.execution import worker
from tests.support.commands import filter_running, start_command, wait_for_exit, wait_until, write_file
from tests.support.driver import plan_run
from tests.support.sessions import make_demo_recipe, train_final_on_cpu

SPACE = "name: two\nseeds: 1\nbase: {epochs: %d, r: 2}\nvary: {r: [2]}\n"


@pytest.mark.parametrize("signal_number", signals.STOP_SIGNALS)
def test_the_first_signal_requests_a_stop_and_a_later_one_interrupts(signal_number, monkeypatch):
    previous_handler = signal.getsignal(signal_number)
    signal.pthread_sigmask(
        signal.SIG_UNBLOCK, {signal_number}
    )  # A command that ran in this process has blocked SIGUSR1.
    with signals.StopRequest() as stop:
        assert not stop.is_requested
        signal.raise_signal(signal_number)
        signal.raise_signal(signal_number)  # A duplicate, as forwarded by a wrapper process.
        assert stop.is_requested
        monkeypatch.setattr(signals, "DEBOUNCE_SECONDS", 0)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal_number)
    assert signal.getsignal(signal_number) == previous_handler


def test_final_training_saves_the_running_epoch_and_resumes_exactly(demo, cache, monkeypatch):
    recipe, train_epoch, trained_epochs = make_demo_recipe(epochs=3), TrainingSession.train_epoch, []

    def signal_in_second_epoch(session, warn):
        trained_epochs.append(session.epoch + 1)
        if trained_epochs == [1, 2]:
            signal.raise_signal(signal.SIGTERM)
        train_epoch(session, warn)

    expected = train_final_on_cpu(recipe, demo, cache, "uninterrupted")
    monkeypatch.setattr(TrainingSession, "train_epoch", signal_in_second_epoch)
    with pytest.raises(KeyboardInterrupt):
        train_final_on_cpu(recipe, demo, cache, "interrupted")
    assert trained_epochs == [1, 2]
    assert train_final_on_cpu(recipe, demo, cache, "interrupted")["mAP"] == expected["mAP"]
    assert trained_epochs == [1, 2, 3]


def test_a_worker_saves_and_ends_its_job_on_a_stop_request(monkeypatch):
    monkeypatch.setattr(worker, "EVENT_INTERVAL_SECONDS", -1)
    run = plan_run(write_file("two.yaml", SPACE % 9), curve=lambda recipe, epoch: epoch)
    controller = run.controller
    controller.commit()
    event_stream = run.worker.run_job(job := controller.start_next_job())
    while controller.epochs_trained < 2:
        assert not controller.on_job_events(job, next(event_stream))
    assert controller.on_job_events(job, event_stream.send(True))
    assert controller.start_next_job().start_epoch == controller.epochs_trained < 4


@pytest.mark.slow
@pytest.mark.parametrize(("signal_number", "signals_children"), [(signal.SIGTERM, False), (signal.SIGUSR1, True)])
def test_a_signalled_search_loses_no_epoch(signal_number, signals_children):
    """`timeout` and a shell's `kill %1` signal the process group; Slurm signals every process of a job."""
    # The epoch must outlast the shutdown of a signalled raylet.
    arguments = write_file("two.yaml", SPACE % 1000), "--set=milestones=[2]", "--set=steps_per_epoch=50"
    process = start_command("search.run", *arguments, process_group=0)
    wait_until(lambda: list(Path().glob("runs/store/checkpoints/*.fork")) or process.poll() is not None)
    time.sleep(0.5)
    children = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal_number)
    for child in filter_running(children) if signals_children else ():
        child.send_signal(signal_number)
    result = wait_for_exit(process, 130)
    epoch = int(re.search(r"stopped after epoch (\d+)", result.stdout + result.stderr)[1])
    wait_until(lambda: not filter_running(children), 30)
    run = plan_run(*arguments)
    run.controller.commit()
    assert run.controller.start_next_job().start_epoch == epoch > 2
