"""`optuna.log`, as Optuna and optuna-dashboard read it."""

import socket
import subprocess
from importlib import metadata
from pathlib import Path

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage

from reports.schema import TrialState
from search.execution.recorder import StudyRecorder
from search.storage import optuna_journal
from tests.support.browser import open_browser_page
from tests.support.commands import require_programs, wait_until, write_file
from tests.support.open_search import LR_RANGE, run_search, write_space

JOURNAL_PATH = Path("runs/optuna.log")
CONDITIONAL_RANGES = "optimizer: {sgd: {lr: {low: 1e-3, high: 0.1, log: true}}, adam: {lr: {low: 5e-4, high: 1e-3}}}"


@pytest.fixture(autouse=True)
def disable_mlflow(monkeypatch):
    monkeypatch.setattr("search.execution.recorder._MlflowWriter.try_logging_studies", lambda self, studies: True)


def run_search_and_update_journal(path):
    run = run_search(path)
    workspace = run.request.workspace
    StudyRecorder(run.controller.store, run.controller.studies.values(), workspace, None).finish()
    optuna_journal.update_journal(workspace)
    return run


def load_study(name):
    return optuna.load_study(study_name=name, storage=JournalStorage(JournalFileBackend(str(JOURNAL_PATH))))


def test_optuna_reads_the_states_params_curves_and_best_score_of_a_conditional_search():
    run = run_search_and_update_journal(write_space("trials: 3", CONDITIONAL_RANGES))
    study = load_study("open")
    finished = [trial for trial in run.trials if trial.outcome.status is TrialState.FINISHED]
    assert study.best_value == max(trial.outcome.scores["mAP"] for trial in finished)
    assert {trial.state.name for trial in study.trials} == {"COMPLETE", "PRUNED"}
    for exported, trial in zip(study.trials, run.trials, strict=True):
        optimizer = trial.recipe.optimizer
        assert exported.params == {"optimizer": optimizer, f"lr (optimizer={optimizer})": trial.recipe.lr}
        assert max(exported.intermediate_values.items()) == (trial.outcome.epoch, trial.outcome.scores["mAP"])


def test_the_journal_holds_every_study_and_is_rebuilt_only_when_it_is_stale(monkeypatch):
    run_search_and_update_journal(
        write_file("grid.yaml", "base: {epochs: 2}\nvary: {r: [4, 8], pooling: [avg, gem]}\nseeds: 2")
    )
    run_search_and_update_journal(write_space("trials: 2", LR_RANGE, extra_lines="objective: [mAP, parameters]\n"))
    assert len(load_study("grid").trials) == 8
    assert [direction.name for direction in load_study("open").directions] == ["MAXIMIZE", "MINIMIZE"]
    JOURNAL_PATH.write_bytes(JOURNAL_PATH.read_bytes()[:500])
    optuna_journal.update_journal(JOURNAL_PATH.parent)
    assert len(load_study("grid").trials) == 8
    monkeypatch.delattr(optuna_journal, "_serialize_studies_as_journal")
    optuna_journal.update_journal(JOURNAL_PATH.parent)


def test_a_damaged_record_is_omitted_with_a_message(capsys):
    run_search_and_update_journal(write_file("first.yaml", "base: {epochs: 2}"))
    next(Path("runs/store/studies").glob("*/record.json")).write_text("{")
    run_search_and_update_journal(write_file("second.yaml", "base: {epochs: 2}"))
    assert optuna.get_all_study_names(JournalStorage(JournalFileBackend(str(JOURNAL_PATH)))) == ["second"]
    assert "optuna.log omits first" in "".join(capsys.readouterr())


@pytest.mark.slow
@require_programs("chromium")
def test_optuna_dashboard_plots_the_curves():
    run = run_search_and_update_journal(write_space("trials: 3", LR_RANGE))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    (script,) = (file.locate() for file in metadata.files("optuna-dashboard") if file.name == "optuna-dashboard")
    command = [script, JOURNAL_PATH, "--port", str(port)]

    def is_listening():
        assert server.poll() is None
        with socket.socket() as connection:
            return connection.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command) as server:
        try:
            wait_until(is_listening)
            with open_browser_page() as page:
                page.goto(f"http://127.0.0.1:{port}/dashboard")
                page.get_by_text("0. open").click()
                plot = page.locator("#graph-intermediate-values")
                plot.locator(".scatterlayer .trace").first.wait_for(state="attached", timeout=120_000)
                curves = plot.evaluate("plot => plot.data.map(trace => [trace.x.at(-1), trace.y.at(-1)])")
        finally:
            server.kill()
    expected = [[trial.outcome.epoch, trial.outcome.scores["mAP"]] for trial in run.trials]
    assert curves == expected
