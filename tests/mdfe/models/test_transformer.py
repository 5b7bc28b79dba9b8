"""timm's transformers as backbones, against timm's own models; and `drop_path` and `embedding_dim`."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from huggingface_hub import hf_hub_download
from timm.layers import DropPath, resample_abs_pos_embed
from torch.nn import functional

import mdfe
from mdfe.components.validation import validate_backbones
from mdfe.datasets.demo import apply_demo_overlay
from mdfe.device.detection import detect_hardware
from mdfe.errors import InputError
from mdfe.inference.embedder import generate_probe_images
from mdfe.inference.model_file import save_model
from mdfe.models.network import Network
from mdfe.models.weights import load_initial_weights, resolve_weights_path
from mdfe.recipe import Recipe
from mdfe.training.loader import DeviceData
from mdfe.training.session import TrainingSession

CHECKPOINT = Path("weights.pth")
DINOV2 = "vit_small_patch14_dinov2.lvd142m"


def make_recipe(name="test_vit", **values):
    backbone = name if name.startswith("resnet50") else f"timm/{name}"
    defaults = {"backbone": backbone, "attention": "none", "precision": "float32", "batch_size": 8, "warmup_epochs": 0}
    return Recipe(**apply_demo_overlay({}, defaults | values))


def generate_pixels(recipe):
    return torch.from_numpy(generate_probe_images(2, recipe.input_size))


def assert_equal_features(network, reference, recipe):
    pixels = generate_pixels(recipe)
    mean, std = (torch.tensor(reference.pretrained_cfg[name]) for name in ("mean", "std"))
    with torch.no_grad():
        expected = reference.eval()(((pixels / 255 - mean) / std).permute(0, 3, 1, 2))
        torch.testing.assert_close(network.eval()(pixels)[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "pooling", "image_size"),
    [
        ("test_vit", "cls", (32, 64)),
        ("test_vit", "cls", (80, 320)),  # As many patches as the checkpoint's 10 × 10, in another grid.
        ("test_vit2", "avg", (48, 32)),  # It has a register token, and a norm after the pooling.
        pytest.param("deit_tiny_patch16_224", "cls", (32, 48), marks=pytest.mark.slow),
        pytest.param("eva02_tiny_patch14_224", "avg", (28, 56), marks=pytest.mark.slow),
        pytest.param("swin_tiny_patch4_window7_224", "avg", (64, 96), marks=pytest.mark.slow),
    ],
)
def test_features_equal_those_of_timm_with_the_same_checkpoint_and_size(name, pooling, image_size):
    torch.manual_seed(0)
    state = {name: 0.1 * torch.randn_like(tensor) for name, tensor in timm.create_model(name).state_dict().items()}
    torch.save({"state_dict": state}, CHECKPOINT)
    recipe = make_recipe(name, pooling=pooling, image_size=image_size)
    validate_backbones([recipe])
    source = {"file": str(CHECKPOINT)}
    reference = timm.create_model(name, True, pretrained_cfg_overlay=source, num_classes=0, img_size=image_size)
    assert_equal_features(Network(recipe, load_initial_weights(CHECKPOINT, recipe)), reference, recipe)


@pytest.mark.slow
def test_pretrained_dinov2_equals_timms_in_both_checkpoint_formats():
    recipe = make_recipe(DINOV2, pretrained=True, pooling="cls", image_size=(56, 84))
    reference = timm.create_model(DINOV2, pretrained=True, num_classes=0, img_size=(56, 84))
    for path in (resolve_weights_path(recipe), Path(hf_hub_download("facebook/dinov2-small", "model.safetensors"))):
        assert_equal_features(Network(recipe, load_initial_weights(path, recipe)), reference, recipe)


def test_a_prefixed_checkpoint_is_resampled_and_an_incomplete_one_is_refused():
    recipe, state = make_recipe(), timm.create_model("test_vit").state_dict()
    torch.save({f"base.{name}": tensor for name, tensor in state.items()}, CHECKPOINT)
    expected = resample_abs_pos_embed(state["pos_embed"], [2, 2])
    torch.testing.assert_close(load_initial_weights(CHECKPOINT, recipe)["pos_embed"], expected)
    torch.save({name: tensor for name, tensor in state.items() if name != "cls_token"}, CHECKPOINT)
    with pytest.raises(InputError, match="missing"):
        load_initial_weights(CHECKPOINT, recipe)
    torch.save(state | {"pos_embed": state["pos_embed"][:, :-3]}, CHECKPOINT)
    with pytest.raises(InputError, match="timm cannot convert"):
        load_initial_weights(CHECKPOINT, recipe)


def test_gem_pools_the_patch_tokens():
    recipe = make_recipe(pooling="gem", image_size=(32, 48))
    validate_backbones([recipe])
    network, pixels = Network(recipe).eval(), generate_pixels(recipe)
    tokens = network.backbone.forward_features((pixels.permute(0, 3, 1, 2) / 255 - 0.5) / 0.5)[:, 1:]
    torch.testing.assert_close(network(pixels)[0], tokens.clamp(min=1e-6).pow(3).mean(1).pow(1 / 3))
    torch.testing.assert_close(network.compute_feature_maps(pixels), tokens.mT.unflatten(2, (2, 3)))


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        (DINOV2, {"image_size": 256, "attention": "nla"}, "(?s)multiples of 14.*`image_size: 252`.*`attention: none`"),
        (DINOV2, {"image_size": (20, 100)}, r"`image_size: \[28, 98\]`"),
        ("swin_tiny_patch4_window7_224", {"image_size": 70, "pooling": "cls"}, "(?s)`image_size: 64`.*`pooling: avg`"),
        ("test_resnet", {"pooling": "cls"}, "no class token"),
        ("resnet50", {"pooling": "cls"}, "no class token"),
        ("resnet50", {"backbone": "densenet169", "drop_path": 0.1}, "`drop_path: 0`"),
        ("densenet121", {"drop_path": 0.1}, "`drop_path: 0`"),
        ("resnet50", {"branches": 4, "embedding_dim": 30}, "not divisible by branches"),
    ],
)
def test_an_invalid_setting_is_refused_with_a_valid_value(name, values, message):
    with pytest.raises(InputError, match=message):
        validate_backbones([make_recipe(name, **values)])


@pytest.mark.parametrize("name", ["resnet50", "test_resnet", "test_vit"])
def test_drop_path_rises_to_its_rate_and_acts_only_in_training(name):
    recipe = make_recipe(name, drop_path=0.5)
    network, baseline, pixels = Network(recipe), Network(replace(recipe, drop_path=0)), generate_pixels(recipe)
    rates = [layer.drop_prob for layer in network.modules() if isinstance(layer, DropPath)]
    assert (rates, rates[-1]) == (sorted(rates), pytest.approx(0.5))
    state = {key: torch.rand_like(x) / 9 if x.is_floating_point() else x for key, x in baseline.state_dict().items()}
    for model in (network, baseline):
        model.load_state_dict(state | {"mean": baseline.mean, "std": baseline.std})
    assert torch.equal(network.eval()(pixels)[0], baseline.eval()(pixels)[0])
    assert not torch.equal(network.train()(pixels)[0], baseline.train()(pixels)[0])
    assert recipe.get_architecture_values() == replace(recipe, drop_path=0).get_architecture_values()


@pytest.mark.parametrize("branches", [0, 2])
def test_embedding_dim_projects_each_branch_before_the_neck(branches):
    recipe = make_recipe("resnet50", branches=branches, embedding_dim=24)
    network, pixels = Network(recipe).eval(), generate_pixels(recipe)
    unprojected = Network(replace(recipe, embedding_dim=0)).eval()(pixels)[0]
    pooled, normalized = network(pixels)
    torch.testing.assert_close(pooled, unprojected @ torch.block_diag(*network.projection.parameters()).T)
    assert normalized.shape == (2, network.channels) == (2, 24)


@pytest.mark.parametrize("onnx", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_transformer_resumes_exactly_and_its_model_embeds_and_fine_tunes_at_another_size(demo, cache, onnx):
    recipe = make_recipe(pooling="cls", image_size=(32, 64), drop_path=0.3, embedding_dim=16, layer_decay=0.8)
    device_data = DeviceData(demo, detect_hardware("cpu"), cache, 1)
    uninterrupted = TrainingSession(recipe, device_data, None)
    uninterrupted.train_epoch()
    resumed = TrainingSession(recipe, device_data, None, uninterrupted.serialize_checkpoint())
    for session in (uninterrupted, resumed):
        session.train_epoch()
    torch.testing.assert_close(resumed.trainer.get_state(), uninterrupted.trainer.get_state(), rtol=0, atol=0)

    network, pixels = resumed.trainer.network.eval(), generate_pixels(recipe)
    save_model(path := Path("model.safetensors"), network, recipe, demo)
    model = mdfe.load(path, precision="float32")
    np.testing.assert_allclose(
        model.embed(pixels.numpy()), functional.normalize(network(pixels)[1]).detach(), atol=1e-4
    )

    resized = replace(recipe, image_size=(64, 32), drop_path=0)
    position_embedding = Network(resized, load_initial_weights(path, resized)).backbone.pos_embed
    torch.testing.assert_close(position_embedding, resample_abs_pos_embed(network.backbone.pos_embed, [4, 2], [2, 4]))
    if onnx:
        from mdfe.inference.onnx_export import MIN_COSINE, compute_min_onnx_cosine, convert_to_onnx, create_session

        assert compute_min_onnx_cosine(create_session(convert_to_onnx(model)), model) >= MIN_COSINE["float32"]
