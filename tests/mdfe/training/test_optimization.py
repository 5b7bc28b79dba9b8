"""Parameter groups, clipping, the weight average and the per-step warm-up, each against a plain implementation."""

import copy
from dataclasses import replace
from pathlib import Path

import pytest
import timm.optim
import torch
from torch import nn

import mdfe
from mdfe.device.hardware import Hardware
from mdfe.errors import InputError
from mdfe.fingerprint.keys import compute_fingerprint, compute_recipe_key, compute_state_keys
from mdfe.io.tensor_file import deserialize_tensors
from mdfe.recipe import Recipe
from mdfe.training.ema import WeightAverage
from mdfe.training.optimizers import group_parameters_by_lr_scale
from mdfe.training.session import TrainingSession
from mdfe.training.trainer import Trainer
from tests.support.sessions import list_differing_tensors, make_demo_recipe, train_final_on_cpu, train_session

RECIPE = make_demo_recipe(epochs=3, warmup_epochs=0, batch_size=8, precision="float32", lr=0.01)
ALL_OPTIONS = {
    "optimizer": "sgd", "optimizer.momentum": 0.8, "backbone_lr_scale": 0.5, "layer_decay": 0.9, "grad_clip": 1.0,
    "ema_decay": 0.5, "warmup_epochs": 2, "warmup_per_step": True, "frozen_epochs": 1,
}  # fmt: skip
PLAIN_SGD = {"optimizer": "sgd", "optimizer.momentum": 0, "weight_decay": 0, "steps_per_epoch": 1}


def create_trainer(device_data, **changes):
    return TrainingSession(replace(RECIPE, **changes), device_data, None).trainer


def get_learning_rates(trainer):
    rates = {parameter: float(group["lr"]) for group in trainer.optimizer.param_groups for parameter in group["params"]}
    return {name: rates[parameter] for name, parameter in trainer.modules.named_parameters() if parameter in rates}


def measure_weight_update(trainer, learning_rate):
    """Return the change of each parameter in one epoch."""
    initial = {name: parameter.detach().clone() for name, parameter in trainer.modules.named_parameters()}
    trainer.train_epoch(1, learning_rate)
    return {name: parameter.detach() - initial[name] for name, parameter in trainer.modules.named_parameters()}


def compute_norm(tensors):
    return float(torch.cat([tensor.flatten() for tensor in tensors.values()]).double().norm())


@pytest.mark.parametrize("branches", [0, 2])
def test_each_resnet_block_has_its_decayed_and_scaled_rate(device_data, branches):
    trainer = create_trainer(device_data, backbone_lr_scale=0.1, layer_decay=0.8, branches=branches)
    trainer.set_learning_rate(0.02)
    blocks = [f"layer{stage}.{index}." for stage, count in enumerate((3, 4, 6, 3), 1) for index in range(count)]
    for name, rate in get_learning_rates(trainer).items():
        path = name.removeprefix("network.backbone.")
        if branches and path.startswith("layer4."):
            path = "layer4." + path.split(".", 2)[2]
        depth = next((index for index, block in enumerate(blocks, 1) if path.startswith(block)), 0)
        assert rate == pytest.approx(0.02 if path == name else 0.02 * 0.1 * 0.8 ** (16 - depth)), name


def test_the_layers_of_a_transformer_are_timms():
    model = timm.create_model("vit_tiny_patch16_224", num_classes=0, depth=3, embed_dim=12)
    actual, expected = (
        {parameter: group["lr_scale"] for group in groups for parameter in group["params"]}
        for groups in (
            group_parameters_by_lr_scale(model.parameters(), model, backbone_lr_scale=1, layer_decay=0.5),
            timm.optim.param_groups_layer_decay(model, layer_decay=0.5),
        )
    )
    assert actual == expected
    assert actual[model.cls_token] == actual[model.blocks[0].norm1.weight] / 2 == actual[model.norm.weight] / 8


