"""The epoch loop in a worker and in final training, with the background thread that a GPU gets."""

import gc
import threading
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from mdfe.training import loop
from mdfe.training import session as session_module
from mdfe.training.session import TrainingSession
from search.execution import worker
from search.execution.events import CheckpointSaved, StateScored
from tests.support.commands import write_file
from tests.support.driver import plan_run
from tests.support.sessions import make_demo_recipe, train_final_on_cpu

RECIPE = make_demo_recipe(epochs=2, steps_per_epoch=1)
SPACE = "name: s\nseeds: 1\nbase: {epochs: 7, steps_per_epoch: 1, milestones: [3]}\nvary: {lr_decay: [0.1, 0.5]}\n"


@pytest.mark.parametrize("overlapping_devices", [(), ("cpu",)])
def test_finished_sessions_are_freed_without_the_garbage_collector(monkeypatch, overlapping_devices):
    def track_session(session, *arguments):
        initialize_session(session, *arguments)
        references.extend(map(weakref.ref, (session, session.trainer, *session.trainer.modules.parameters())))

    run, references, initialize_session = plan_run(write_file("s.yaml", SPACE)), [], TrainingSession.__init__
    torch.optim.SGD([torch.zeros(1)]).zero_grad()  # The first call imports torch's compiler, which retains frames.
    monkeypatch.setattr(loop, "OVERLAPPING_DEVICES", overlapping_devices)
    monkeypatch.setattr(TrainingSession, "__init__", track_session)
    gc.disable()
    try:
        run.run_jobs()
        assert references
        assert not [reference for reference in references if reference() is not None]
    finally:
        gc.enable()


def get_curves(run):
    histories = map(run.controller.get_history, run.trials)
    return [[(record["losses"], record.get("scores")) for record in history] for history in histories]


def test_a_worker_trains_while_it_ranks_and_emits_events_only_for_stored_data(monkeypatch):
    def train_and_notify(session, warn):
        train_epoch(session, warn)
        if session.epoch == 6:
            sixth_epoch_done.set()

    def wait_and_evaluate(*arguments, **options):
        wait_results.append(sixth_epoch_done.wait(20))  # The first evaluation is of epoch 5.
        return evaluate_features(*arguments, **options)

    def check_events(job, events):
        store = run.worker.store
        for event in events:
            if isinstance(event, CheckpointSaved):
                assert event.state_key in store.states.list_types()
            if isinstance(event, StateScored):
                assert store.get_result(f"{event.state_key}-{job.scorer_key}")
        return on_job_events(job, events)

    expected_curves = get_curves(plan_run(write_file("s.yaml", SPACE), "--output", "synchronous").run_jobs())
    run, sixth_epoch_done, wait_results = plan_run("s.yaml"), threading.Event(), []
    train_epoch, evaluate_features = TrainingSession.train_epoch, session_module.evaluate_features
    on_job_events = run.controller.on_job_events
    monkeypatch.setattr(loop, "OVERLAPPING_DEVICES", ("cpu",))
    monkeypatch.setattr(worker, "EVENT_INTERVAL_SECONDS", -1)
    monkeypatch.setattr(TrainingSession, "train_epoch", train_and_notify)
    monkeypatch.setattr(session_module, "evaluate_features", wait_and_evaluate)
    monkeypatch.setattr(run.controller, "on_job_events", check_events)
    assert get_curves(run.run_jobs()) == expected_curves
    assert set(wait_results) == {True}


def test_an_error_in_background_ranking_loses_no_epoch(demo, cache, monkeypatch):
    recipe = replace(RECIPE, epochs=6)
    monkeypatch.setattr(loop, "OVERLAPPING_DEVICES", ("cpu",))
    with monkeypatch.context() as failing_patch:
        failing_patch.setattr(session_module, "evaluate_features", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train_final_on_cpu(recipe, demo, cache, "failed")
        run = plan_run(write_file("s.yaml", SPACE))
        run.controller.commit()
        with pytest.raises(ZeroDivisionError):
            list(run.worker.run_job(job := run.controller.start_next_job()))
    assert any(key in run.worker.store.states.list_types() for key in job.state_keys[5:])
    assert list(Path("failed").glob("checkpoint-*"))
    resumed, expected = (train_final_on_cpu(recipe, demo, cache, name) for name in ("failed", "uninterrupted"))
    assert resumed["mAP"] == expected["mAP"]


def test_final_training_describes_its_initial_weights(demo, cache, capsys):
    model_path = train_final_on_cpu(RECIPE, demo, cache, "first")["model"]
    train_final_on_cpu(replace(RECIPE, pretrained=model_path), demo, cache, "second")
    assert "Starting from" in "".join(capsys.readouterr())
