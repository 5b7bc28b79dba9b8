"""The optimisation keys, the training slots and `epochs: 0` through a search, its store and its exports."""

import json
import shlex
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from mdfe.inference.model_file import read_model
from mdfe.models.network import Network
from mdfe.training.checkpoint import CheckpointType
from reports.schema import TrialState
from tests.support import lookalikes
from tests.support.commands import ROOT, extract_code_blocks, list_mlflow_runs, write_file
from tests.support.driver import plan_run, train_in_process
from tests.support.sessions import make_demo_recipe, train_final_on_cpu

PAGE = [ROOT / "docs" / "parts.md"]


@pytest.mark.slow
def test_the_manuals_camera_example_trains_and_is_searchable(command):
    write_file("cameras.py", extract_code_blocks("python", PAGE)[1])
    record, _ = command(*shlex.split(extract_code_blocks("sh", PAGE)[1])[2:])
    history = json.loads(Path(record["model"]).with_name("history.json").read_text())["history"]
    assert all(epoch["losses"]["loss_auxiliary"] > 0 for epoch in history)
    assert {"batch sampler camera_balanced", "auxiliary loss cross_camera"} <= record["components"].keys()
    space = {
        "parts": "cameras.py",
        "seeds": 1,
        "base": {"epochs": 1, "warmup_epochs": 0, "auxiliary_loss": "cross_camera", "auxiliary_weight": 5},
        "vary": {"batch_sampler": ["pk", "camera_balanced"], "auxiliary_weight": [0, 5]},
    }
    trials = plan_run(write_file("cameras.yaml", json.dumps(space))).run_jobs().trials
    assert len({trial.outcome.scores["mAP"] for trial in trials}) == len(trials) == 4


def get_map_by_row(result, study_name):
    return {trial["row"]: trial["mAP"] for trial in result["trials"] if trial["study"] == study_name}


@pytest.mark.slow
def test_untrained_and_averaged_rows_are_scored_logged_and_exported(command):
    save_file(Network(make_demo_recipe(attention="none", seed=9)).backbone.state_dict(), "initial.safetensors")
    options = {"ema_decay": 0.5, "grad_clip": 5, "layer_decay": 0.9, "warmup_per_step": True, "optimizer": "sgd"}
    rows = {"untrained": {"epochs": 0}, "short": options | {"epochs": 1}, "averaged": options}
    space = {"name": "s", "design": "rows", "seeds": 1, "base": {"epochs": 2, "warmup_epochs": 1}, "rows": rows}
    arguments = write_file("s.yaml", json.dumps(space)), "--set=pretrained=initial.safetensors"
    run = plan_run(*arguments).run_jobs()
    assert run.controller.epochs_trained == 4  # `short` is a prefix of `averaged`.
    outcomes = {trial.row.name: trial.outcome for trial in run.trials}
    assert outcomes["averaged"].initial_scores == outcomes["untrained"].scores

    lookalikes.write_manifest(Path("other").resolve())
    arguments += ("--score-on", "other")
    assert train_in_process(*arguments)["epochs_trained"] == 0
    result, _ = command("search.run", *arguments)
    assert get_map_by_row(result, "s") == {name: outcome.scores["mAP"] for name, outcome in outcomes.items()}
    assert outcomes["untrained"].scores["mAP"] in [run.data.metrics.get("mAP") for run in list_mlflow_runs()]
    for row_name in ("untrained", "averaged"):
        command("search.export", "s", "--row", row_name, "--model", row_name)
        actual_map = command("mdfe.evaluate", row_name, "--data", "other")[0]["mAP"]
        assert actual_map == get_map_by_row(result, "s on other")[row_name]


def test_training_from_the_checkpoint_of_an_untrained_row_equals_training_from_scratch():
    space = write_file("s.yaml", "seeds: 1\nbase: {warmup_epochs: 0, steps_per_epoch: 1}\n")
    (untrained,) = plan_run(space, "--set=epochs=0").run_jobs().trials
    assert (untrained.outcome.status, untrained.outcome.epoch) == (TrialState.FINISHED, 0)
    start_types = []
    resumed = plan_run(space, "--set=epochs=1").run_jobs(
        on_job=lambda _, job: start_types.append(job.start_checkpoint_type)
    )
    expected = plan_run(space, "--set=epochs=1", "--output=fresh").run_jobs()
    assert start_types == [CheckpointType.END]
    assert resumed.trials[0].outcome.scores == expected.trials[0].outcome.scores != untrained.outcome.scores


def test_final_training_with_no_epochs_saves_and_scores_the_initial_weights(demo, cache):
    recipe = make_demo_recipe(epochs=0)
    for _ in range(2):  # The second call finds its own directory.
        record = train_final_on_cpu(recipe, demo, cache, "final")
        assert record["history"] == []
        assert record["mAP"] > 0
    saved = read_model(Path(record["model"])).tensors
    assert all(torch.equal(saved[name], tensor) for name, tensor in Network(recipe).state_dict().items())
