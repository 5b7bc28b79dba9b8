"""timm's and the user's backbones: they equal their reference models, or are refused while planning."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch

import mdfe
from mdfe.components.plugins import PartsFile
from mdfe.components.validation import validate_backbones
from mdfe.datasets.demo import apply_demo_overlay
from mdfe.device.hardware import Hardware
from mdfe.errors import InputError
from mdfe.fingerprint.digests import hash_values
from mdfe.fingerprint.keys import compute_fingerprint, identify_initial_weights
from mdfe.inference.embedder import generate_probe_images
from mdfe.io.tensor_file import serialize_tensors
from mdfe.models.backbone import build_backbone
from mdfe.models.network import Network
from mdfe.models.weights import load_initial_weights, resolve_weights_path
from mdfe.recipe import Recipe
from search.execution.planning import plan_dry_run
from search.execution.request import create_request
from search.run import create_parser
from tests.support.commands import write_file

SMALL = Recipe(**apply_demo_overlay({}, {"attention": "none", "image_size": 64}))
PIXELS = torch.from_numpy(generate_probe_images(4, 64))
PLUGIN_BACKBONES = Path(__file__).with_name("plugin_backbones.py")
WITH_HEAD = "mobilenetv4_conv_small_035"


def normalize_pixels(model):
    mean, std = (torch.tensor(model.pretrained_cfg[name]) for name in ("mean", "std"))
    return ((PIXELS / 255 - mean) / std).permute(0, 3, 1, 2)


def compute_cpu_fingerprint(recipe):
    return compute_fingerprint(recipe, "data", Hardware("cpu", "float32"))


@pytest.mark.parametrize("name", [WITH_HEAD, "test_convnext", "test_efficientnet"])
def test_pooled_features_equal_timms(name):
    model = timm.create_model(name, num_classes=0)
    torch.save(model.state_dict(), "weights.pth")
    recipe = replace(SMALL, backbone=f"timm/{name}", last_stride=2)
    network = Network(recipe, load_initial_weights(Path("weights.pth"), recipe))
    torch.testing.assert_close(network(PIXELS)[0], model(normalize_pixels(model)), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("name", "channels"), [("test_resnet", 96), ("test_convnext", 64)])
def test_feature_maps_are_the_input_of_the_pooling(name, channels):
    network = Network(replace(SMALL, backbone=f"timm/{name}", last_stride=2)).eval()
    assert network.compute_feature_maps(PIXELS).shape == (4, channels, 2, 2)


def test_last_stride_one_doubles_the_map_of_an_anti_aliased_network():
    backbone = build_backbone(replace(SMALL, backbone="timm/resnetblur18"))
    assert backbone.module(torch.zeros(2, 3, 64, 64)).shape == (2, 512, 4, 4)


@pytest.mark.parametrize(
    ("name", "last_stride", "is_corrected"),
    [(WITH_HEAD, 2, True), ("resnetblur18", 1, True), ("resnetblur18", 2, False), ("test_resnet", 1, False)],
)
def test_only_corrected_backbones_get_new_keys(name, last_stride, is_corrected):
    recipe = replace(SMALL, backbone=f"timm/{name}", last_stride=last_stride)
    fingerprint, legacy_fingerprint = (
        compute_cpu_fingerprint(recipe),
        compute_cpu_fingerprint(replace(recipe, timm_legacy=True)),
    )
    released_fields = ("recipe", "data", "weights", "device", "precision", "code")
    assert legacy_fingerprint.key == hash_values({field: getattr(fingerprint, field) for field in released_fields})
    assert (
        (fingerprint.key != legacy_fingerprint.key)
        == bool(fingerprint.describe_changes_since(legacy_fingerprint))
        == is_corrected
    )


def test_model_of_version_0_2_keeps_its_head_at_each_position():
    recipe = replace(SMALL, backbone="timm/test_convnext")
    network = Network(replace(recipe, timm_legacy=True)).eval()
    values = {key: value for key, value in recipe.to_dict().items() if key != "timm_legacy"}
    Path("old.safetensors").write_bytes(
        serialize_tensors(network.state_dict(), {"kind": "model", "recipe": values, "dataset": "d"})
    )
    model = timm.create_model("test_convnext", num_classes=0, global_pool="").eval()
    model.load_state_dict(network.backbone.state_dict())
    expected = torch.nn.functional.normalize(model(normalize_pixels(model)).mean((2, 3))).detach()
    np.testing.assert_allclose(
        mdfe.load("old.safetensors", "cpu", "float32").embed(PIXELS.numpy()), expected, atol=1e-5
    )
    with pytest.raises(InputError, match="--set timm_legacy=True"):
        resolve_weights_path(replace(recipe, pretrained="old.safetensors"))


def test_key_follows_timms_default_weights_tag(monkeypatch):
    recipe = Recipe(backbone="timm/resnet18", attention="none")
    assert identify_initial_weights(recipe) == "timm/resnet18"  # As in version 0.2.0.
    configurations = timm.models._registry._model_pretrained_cfgs
    monkeypatch.setitem(configurations, "resnet18", configurations["resnet18.tv_in1k"])
    assert identify_initial_weights(recipe) == "timm/resnet18.tv_in1k"
    assert identify_initial_weights(replace(recipe, backbone="timm/resnet18.a2_in1k")) == "timm/resnet18.a2_in1k"


@pytest.mark.parametrize("backbone", ["timm/test_resnet", "timm/test_efficientnet", "FixedSize"])
def test_gem_is_accepted_after_a_rectifier(backbone):
    recipe = replace(SMALL, backbone=backbone, pooling="gem", parts=PartsFile.read(PLUGIN_BACKBONES))
    validate_backbones([recipe])
    assert Network(recipe)(PIXELS)[0].min() > 0


def test_own_backbone_is_probed_at_image_size():
    recipe = replace(SMALL, backbone="FixedSize", parts=PartsFile.read(PLUGIN_BACKBONES))
    backbone = build_backbone(recipe)
    assert backbone.channels_by_position == {"conv2_1": 8, "conv3_1": 16}
    assert backbone.module.input_sizes == {64}


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("base: {backbone: timm/resnet1_8}", "did you mean 'resnet18'"),
        ("base: {backbone: timm/test_vit}", "use `attention: none`"),
        ("base: {backbone: timm/test_resnet}", "no position 'conv3_4'"),
        ("base: {backbone: timm/test_convnext, attention: none, pooling: gem}", "negative values"),
        ("base: {backbone: timm/test_convnext, attention: none}\nvary: {last_stride: [1, 2]}", "has no effect"),
        (
            f"parts: {PLUGIN_BACKBONES}\nbase: {{backbone: FixedSize, attention: none}}",
            r"plugin_backbones.py, line \d+",
        ),
        (
            f"parts: {PLUGIN_BACKBONES}\nbase: {{backbone: build_unrectified, attention: none, pooling: gem}}",
            "negative values",
        ),
        (
            "design: optimize\nbudget: {trials: 3}\nbase: {backbone: timm/test_resnet, attention: none}\n"
            "vary: {backbone: [timm/test_resnet, timm/test_convnext], pooling: [avg, gem]}",
            "negative values",
        ),
    ],
)
def test_dry_run_refuses_what_training_would(space, message):
    with pytest.raises(InputError, match=message):
        plan_dry_run(create_request(create_parser().parse_args([str(write_file("space.yaml", space)), "--dry-run"])))
