import os
import re
import shutil
from pathlib import Path

import pytest
import torch

from mdfe.errors import InputError
from mdfe.io.tensor_file import deserialize_tensors
from mdfe.training.session import DivergenceError
from search.execution import preflight
from search.execution.cache_miss_reasons import explain_cache_misses
from search.execution.model_costs import estimate_checkpoint_bytes
from search.study.record_builder import build_study_record
from tests.support import lookalikes
from tests.support.commands import ROOT, run_command, run_json_command, write_file
from tests.support.driver import SimulatedKill, plan_run

SCHEDULES = "base: {epochs: 6, warmup_epochs: 1, milestones: [2, 4]}\nvary: {milestones: [[2, 4], [3]]}\n"
TINY = ["--set=pretrained=false", "--set=width=0.125", "--set=image_size=32", "--set=padding=2"]


def return_constant_score(recipe, epoch):
    return 50.0


def get_scores(run):
    return {trial.name: trial.outcome.scores for trial in run.trials}


def test_table_8_trains_240_epochs():
    assert plan_run("table8", curve=return_constant_score).run_jobs(slots=2).controller.epochs_trained == 240


def test_models_that_share_epochs_equal_separately_trained_ones():
    table = (ROOT / "spaces" / "paper" / "table8.yaml").read_text()
    space = write_file(
        "table8.yaml",
        re.sub(r"epochs: (\d+)0, milestones: \[(\d)0, (\d)0]", r"epochs: \1, milestones: [\2, \3]", table),
    )
    settings = ["steps_per_epoch=1", "warmup_epochs=2", "epochs=9", "milestones=[1, 5]"]
    shared = plan_run(space, *(f"--set={setting}" for setting in settings)).run_jobs(slots=2)
    assert shared.controller.epochs_trained == 24
    for trial in shared.trials:
        reference = shared.create_reference_session(trial)
        while reference.epoch < trial.recipe.epochs:
            reference.train_epoch()
        stored = deserialize_tensors(Path(f"runs/store/checkpoints/{trial.state_keys[-1]}.end").read_bytes())[0]
        assert all(torch.equal(tensor, stored[name]) for name, tensor in reference.trainer.get_state().items())
        assert reference.evaluate_model()["scores"] == trial.outcome.scores
    estimate = estimate_checkpoint_bytes(trial.recipe, 160) / len(reference.serialize_checkpoint())
    assert 1 < estimate < 1.2


def test_only_epochs_without_a_checkpoint_are_trained():
    def count_trained_epochs(*arguments):
        return plan_run(*arguments, curve=return_constant_score).run_jobs(2).controller.epochs_trained

    space = write_file("a.yaml", SCHEDULES)
    assert count_trained_epochs(space) == 10
    assert count_trained_epochs(space) == 0
    assert count_trained_epochs(space, "--seeds", 2) == 10
    assert count_trained_epochs(space, "--set", "epochs=8") == 4
    assert count_trained_epochs(write_file("b.yaml", SCHEDULES.replace("[3]", "[2, 5]"))) == 2
    assert (
        count_trained_epochs(write_file("c.yaml", SCHEDULES.replace("[3]", "[1]"))) == 6
    )  # No checkpoint exists at this fork.
    assert count_trained_epochs(space, "--set", "flip_test=true") == 0


def test_a_row_of_two_studies_trains_once_and_shows_in_both():
    run = plan_run("table4", "table5", curve=return_constant_score).run_jobs(3)
    assert run.controller.epochs_trained == 7 * 90
    assert [len(build_study_record(study).rows) for study in run.controller.studies.values()] == [3, 5]
    assert {trial.outcome.status for trial in run.trials} == {"finished"}


def test_moved_directories_keep_all_results_and_each_cache_miss_is_explained(tmp_path):
    lookalikes.write_manifest(tmp_path / "data")
    space = write_file("a.yaml", SCHEDULES)
    first = plan_run(space, "--data", "data", *TINY, curve=return_constant_score).run_jobs()
    shutil.move("data", "moved data")
    shutil.move("runs", "moved runs")
    arguments = (space, "--data", "moved data", "--output", "moved runs", *TINY)
    assert not plan_run(*arguments).controller.has_work
    other_precision = "float32" if first.trials[0].fingerprint.precision != "float32" else "bfloat16"
    assert (
        "precision changed"
        in explain_cache_misses(plan_run(*arguments, f"--set=precision={other_precision}").controller)[0]
    )

    lookalikes.write_image(Path("moved data", first.study.data.scored.paths[0]), "another")
    rescoring = plan_run(*arguments, curve=return_constant_score)
    assert "2 trials are scored again" in explain_cache_misses(rescoring.controller)[0]
    assert rescoring.run_jobs().controller.epochs_trained == 0

    lookalikes.write_image(Path("moved data", first.study.data.train.paths[0]), "another")
    stale = plan_run(*arguments, curve=return_constant_score)
    assert "training images" in explain_cache_misses(stale.controller)[0]
    assert stale.run_jobs().controller.epochs_trained == 10