def test_a_backbone_without_a_matcher_has_a_layer_per_twelve_tensors():
    backbone = nn.Sequential(*(nn.Linear(1, 1) for _ in range(18)))
    groups = group_parameters_by_lr_scale(backbone.parameters(), backbone, backbone_lr_scale=1, layer_decay=0.5)
    assert [(len(group["params"]), group["lr_scale"]) for group in groups] == [(12, 0.25), (12, 0.5), (12, 1)]
    with pytest.raises(InputError, match=r"layer_decay: 0\.5 has no effect"):
        group_parameters_by_lr_scale(backbone[0].parameters(), backbone[0], backbone_lr_scale=1, layer_decay=0.5)


def test_the_backbone_scale_changes_only_the_backbones_update(device_data):
    expected = measure_weight_update(create_trainer(device_data, **PLAIN_SGD), 1.0)
    for name, update in measure_weight_update(
        create_trainer(device_data, backbone_lr_scale=0.25, **PLAIN_SGD), 1.0
    ).items():
        lr_scale = 0.25 if name.startswith("network.backbone.") else 1
        torch.testing.assert_close(update, lr_scale * expected[name], atol=1e-6, rtol=1e-4)


def test_the_clipped_gradient_has_the_given_norm_and_its_direction(device_data):
    unclipped = measure_weight_update(create_trainer(device_data, **PLAIN_SGD), 1.0)
    gradient_norm = compute_norm(unclipped)
    clipped = measure_weight_update(create_trainer(device_data, grad_clip=gradient_norm / 4, **PLAIN_SGD), 1.0)
    assert compute_norm(clipped) == pytest.approx(gradient_norm / 4, rel=1e-4)
    assert compute_norm({name: 4 * clipped[name] - unclipped[name] for name in clipped}) < 1e-3 * gradient_norm
    below_limit = measure_weight_update(create_trainer(device_data, grad_clip=2 * gradient_norm, **PLAIN_SGD), 1.0)
    assert all(torch.equal(below_limit[name], unclipped[name]) for name in unclipped)


def test_clipping_applies_to_the_unscaled_float16_gradient(device_data):
    recipe = replace(RECIPE, grad_clip=0.05, batch_size=4, instances=2, width=1 / 16, **PLAIN_SGD)
    loader = device_data.get_loader(device_data.data.train, recipe.input_size)
    trainer = Trainer(recipe, loader, device_data.data.labels, "float16", None)
    trainer.load_state(trainer.get_state() | {"scaler": torch.tensor([8.0, 0])})
    assert compute_norm(measure_weight_update(trainer, 1.0)) == pytest.approx(0.05, rel=1e-3)


def test_momentum_follows_its_recurrence(device_data):
    trainer = create_trainer(device_data, **PLAIN_SGD | {"optimizer.momentum": 0.6, "steps_per_epoch": 3})
    weight, gradients = trainer.network.neck.weight, []
    weight.register_hook(lambda gradient: gradients.append(gradient.clone()))
    expected, velocity = weight.detach().clone(), 0
    trainer.train_epoch(1, 0.1)
    for gradient in gradients:
        velocity = 0.6 * velocity + gradient
        expected -= 0.1 * velocity
    torch.testing.assert_close(weight.detach(), expected, atol=1e-6, rtol=0)


def test_the_average_after_three_steps_follows_its_recurrence(device_data):
    averaged, plain = (create_trainer(device_data, steps_per_epoch=1, ema_decay=decay) for decay in (0.9, 0))
    expected = copy.deepcopy(plain.network.state_dict())
    for epoch in (1, 2, 3):
        averaged.train_epoch(epoch, 0.01)
        plain.train_epoch(epoch, 0.01)
        for name, tensor in plain.network.state_dict().items():
            expected[name] = 0.9 * expected[name] + 0.1 * tensor if tensor.is_floating_point() else tensor
    torch.testing.assert_close(averaged.inference_network.state_dict(), expected)
    torch.testing.assert_close(averaged.network.state_dict(), plain.network.state_dict(), atol=0, rtol=0)


