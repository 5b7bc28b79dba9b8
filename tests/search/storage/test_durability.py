"""The store loses no model or log entry, and the remedy that an error states repairs a damaged file."""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest

from mdfe.errors import InputError
from mdfe.io.storage import LocalStorage
from mdfe.training.checkpoint import WeightsFile
from reports.analysis.ranking import analyze_study
from search.execution.model_export import export_model
from search.schedulers.log_entry import LogEntry
from search.storage.garbage_collection import classify_checkpoints
from search.storage.result_store import ResultStore
from search.storage.search_log import SearchLog, read_all_logs
from search.study.trial import ResultKey
from tests.support import lookalikes
from tests.support.commands import write_file
from tests.support.driver import SimulatedKill, plan_run

OPEN_SEARCH = """
design: optimize
base: {epochs: 12, milestones: [6]}
vary: {lr: {low: 1e-5, high: 1e-2, log: true}}
budget: {trials: 3}
confirm: {top: 0}
"""
TINY_SETTINGS = ["--set=pretrained=false", "--set=width=0.125", "--set=image_size=32", "--set=padding=2"]


def compute_score_from_learning_rate(recipe, epoch):
    return 50 + 1000 * recipe.lr


def run_space(text, *arguments):
    return plan_run(write_file("space.yaml", text), *arguments, curve=compute_score_from_learning_rate).run_jobs()


def delete_disposable_files(store):
    for category, files in classify_checkpoints(store).items():
        for file in files if category.is_disposable else ():
            file.delete()


def export_reference_model(run, output_directory):
    analysis = analyze_study(run.study.create_record())
    return export_model(analysis.study, analysis.reference, None, run.controller.store, Path(output_directory))


def test_clean_keeps_the_model_of_a_row_that_ends_on_a_stored_fork():
    run_space("base: {epochs: 4, milestones: [2, 3]}")
    shorter = run_space("base: {epochs: 2, milestones: [2, 3]}")
    assert shorter.controller.epochs_trained == 0
    store = shorter.controller.store
    delete_disposable_files(store)
    assert shorter.trials[0].state_keys[-1] in store.states.list_types()
    assert len(store.states.list_types()) == 2  # The fork of epoch 3 has no result.


def test_resuming_keeps_the_model_of_a_row_that_ends_on_the_resume_point(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("tests.support.driver.MockTrainingSession.is_checkpoint_due", lambda self: True)
        patch.setattr("search.execution.worker.EVENT_INTERVAL_SECONDS", 0)
        with pytest.raises(SimulatedKill):
            plan_run(
                write_file("space.yaml", "base: {epochs: 4, milestones: []}"), curve=compute_score_from_learning_rate
            ).run_jobs(kill_after=2)
    both = plan_run(
        write_file("space.yaml", "base: {epochs: 4, milestones: []}\nvary: {epochs: [2]}"),
        curve=compute_score_from_learning_rate,
    )
    assert [both.controller.plan.get_start_epoch(trial) for trial in both.trials] == [2, 2]
    both.run_jobs(slots=2)
    expected = {trial.state_keys[-1]: "end" for trial in both.trials}
    assert both.controller.store.states.list_types() == both.controller.plan.checkpoints == expected


def test_a_resume_point_with_a_result_outlives_the_trial_that_resumes_from_it():
    """Version 0.2.0 scored a resume point without storing it as a final state."""
    state = run_space("base: {epochs: 2, milestones: []}").trials[0].state_keys[-1]
    Path(f"runs/store/checkpoints/{state}.end").rename(f"runs/store/checkpoints/{state}.resume")
    longer = run_space("base: {epochs: 4, milestones: []}")
    assert longer.controller.epochs_trained == 2
    assert state in longer.controller.store.states.list_types()


def test_eviction_keeps_a_paused_state_that_has_a_result(monkeypatch):
    run = run_space(OPEN_SEARCH)
    monkeypatch.setattr("search.schedulers.bayesian.checkpoint_eviction.MAX_PAUSED_BYTES", 0)
    select_evictable_checkpoints = run.study.scheduler.select_evictable_checkpoints
    scored_state, *other_states = sorted(select_evictable_checkpoints())
    run.controller.plan.on_result_stored(ResultKey.from_parts(scored_state, "scorer"))
    assert select_evictable_checkpoints() == set(other_states)


def test_two_drivers_keep_all_their_log_entries(tmp_path):
    logs = [SearchLog(ResultStore(str(tmp_path)), "study", "train", "scored") for _ in range(2)]
    for index in range(10):
        entry = LogEntry(key=f"state{index}-scorer", recipe={}, confirms=False, start=0, until=1)
        logs[index % 2].save_entries([entry])
        entry.ended = 1
        logs[index % 2].save_entries([entry])
    (stored,) = read_all_logs(ResultStore(str(tmp_path)))
    assert [(entry.final_state_key, entry.ended) for entry in stored] == [(f"state{index}", 1) for index in range(10)]


def test_the_search_log_refuses_an_unknown_field():
    run_space(OPEN_SEARCH)
    path = min(Path("runs/store/searches").glob("*/*.json"))
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"weight": 2}))
    with pytest.raises(InputError, match=rf"{path.name} in .* has the unknown field 'weight'"):
        run_space(OPEN_SEARCH)


