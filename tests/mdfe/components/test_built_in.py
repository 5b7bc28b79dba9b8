"""The optional built-in components, each against its formula or a reference implementation."""

import math
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch.nn import functional
from torchvision.transforms import AutoAugment, InterpolationMode
from torchvision.transforms import functional as torchvision_functional
from torchvision.transforms.autoaugment import _apply_op

import mdfe
from mdfe.datasets.decoding import decode_image
from mdfe.datasets.demo import apply_demo_overlay
from mdfe.datasets.geometry import ImageSize
from mdfe.device.detection import detect_hardware
from mdfe.device.hardware import Hardware
from mdfe.errors import InputError
from mdfe.fingerprint.keys import compute_fingerprint
from mdfe.inference.embedder import generate_probe_images
from mdfe.inference.model_file import save_model
from mdfe.losses.branches import BranchObjective
from mdfe.losses.cosine import ArcFace, CircleSoftmax
from mdfe.losses.triplet import soft_triplet_loss
from mdfe.models.backbone import build_backbone
from mdfe.models.ibn import InstanceBatchNorm
from mdfe.models.network import Network
from mdfe.models.weights import load_initial_weights, resolve_weights_path
from mdfe.recipe import Recipe
from mdfe.training.loader import DeviceData
from mdfe.training.session import TrainingSession
from mdfe.training.transforms import AUTOAUGMENT_OPERATIONS, apply_autoaugment, apply_colour_jitter
from tests.support.source_edits import apply_source_edits

SMALL = Recipe(**apply_demo_overlay({}, {"epochs": 2, "warmup_epochs": 0, "precision": "float32", "batch_size": 8}))
LABELS = torch.arange(12) // 3


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


def assert_same_loss(actual, expected, *inputs):
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, inputs) for loss in (actual, expected)))


def sample_features_and_cosines(loss):
    features = torch.randn(12, 8, dtype=torch.float64, requires_grad=True)
    return features, functional.cosine_similarity(features[:, None], loss.weight[None], dim=2)


def test_circle_softmax_equals_its_formula():
    loss, terms = CircleSoftmax(8, 4, label_smoothing=0, scale=64, margin=0.35).double(), []
    features, cosines = sample_features_and_cosines(loss)
    for row, label in zip(cosines, LABELS, strict=True):
        target_term = torch.exp(-64 * max(1.35 - row[label].item(), 0) * (row[label] - 0.65))
        nontarget_sum = sum(
            torch.exp(64 * max(s.item() + 0.35, 0) * (s - 0.35)) for j, s in enumerate(row) if j != label
        )
        terms.append(torch.log(1 + nontarget_sum * target_term))
    assert_same_loss(loss(features, LABELS), sum(terms) / 12, features, loss.weight)


def test_arcface_equals_its_formula_and_decreases_with_the_angle():
    loss, terms = ArcFace(8, 4, label_smoothing=0, scale=30, margin=0.4).double(), []
    features, cosines = sample_features_and_cosines(loss)
    for row, label in zip(cosines, LABELS, strict=True):
        target_term = torch.exp(30 * torch.cos(torch.acos(row[label]) + 0.4))
        terms.append(
            -torch.log(target_term / (target_term + sum(torch.exp(30 * s) for j, s in enumerate(row) if j != label)))
        )
    assert_same_loss(loss(features, LABELS), sum(terms) / 12, features, loss.weight)
    assert (loss.compute_target_logits(torch.linspace(0, math.pi, 200).cos()).diff() < 0).all()


def test_the_soft_triplet_equals_its_formula():
    features, terms = torch.randn(12, 8, dtype=torch.float64, requires_grad=True), []
    for i in range(12):
        hardest_positive = max(
            (features[i] - features[j]).norm() for j in range(12) if j != i and LABELS[j] == LABELS[i]
        )
        hardest_negative = min((features[i] - features[j]).norm() for j in range(12) if LABELS[j] != LABELS[i])
        terms.append(torch.log(1 + torch.exp(hardest_positive - hardest_negative)))
    assert_same_loss(soft_triplet_loss(features, LABELS), sum(terms) / 12, features)


def test_each_branch_gets_one_loss_and_has_unit_norm():
    recipe = replace(SMALL, branches=4, beta=0)
    pooled, normalized = (torch.randn(12, 32, requires_grad=True) for _ in range(2))
    BranchObjective(recipe, 4, 32)(pooled, normalized, LABELS)[0].backward()
    assert [bool(gradient.any()) for gradient in normalized.grad.chunk(4, 1)] == [True, False, True, False]
    assert [bool(gradient.any()) for gradient in pooled.grad.chunk(4, 1)] == [False, True, False, True]
    features = Network(recipe).eval()(torch.from_numpy(generate_probe_images(2, 32)))[1]
    torch.testing.assert_close(features.unflatten(1, (4, 256)).norm(dim=2), torch.ones(2, 4))