def test_the_average_follows_a_reassigned_buffer_and_updates_a_tied_weight_once():
    network = nn.Sequential(*[nn.Linear(1, 1, bias=False)] * 2)
    network.register_buffer("statistic", torch.zeros(()))
    nn.init.zeros_(network[0].weight)
    average = WeightAverage(network, ema_decay=0.75)
    network.statistic = torch.ones(())
    nn.init.ones_(network[0].weight)
    average.update_average()
    assert [float(tensor) for tensor in average.network.state_dict().values()] == [0.25] * 3


def test_the_average_is_what_is_scored_saved_and_fine_tuned(demo, cache, device_data):
    recipe = replace(RECIPE, ema_decay=0.5)
    session, record = train_session(recipe, device_data), train_final_on_cpu(recipe, demo, cache, "final")
    average = session.trainer.inference_network.state_dict()
    checkpoint = deserialize_tensors(session.serialize_checkpoint())[0]
    assert all(torch.equal(checkpoint[f"network.{name}"], tensor) for name, tensor in average.items())
    assert record["mAP"] == session.evaluate_model()["scores"]["mAP"]
    assert record["mAP"] != train_session(RECIPE, device_data).evaluate_model()["scores"]["mAP"]
    assert mdfe.load(record["model"]).recipe.ema_decay == 0.5
    saved = deserialize_tensors(Path(record["model"]).read_bytes())[0]
    assert all(torch.equal(saved[name], tensor) for name, tensor in average.items())
    fine_tuned = train_final_on_cpu(replace(recipe, pretrained=record["model"], epochs=1), demo, cache, "fine-tuned")
    assert fine_tuned["history"][0]["initial_scores"]["mAP"] == record["mAP"]


def test_the_per_step_warm_up_is_linear_across_epochs(device_data):
    session = TrainingSession(replace(RECIPE, warmup_epochs=2, warmup_per_step=True), device_data, None)
    rates = []
    session.trainer.optimizer.register_step_pre_hook(
        lambda optimizer, *_: rates.append(float(optimizer.param_groups[0]["lr"]))
    )
    for _ in range(3):
        session.train_epoch()
    assert rates == pytest.approx([0.01 * (0.01 + 0.99 * min(step / 4, 1)) for step in range(6)])


def get_state_keys(recipe):
    return compute_state_keys(compute_fingerprint(recipe, "data", Hardware("cpu", "float32")).key, recipe)


def test_per_step_warm_ups_share_exactly_the_epochs_with_equal_rates():
    recipe = replace(RECIPE, warmup_epochs=1, warmup_per_step=True)
    keys = get_state_keys(recipe)
    assert get_state_keys(replace(recipe, epochs=9))[:4] == keys
    # Each of these starts epoch 1 at the same rate, and continues differently.
    for other in (replace(recipe, warmup_epochs=2), replace(recipe, warmup_per_step=False)):
        assert get_state_keys(other)[0] == keys[0]
        assert get_state_keys(other)[1] != keys[1]


def test_the_defaults_keep_the_released_recipe_keys():
    assert compute_recipe_key(Recipe()) == "d367973deeac3ec1a7c05bab04f54257"
    assert compute_recipe_key(Recipe(optimizer="sgd")) == "6ee244e2c8040013cdb2bc60347d1bfd"
    assert (
        compute_recipe_key(Recipe(optimizer="sgd", **{"optimizer.momentum": 0})) != "6ee244e2c8040013cdb2bc60347d1bfd"
    )


def test_resuming_with_every_option_is_exact(device_data):
    recipe, checkpoint = replace(RECIPE, **ALL_OPTIONS), None
    for last_epoch in (1, 2, 3):
        resumed = train_session(recipe, device_data, last_epoch, checkpoint)
        checkpoint = resumed.serialize_checkpoint()
    assert list_differing_tensors(resumed.trainer, train_session(recipe, device_data).trainer) == []


@pytest.mark.parametrize(
    ("key", "value"),
    [("backbone_lr_scale", 0), ("layer_decay", 1.5), ("grad_clip", -1), ("ema_decay", 1), ("optimizer.momentum", 2)],
)
def test_a_value_out_of_range_is_refused(key, value):
    with pytest.raises(InputError, match=f"{key}: {value}"):
        Recipe(optimizer="sgd", **{key: value})