def test_a_divergence_is_stored_and_shared_by_its_forks():
    def compute_score(recipe, epoch):
        if recipe.lr == 1 and epoch == 2:
            raise DivergenceError("not finite")
        return 100 * recipe.lr

    space = write_file("a.yaml", SCHEDULES.replace("vary: {", "vary: {lr: [1, 3.5e-4], "))
    run = plan_run(space, curve=compute_score).run_jobs(2)
    assert sorted(trial.outcome.status for trial in run.trials) == ["diverged"] * 2 + ["finished"] * 2
    assert run.controller.epochs_trained == 12
    assert not plan_run(space).controller.has_work


def test_a_failed_trial_does_not_stop_others_and_is_retried():
    def compute_score(recipe, epoch):
        if recipe.milestones == (2, 4) and epoch == 5:
            raise RuntimeError("out of memory")
        return 50

    space = write_file("a.yaml", SCHEDULES)
    outcomes = [trial.outcome for trial in plan_run(space, curve=compute_score).run_jobs().trials]
    assert [(outcome.status, outcome.cause) for outcome in outcomes] == [("failed", "out of memory"), ("finished", "")]
    assert plan_run(space, curve=return_constant_score).run_jobs().controller.epochs_trained == 2


def test_truncated_files_cost_epochs_but_never_change_a_score():
    space = write_file("a.yaml", SCHEDULES)
    expected = get_scores(plan_run(space, "--output", "uninterrupted").run_jobs())
    plan_run(space).run_jobs()
    for path in (*Path("runs/store").glob("checkpoints/*.end"), *Path("runs/store").glob("results/*")):
        os.truncate(path, path.stat().st_size // 2)
    rerun = plan_run(space).run_jobs()
    assert get_scores(rerun) == expected
    assert rerun.controller.epochs_trained == 5


def test_only_the_latest_resume_checkpoint_is_kept_and_used(monkeypatch):
    space = write_file("a.yaml", "base: {epochs: 6}")
    expected = get_scores(plan_run(space, "--output", "uninterrupted").run_jobs())
    monkeypatch.setattr("mdfe.training.session.CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("search.execution.worker.EVENT_INTERVAL_SECONDS", 0)
    with pytest.raises(SimulatedKill):
        plan_run(space).run_jobs(kill_after=4)
    assert [path.suffix for path in Path("runs/store/checkpoints").iterdir()] == [".resume"]
    assert run_json_command("search.clean")["freed_bytes"] == 0
    rerun = plan_run(space).run_jobs()
    assert (rerun.controller.epochs_trained, get_scores(rerun)) == (2, expected)
    assert [path.suffix for path in Path("runs/store/checkpoints").iterdir()] == [".end"]


def test_clean_frees_checkpoints_and_keeps_results():
    space = write_file("a.yaml", SCHEDULES)
    plan_run(space, curve=return_constant_score).run_jobs()
    assert (
        run_json_command("search.clean", "--dry-run", "--all")["freed_bytes"]
        > run_json_command("search.clean")["freed_bytes"]
        > 0
    )
    assert [path.suffix for path in Path("runs/store/checkpoints").iterdir()] == [".end"] * 2
    run_command("search.clean", "--all")
    assert not any(Path("runs/store/checkpoints").iterdir())
    assert not plan_run(space).controller.has_work


def test_a_plan_that_exceeds_the_free_disk_space_is_rejected():
    large_run = plan_run(
        write_file("a.yaml", "base: {milestones: [1, 2, 3, 4], epochs: 5}\nseeds: 5000"), "--set", "width=4"
    )
    with pytest.raises(InputError, match=r"needs about .* GB"):
        preflight.require_disk_space(large_run.controller, large_run.request.cache_directory)
