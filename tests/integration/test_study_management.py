"""Listing, loading and deleting studies, on a real store with stand-in trainings."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import search
from mdfe.errors import InputError
from mdfe.io.locking import lock_directory
from reports.schema import RemainingWork
from search.execution.recorder import StudyRecorder
from tests.support.commands import ROOT, list_mlflow_runs, wait_until, write_file
from tests.support.driver import plan_run

# The grids share their reference, and `LONGER` continues it.
FIRST = "base: {epochs: 4, milestones: [2]}\nvary: {lr: [0.001]}\n"
SECOND = "base: {epochs: 4, milestones: [2]}\nvary: {lr: [0.002]}\n"
LONGER = "base: {epochs: 6, milestones: [2]}\n"
OPEN = "design: optimize\nbase: {epochs: 12}\nvary: {lr: {low: 1e-5, high: 1e-2, log: true}}\n"
OPEN += "budget: {trials: 3}\nconfirm: {top: 0}\n"


@pytest.fixture(autouse=True)
def stub_rendering_and_switch_interval(tracking, stub_rendering, monkeypatch):
    monkeypatch.setattr("sys.setswitchinterval", lambda seconds: None)


def compute_score(recipe, epoch):
    return 50 + 1000 * recipe.lr + epoch / 10


def plan_study(name, text, *arguments):
    """Return the run and its recorder."""
    run = plan_run(write_file(f"{name}.yaml", text), *arguments, curve=compute_score)
    return run, StudyRecorder(run.controller.store, [run.study], run.request.workspace, None)


def run_study(name, text, *arguments):
    run, recorder = plan_study(name, text, *arguments)
    run.run_jobs()
    recorder.finish()
    return run


def list_checkpoint_sizes(*runs):
    """Return the size of each checkpoint on the paths of `runs`; without any, of all."""
    states = {state for run in runs for trial in run.trials for state in trial.state_keys}
    paths = Path("runs/store/checkpoints").iterdir()
    return {path.name: path.stat().st_size for path in paths if not runs or path.stem in states}


def test_the_list_has_each_study_with_its_shared_checkpoints(command):
    assert command("search.list")[0] == {"studies": []}
    runs = run_study("first", FIRST), run_study("[b]second", SECOND, "--seeds=2")
    document, messages = command("search.list")
    assert document["studies"] == [
        {
            "study": name,
            "experiment": f"{name} (demo)",
            "state": "finished",
            "trials": trial_count,
            "gpu_hours": pytest.approx(trial_count * 4 * 36 / 3600),
            "disk_bytes": sum(list_checkpoint_sizes(run).values()),
            "recommended": row,
        }
        for name, run, trial_count, row in zip(
            ("first", "[b]second"), runs, (2, 4), ("lr=0.001", "lr=0.002"), strict=True
        )
    ]
    assert sum(entry["disk_bytes"] for entry in document["studies"]) > sum(list_checkpoint_sizes().values())
    assert "[b]second (demo)" in messages


@pytest.mark.slow
def test_the_list_imports_no_slow_library():
    run_study("first", FIRST)
    arguments = [sys.executable, "-X", "importtime", "-m", "search.list", "--output", Path("runs").resolve()]
    subprocess.run(arguments, cwd=ROOT, check=True, capture_output=True)  # The first call marks the workspace.
    output = subprocess.run(arguments, cwd=ROOT, check=True, capture_output=True, text=True)
    modules = {line.rpartition("|")[2].strip() for line in output.stderr.splitlines()}
    assert ("first (demo)" in output.stdout, "rich" in modules) == (True, True)
    assert not modules & {"mlflow", "torch", "ray", "scipy", "pandas", "pydantic", "optuna", "matplotlib"}


def test_deleting_one_of_two_overlapping_studies_frees_only_its_own_checkpoints(command):
    first, second = run_study("first", FIRST), run_study("second", SECOND)
    sizes, second_sizes, results = (
        list_checkpoint_sizes(),
        list_checkpoint_sizes(second),
        set(Path("runs/store/results").iterdir()),
    )
    shared_bytes = sum(size for name, size in list_checkpoint_sizes(first).items() if name in second_sizes)
    expected = {"freed_bytes": sum(sizes.values()) - sum(second_sizes.values()), "kept_bytes": shared_bytes}
    assert min(expected.values()) > 0
    assert command("search.clean", "--study=first", "--dry-run")[0].items() >= expected.items()
    assert (list_checkpoint_sizes(), len(command("search.list")[0]["studies"])) == (sizes, 2)
    assert command("search.clean", "--study=first")[0].items() >= expected.items()
    assert (list_checkpoint_sizes(), set(Path("runs/store/results").iterdir())) == (second_sizes, results)
    assert [entry["study"] for entry in command("search.list")[0]["studies"]] == ["second"]
    assert {run.data.tags["row"] for run in list_mlflow_runs()} == {"reference", "lr=0.002"}
    assert "there is no study 'first'" in command("reports", "first", code=2)[1]
    command("search.clean", "--study=second")
    assert list_checkpoint_sizes() == {}
    assert run_study("first", FIRST).controller.epochs_trained == 0


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_study_is_deleted_beside_a_running_one_that_resumes_from_its_checkpoint(command, has_begun):
    first = run_study("first", FIRST)
    run, recorder = plan_study("longer", LONGER)
    first_sizes, start_state = list_checkpoint_sizes(first), run.trials[0].state_keys[4]

    def delete_first_study(run, job):
        if has_begun:
            run.controller.on_job_events(job, [])
            recorder.start(RemainingWork(epochs_left=2, seconds_left=None))
            wait_until(lambda: len(command("search.list")[0]["studies"]) == 2, 60)
            assert "is running" in command("search.clean", "--study=longer", code=2)[1]
        assert command("search.clean", "--study=first")[0]["freed_bytes"] > 0
        assert f"{start_state}.end" in list_checkpoint_sizes()
        assert list_checkpoint_sizes() == list_checkpoint_sizes(run) != first_sizes

    with lock_directory(Path("runs")):
        run.run_jobs(on_job=delete_first_study)
    recorder.finish()
    assert (run.controller.epochs_trained, run.trials[0].outcome.status) == (2, "finished")


def test_a_search_with_a_part_that_is_not_installed_keeps_its_checkpoints_and_blocks_no_cleaning(command):
    first, open_search = run_study("first", FIRST.replace("0.001", "0.02")), run_study("open", OPEN)
    assert "pruned" in {trial.outcome.status for trial in open_search.trials}
    for path in Path("runs/store/searches").glob("*/*.json"):  # As written by a checkout with another built-in part.
        entry = json.loads(path.read_bytes())
        path.write_text(json.dumps(entry | {"recipe": entry["recipe"] | {"attention": "se"}}))
    search_sizes = list_checkpoint_sizes(open_search)
    assert command("search.clean")[0]["freed_bytes"] > 0
    assert list_checkpoint_sizes(open_search) == search_sizes
    assert list_checkpoint_sizes(first).keys() - search_sizes.keys()
    command("search.clean", "--study=first")
    assert list_checkpoint_sizes() == search_sizes
    command("search.clean", "--study=open")
    assert list_checkpoint_sizes() == {}


@pytest.mark.slow
def test_deleting_an_open_search_removes_its_log_and_its_paused_checkpoints(command):
    run = run_study("open", OPEN)
    assert "pruned" in {trial.outcome.status for trial in run.trials}
    run_study("open", OPEN, "--set=r=4")
    assert "name one of 'open (demo)', 'open (demo, r=4)'" in command("search.clean", "--study=open", code=2)[1]
    command("search.clean", "--study=open (demo, r=4)")
    assert list_checkpoint_sizes() == list_checkpoint_sizes(run) != {}
    assert run_study("open", OPEN).study.is_complete  # The log is shared, and stays until the last study is deleted.
    command("search.clean", "--study=open")
    assert (list_checkpoint_sizes(), list(Path("runs/store/searches").glob("*/*"))) == ({}, [])


def test_another_workspace_on_the_same_store_keeps_its_checkpoints(command):
    run = run_study("first", FIRST)
    shutil.copytree("runs", "other", ignore=shutil.ignore_patterns("store"))
    recorder = StudyRecorder(run.controller.store, [run.study], Path("other").resolve(), None)
    recorder.finish()
    sizes = list_checkpoint_sizes()
    assert command("search.list", "--output=other")[0]["studies"][0]["disk_bytes"] is None
    assert "--storage" in command("search.clean", "--study=first", "--output=other", code=2)[1]
    assert command("search.clean", "--study=first")[0]["freed_bytes"] == 0
    document, _ = command("search.clean", "--study=first", "--output=other", "--storage=runs/store")
    assert (document["freed_bytes"], list_checkpoint_sizes()) == (sum(sizes.values()), {})
    assert not list(Path().glob("*/store/studies/*/*"))


@pytest.mark.slow
def test_a_loaded_study_has_its_trials_curves_and_recommendation(command):
    run = run_study("open", OPEN)
    study = search.load_study("open")
    trials = study.trials.set_index("key")
    assert {key: (row.status, row.epoch, row.params_lr) for key, row in trials.iterrows()} == {
        trial.key: (trial.outcome.status, trial.outcome.epoch, trial.recipe.lr) for trial in run.trials
    }
    assert study.curves.groupby("key").epoch.apply(list).to_dict() == {
        trial.key: list(range(1, trial.outcome.epoch + 1)) for trial in run.trials
    }
    assert study.curves.groupby("key").mAP.last().to_dict() == trials.mAP.to_dict()
    assert [study.recommendation] == command("search.status")[0]["recommendations"]
    assert study.to_optuna().best_value == trials[trials.status == "finished"].mAP.max()
    with pytest.raises(InputError, match="did you mean 'open'"):
        search.load_study("opne")