def test_a_search_that_two_drivers_ran_opens_with_the_entries_of_both():
    drivers = [
        plan_run(write_file("space.yaml", OPEN_SEARCH), curve=compute_score_from_learning_rate) for _ in range(2)
    ]
    entry_count = sum(
        len(entries) for driver in drivers for entries in driver.run_jobs().study.scheduler.state.entries.values()
    )
    reopened = run_space(OPEN_SEARCH)
    assert [len(log) for log in read_all_logs(reopened.controller.store)] == [entry_count]
    assert (reopened.controller.epochs_trained, reopened.study.is_complete) == (0, True)


def test_files_of_other_programs_in_the_store_are_ignored():
    first = run_space(OPEN_SEARCH)
    for directory in [path for path in Path("runs/store").rglob("*") if path.is_dir()]:
        for name in (".DS_Store", "._000000.json", "Thumbs.db", "000000 (copy).txt"):
            (directory / name).write_bytes(b"\0\0\0\1Bud1\xff")
    second = run_space(OPEN_SEARCH)
    assert [trial.key for trial in second.trials] == [trial.key for trial in first.trials]
    assert second.controller.epochs_trained == 0
    delete_disposable_files(second.controller.store)
    assert second.trials[0].state_keys[-1] in second.controller.store.states.list_types()


def test_the_stated_remedies_repair_a_truncated_final_state_and_training_set():
    lookalikes.write_manifest(Path("own").resolve())
    arguments = write_file("space.yaml", "base: {epochs: 1, steps_per_epoch: 1}"), "--data", "own", *TINY_SETTINGS
    run = plan_run(*arguments).run_jobs()
    expected = export_reference_model(run, "expected")
    (checkpoint,), (training_set,) = (Path("runs/store", name).iterdir() for name in ("checkpoints", "training-sets"))
    for byte_count in (checkpoint.stat().st_size - 1, 0):
        os.truncate(checkpoint, byte_count)
        os.truncate(training_set, 10)
        with pytest.raises(InputError, match=r"search\.run SPACE .*--restore"):
            export_reference_model(run, f"repaired-{byte_count}")
        with pytest.raises(InputError, match="add --restore"):
            plan_run(*arguments, "--score-on", "own")
        run = plan_run(*arguments, "--restore").run_jobs()
        repaired = export_reference_model(run, f"repaired-{byte_count}")
        assert repaired.training_set == expected.training_set
        assert repaired.path.read_bytes() == expected.path.read_bytes()


def test_running_again_repairs_a_truncated_fingerprint():
    """Without its fingerprint, a result is lost to the next version of the code."""
    run_space("base: {epochs: 1}")
    (path,) = Path("runs/store/origins").iterdir()
    expected = path.read_bytes()
    os.truncate(path, 10)
    assert (run_space("base: {epochs: 1}").controller.epochs_trained, path.read_bytes()) == (0, expected)


def test_truncated_initial_weights_are_uploaded_again():
    run = plan_run(write_file("space.yaml", "base: {epochs: 1}"), curve=compute_score_from_learning_rate)
    weights = WeightsFile("hub/name", write_file("weights.bin", "content"))
    config = replace(run.worker.config, weights={weights.name: weights})
    config.upload_weights(run.controller.store)
    (path,) = Path("runs/store/weights").iterdir()
    os.truncate(path, 3)
    config.upload_weights(run.controller.store)
    assert path.read_text() == "content"


def test_an_empty_file_counts_as_absent(tmp_path):
    storage = LocalStorage(tmp_path)
    write_file("directory/empty", "")
    assert (storage.exists("directory/empty"), storage.read_file("directory/empty")) == (False, None)
    assert storage.list_file_sizes("directory") == {}
    assert (storage.create_file("directory/empty", b"content"), storage.read_file("directory/empty")) == (
        True,
        b"content",
    )