def test_ibn_splits_channels_between_instance_norm_and_batch_norm_up_to_conv4():
    x = torch.randn(4, 6, 5, 3).contiguous(memory_format=torch.channels_last)
    halves = functional.instance_norm(x[:, :3]), functional.batch_norm(x[:, 3:], None, None, training=True)
    torch.testing.assert_close(InstanceBatchNorm(6)(x), torch.cat(halves, 1))
    names = build_backbone(Recipe(backbone="resnet50_ibn_a"), uninitialized=True).module.state_dict()
    assert sum(name.endswith("bn1.IN.weight") for name in names) == 13
    assert {"layer3.5.bn1.BN.running_mean", "layer4.0.bn1.running_mean"} <= names.keys()


def test_jitter_equals_torchvisions_steps_per_image():
    images = torch.rand(16, 3, 8, 6)
    with torch.random.fork_rng([]):
        draws = torch.rand(4, 16)
    actual = apply_colour_jitter(images, brightness=0.4, contrast=0.4, saturation=0.4)
    for image, result, (draw, *factors) in zip(images, actual, draws.T.tolist(), strict=True):
        steps = (
            torchvision_functional.adjust_brightness,
            torchvision_functional.adjust_contrast,
            torchvision_functional.adjust_saturation,
        )
        for step, factor in zip(steps, factors, strict=True):
            image = step(image, 0.6 + 0.8 * factor) if draw < 0.5 else image
        torch.testing.assert_close(result, image, atol=1e-3, rtol=0)


def test_autoaugment_has_torchvisions_magnitudes_and_applies_with_its_probability():
    images = torch.from_numpy(generate_probe_images(400, 16)).permute(0, 3, 1, 2)
    strengths = AutoAugment()._augmentation_space(10, (16, 16))
    for name, level in {(name, level) for pair in AutoAugment().policies for name, _, level in pair}:
        strength = 0 if level is None else float(strengths[name][0][level])
        expected = _apply_op(images[:4], name, strength, InterpolationMode.NEAREST, None)
        assert (AUTOAUGMENT_OPERATIONS[name](images[:4], (level or 0) / 9).float() - expected).abs().mean() < 1, name
    changed = (apply_autoaugment(images / 255, chance=0.3) != images / 255).flatten(1).any(1)
    assert 0.18 < changed.float().mean() < 0.33


def test_a_frozen_backbone_is_unchanged_during_frozen_epochs(demo, cache):
    session = TrainingSession(replace(SMALL, frozen_epochs=1), DeviceData(demo, detect_hardware("cpu"), cache, 1), None)

    def train_and_list_changed_tensors():
        before = {name: tensor.clone() for name, tensor in session.trainer.modules.state_dict().items()}
        session.train_epoch()
        after = session.trainer.modules.state_dict()
        return {name for name in before if not torch.equal(before[name], after[name])}

    changed_in_frozen_epoch = train_and_list_changed_tensors()
    assert "objective.classifier.weight" in changed_in_frozen_epoch
    assert not any("backbone" in name for name in changed_in_frozen_epoch)
    assert {"network.backbone.conv1.weight", "network.backbone.bn1.running_mean"} <= train_and_list_changed_tensors()


@pytest.mark.parametrize(
    ("file", "old", "new", "overrides"),
    [
        ("losses/cosine.py", "min=1e-7", "min=1e-6", {"identity_loss": "arcface"}),
        ("training/transforms.py", "0.299", "0.3", {"augmentation": "jitter"}),
        ("training/trainer.py", "backbone.eval()", "backbone", {"frozen_epochs": 1}),
        ("losses/branches.py", "[1::2]", "[::2]", {"branches": 2}),
        ("models/tracing.py", "math.log2", "math.log", {"backbone": "timm/resnet18"}),
        ("datasets/decoding.py", "np.zeros", "np.ones", {"keep_aspect": True}),
    ],
)
def test_an_edit_of_an_optional_component_changes_only_the_keys_that_use_it(file, old, new, overrides):
    def compute_keys():
        return [
            compute_fingerprint(recipe, "data", Hardware("cpu", "float32")).key
            for recipe in (SMALL, replace(SMALL, **overrides))
        ]

    before = compute_keys()
    with apply_source_edits((file, old, new)):
        assert [key == original_key for key, original_key in zip(compute_keys(), before, strict=True)] == [True, False]


