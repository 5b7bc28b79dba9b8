"""A parts file's optimizer, batch sampler and auxiliary loss, and the metadata that they may declare."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import mdfe
from mdfe.components.plugins import PartsFile
from mdfe.components.validation import validate_components
from mdfe.datasets.annotations import CategoricalLabels
from mdfe.errors import InputError
from mdfe.fingerprint.keys import compute_data_key
from mdfe.recipe import Recipe
from mdfe.training import plugin_adapters
from mdfe.training.session import TrainingSession
from tests.support.commands import ROOT
from tests.support.sessions import list_differing_tensors, make_demo_recipe, train_final_on_cpu, train_session

PARTS = PartsFile.read(Path(ROOT, "tests/programs/training_parts.py"))
RECIPE = make_demo_recipe(epochs=3, warmup_epochs=1, batch_size=8, precision="float32", lr=0.01, parts=PARTS)
ALL_SLOTS = {
    "optimizer": "SignDescent", "batch_sampler": "single_camera_batches", "auxiliary_loss": "RecordingLoss",
    "identity_loss": "CameraSoftmax", "metric_loss": "compute_cross_camera_loss",
}  # fmt: skip


def create_trainer(device_data, **changes):
    return TrainingSession(replace(RECIPE, **changes), device_data, None).trainer


@pytest.mark.parametrize(
    "changes",
    [
        ALL_SLOTS | {"layer_decay": 0.9, "grad_clip": 1, "ema_decay": 0.5, "warmup_per_step": True, "frozen_epochs": 1},
        pytest.param({"optimizer": "rmsprop", "batch_sampler": "EndlessSampler"}, marks=pytest.mark.slow),
        pytest.param(ALL_SLOTS | {"branches": 2}, marks=pytest.mark.slow),
    ],
)
def test_plugins_pass_validation_and_resume_exactly(device_data, changes):
    recipe, checkpoint = replace(RECIPE, **changes), None
    validate_components([recipe], device_data.data)
    for last_epoch in (1, 2, 3):
        resumed = train_session(recipe, device_data, last_epoch, checkpoint)
        checkpoint = resumed.serialize_checkpoint()
    uninterrupted = train_session(recipe, device_data)
    # Equal optimizer states may serialise to different bytes.
    assert set(list_differing_tensors(resumed.trainer, uninterrupted.trainer)) <= {"optimizer"}
    states = [session.trainer.optimizer.state_dict()["state"] for session in (resumed, uninterrupted)]
    assert states[0]
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_a_plugin_optimizer_gets_the_schedule_the_groups_and_the_weight_decay(device_data):
    changes = {"backbone_lr_scale": 0.1, "weight_decay": 0.1, "steps_per_epoch": 1, "epochs": 2, "warmup_epochs": 0}
    plugin, built_in = (
        train_session(replace(RECIPE, optimizer=name, **changes), device_data).trainer.network.state_dict()
        for name in ("create_unfused_sgd", "sgd")
    )
    torch.testing.assert_close(plugin, built_in, atol=1e-4, rtol=1e-3)


def test_an_optimizers_lr_is_not_an_option():
    assert dict(replace(RECIPE, optimizer="SignDescent").selected_parts["optimizer"].options) == {"beta": 0.9}
    with pytest.raises(InputError, match=r"optimizer\.lr: .*the recipe key lr"):
        replace(RECIPE, optimizer="SignDescent", **{"optimizer.lr": 0.1})


def test_a_sampler_gets_the_cameras_and_is_repeated_or_cut_to_the_step_count(device_data):
    trainer, cameras = (
        create_trainer(device_data, batch_sampler="single_camera_batches"),
        device_data.data.train_cameras,
    )
    camera_count = len(cameras.names)
    assert cameras.codes[trainer.sample_batches(1, 0)].tolist() == [[camera] * 8 for camera in range(camera_count)]
    batches = trainer.sample_batches(1, camera_count + 1)
    assert cameras.codes[batches[:, 0]].tolist() == [*range(camera_count), 0]
    assert not np.array_equal(batches[0], batches[-1])
    assert not np.array_equal(batches, trainer.sample_batches(2, camera_count + 1))


def test_a_loss_gets_the_metadata_of_its_batch_and_its_weight(device_data):
    data, trainer = device_data.data, create_trainer(device_data, auxiliary_loss="RecordingLoss", auxiliary_weight=0.25)
    loss, initial_weight = trainer.objective.auxiliary, trainer.objective.auxiliary.camera_head.weight.clone()
    losses = trainer.train_epoch(1, 0.01)
    indices = trainer.sample_batches(1, RECIPE.steps_per_epoch)[-1, :4]
    expected = [data.labels, data.train_cameras.codes, data.train_attributes["colour"].codes]
    assert loss.last_batch.tolist() == [codes[indices].tolist() for codes in expected]
    assert loss.camera_head.out_features == len(data.train_cameras.names)
    assert not torch.equal(loss.camera_head.weight, initial_weight)
    others = losses["loss_ce"] + RECIPE.beta * losses["loss_centre"] + losses["loss_metric"]
    assert losses["loss"] == pytest.approx(others + 0.25 * losses["loss_auxiliary"])


def test_metadata_is_in_the_key_only_of_recipes_that_declare_it(demo):
    edited = replace(demo)
    vars(edited)["train_cameras"] = CategoricalLabels(
        codes=np.roll(demo.train_cameras.codes, 1), names=demo.train_cameras.names
    )
    for changes, is_declared in (
        ({}, False),
        ({"auxiliary_loss": "compute_feature_norm"}, False),  # `cameras=2` is an option.
        ({"auxiliary_loss": "compute_cross_camera_loss", "auxiliary_weight": 0}, False),
        ({"auxiliary_loss": "compute_cross_camera_loss"}, True),
        ({"identity_loss": "CameraSoftmax"}, True),
        ({"batch_sampler": "single_camera_batches"}, True),
    ):
        recipe = replace(RECIPE, **changes)
        assert (compute_data_key(recipe, demo) != compute_data_key(recipe, edited)) == is_declared, changes
        assert (compute_data_key(recipe, demo) != demo.train_key) == is_declared, changes


def test_an_auxiliary_loss_without_weight_and_a_weight_without_loss_have_no_effect():
    for changes in ({"auxiliary_loss": "compute_feature_norm", "auxiliary_weight": 0}, {"auxiliary_weight": 3}):
        assert replace(RECIPE, **changes).get_effective_values() == RECIPE.get_effective_values()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer": "CountingOptimizer"}, r"self\.step_count changes during training.*self\.state"),
        ({"optimizer": "FixedRateOptimizer"}, "ignores the schedule"),
        ({"optimizer": "create_merging_optimizer", "layer_decay": 0.9}, "merges parameter groups"),
        ({"optimizer": "create_no_optimizer"}, r"Optimizer, not list"),
        ({"batch_sampler": "sample_unseeded"}, "draw random numbers with torch"),
        ({"batch_sampler": "sample_ragged_batches"}, r"shape \[1\].*batch_size \(8\)"),
        ({"batch_sampler": "sample_negative_indices"}, "from -1 to -1"),
        ({"batch_sampler": "sample_no_batches"}, "no batch"),
        ({"batch_sampler": "EndlessSampler", "steps_per_epoch": 0}, "set steps_per_epoch"),
        ({"identity_loss": "build_camera_softmax"}, "to get `cameras`"),
        ({"auxiliary_loss": "compute_unknown_attribute_loss"}, "KeyError: 'make'"),
    ],
)
def test_an_invalid_plugin_is_refused_with_its_location(demo, monkeypatch, changes, message):
    monkeypatch.setattr(plugin_adapters, "MAX_BATCHES_PER_PASS", 50)
    with pytest.raises(InputError, match=rf"{next(iter(changes))}: .*training_parts\.py, line \d+.*{message}"):
        validate_components([replace(RECIPE, **changes)], demo)


@pytest.mark.slow
def test_a_model_trained_with_every_slot_opens_and_fine_tunes_without_the_parts_file(demo, cache):
    record = train_final_on_cpu(replace(RECIPE, **ALL_SLOTS), demo, cache, "final")
    assert Recipe(**record["recipe"]).get_effective_values() == replace(RECIPE, **ALL_SLOTS).get_effective_values()
    assert mdfe.load(record["model"]).recipe.optimizer == "SignDescent"
    fine_tuning = make_demo_recipe(epochs=1, precision="float32", pretrained=record["model"])
    assert train_final_on_cpu(fine_tuning, demo, cache, "tuned")["history"][0]["initial_scores"]["mAP"] == record["mAP"]


def test_layer_decay_on_a_backbone_with_one_layer_is_refused_before_training():
    parts = PartsFile.read(Path(ROOT, "tests/programs/user_backbone.py"))
    with pytest.raises(InputError, match=r"layer_decay: 0\.9 has no effect"):
        validate_components([make_demo_recipe(backbone="UserBackbone", attention="none", layer_decay=0.9, parts=parts)])


def test_only_the_built_in_sampler_needs_a_batch_of_distinct_identities(demo):
    recipe = replace(RECIPE, batch_size=4 * (demo.identity_count + 1))
    demo.require_enough_identities(replace(recipe, batch_sampler="EndlessSampler"))
    with pytest.raises(InputError, match="a batch needs"):
        demo.require_enough_identities(recipe)