def test_padding_keeps_the_aspect_ratio():
    image = Image.new("RGB", (100, 25), "white")
    assert decode_image(image, ImageSize(32, 48)).shape == (32, 48, 3)
    padded = decode_image(image, ImageSize(32, 48, keep_aspect=True))
    assert np.flatnonzero(padded.any((1, 2))).tolist() == list(range(10, 22))
    assert (padded[10:22] == 255).all()
    assert Recipe(image_size=[64, 64]) == Recipe(image_size=64)


STRONG = {"backbone": "resnet50_ibn_a", "branches": 4, "identity_loss": "circle", "metric_loss": "soft_triplet"}
STRONG |= {"augmentation": "autoaugment", "augmentation.chance": 1, "precision": "bfloat16"}
TIMM = {"backbone": "timm/test_resnet", "placement": ["conv4_1"], "identity_loss": "arcface", "augmentation": "jitter"}


@pytest.mark.parametrize("onnx", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("changes", [STRONG, TIMM], ids=["strong", "timm"])
def test_a_non_square_padded_model_trains_saves_and_embeds(demo, cache, changes, onnx):
    recipe = replace(SMALL, image_size=[40, 56], keep_aspect=True, **changes)
    session = TrainingSession(recipe, DeviceData(demo, detect_hardware("cpu"), cache, 1), None)
    session.train_epoch()
    save_model(path := cache / "oblong.safetensors", session.trainer.network, recipe, demo)
    model, pixels = mdfe.load(path, precision="float32"), session.trainer.loader.pixels[:3].copy()
    assert pixels.shape[1:] == (40, 56, 3)
    assert not pixels[:, :, :8].any()
    expected = functional.normalize(session.trainer.network.eval()(torch.from_numpy(pixels))[1]).detach()
    np.testing.assert_allclose(
        model.embed([demo.train.root / name for name in demo.train.paths[:3]]), expected, atol=1e-3
    )
    if onnx:
        from mdfe.inference.onnx_export import MIN_COSINE, compute_min_onnx_cosine, convert_to_onnx, create_session

        assert compute_min_onnx_cosine(create_session(convert_to_onnx(model)), model) >= MIN_COSINE["float32"]


def test_a_timm_backbone_has_its_own_blocks_weights_and_normalisation(tmp_path):
    original = timm.create_model("test_resnet").eval()
    torch.save(original.state_dict(), tmp_path / "w.pth")
    recipe = replace(SMALL, backbone="timm/test_resnet", placement=["conv4_1"], last_stride=2)
    network, pixels = Network(recipe, load_initial_weights(tmp_path / "w.pth", recipe)), torch.rand(2, 32, 32, 3)
    expected = original.forward_features((pixels.permute(0, 3, 1, 2) - 0.5) / 0.5).mean((2, 3))
    torch.testing.assert_close(network.eval()(255 * pixels)[0], expected, atol=1e-4, rtol=1e-4)
    assert "backbone.layer3.0.attention.norm.weight" in network.state_dict()
    with pytest.raises(InputError, match="no position 'conv4_2'; it has conv2_1 to conv2_1, conv3_1"):
        Network(replace(recipe, placement=["conv4_2"]))


@pytest.mark.parametrize(
    ("name", "side"), [("test_resnet", 4), ("test_efficientnet", 4), ("test_byobnet", 4), ("test_convnext", 2)]
)
def test_last_stride_one_doubles_the_feature_map_where_supported(name, side):
    backbone = build_backbone(replace(SMALL, backbone=f"timm/{name}", attention="none"))
    assert backbone.module(torch.zeros(2, 3, 64, 64)).shape == (2, backbone.channels, side, side)
    assert {"conv3_1", "conv4_1", "conv5_1"} <= backbone.positions.keys()


@pytest.mark.parametrize(
    ("name", "message"),
    [("resnet1_8", "did you mean 'resnet18'"), ("resnet18.a1", "no weights"), ("mixer_s32_224", "not a convolutional")],
)
def test_an_invalid_timm_backbone_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        build_backbone(replace(SMALL, backbone=f"timm/{name}", attention="none", image_size=160))


@pytest.mark.slow
def test_a_timm_backbone_gets_its_imagenet_weights():
    recipe = Recipe(backbone="timm/resnet18.a1_in1k", placement=["conv4_2"], image_size=64)
    state = Network(recipe, load_initial_weights(resolve_weights_path(recipe), recipe)).backbone.state_dict()
    original = timm.create_model("resnet18.a1_in1k", pretrained=True)
    assert torch.equal(state["layer3.1.block.conv2.weight"], original.layer3[1].conv2.weight)
