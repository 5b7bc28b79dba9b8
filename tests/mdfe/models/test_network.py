"""The network, its non-local block, and the loading of initial weights."""

import tarfile
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file

from mdfe.components.registry import BACKBONES
from mdfe.device.cpu_convolution import MatmulConv2d, use_cpu_convolutions
from mdfe.errors import InputError
from mdfe.inference.embedder import Embedder
from mdfe.models.network import Network
from mdfe.models.non_local import NonLocal
from mdfe.models.weights import describe_initial_weights, load_initial_weights, resolve_weights_path
from mdfe.recipe import Recipe
from search.execution.model_costs import estimate_checkpoint_bytes

SMALL = Recipe(pretrained=False, width=0.125, image_size=32)
PIXELS = torch.randint(0, 256, (4, 32, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("r", [1, 2, 8, 16])
def test_a_new_block_is_the_identity_and_its_inner_width_is_c_over_r(r):
    block, x = NonLocal(64, r=r, nla_softmax=False), torch.randn(2, 64, 5, 3)
    assert torch.equal(block(x), x)
    assert block.restore.weight.shape == (64, 64 // r)
    assert block.project.weight.shape == (3 * 64 // r, 64)


@pytest.mark.parametrize("softmax", [False, True])
@pytest.mark.parametrize("r", [1, 8])
def test_the_block_equals_its_equation(r, softmax):
    block, x = NonLocal(32, r=r, nla_softmax=softmax).double(), torch.randn(2, 32, 4, 3, dtype=torch.float64)
    torch.nn.init.normal_(block.norm.weight)
    projected = torch.conv2d(x, block.project.weight[..., None, None], block.project.bias)
    theta, phi, g = projected.flatten(2).chunk(3, 1)
    affinity = theta.mT @ phi
    y = (affinity.softmax(2) if softmax else affinity / 12) @ g.mT
    expected = x + block.norm(torch.conv2d(y.mT.reshape(2, -1, 4, 3), block.restore.weight[..., None, None]))
    torch.testing.assert_close(block(x), expected)


@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("shape", [(1, 1), (4, 4), (5, 3)])
def test_small_convolutions_equal_torchs_in_value_and_gradients(kernel, stride, shape):
    layer = MatmulConv2d(32, 24, kernel, stride, kernel // 2, bias=False).to(memory_format=torch.channels_last)
    x = torch.randn(4, 32, *shape).bfloat16().contiguous(memory_format=torch.channels_last).requires_grad_()
    with torch.autocast("cpu"):
        actual = layer(x)
    expected = torch.nn.Conv2d.forward(layer, x.float())
    assert "Convolution" not in actual.grad_fn.name()
    output_gradient = torch.randn_like(expected)
    for actual_tensor, expected_tensor in zip(
        *([y, *torch.autograd.grad(y, (x, layer.weight), output_gradient)] for y in (actual, expected)), strict=True
    ):
        assert (actual_tensor - expected_tensor).norm() < 0.01 * expected_tensor.norm()


@pytest.mark.parametrize("arguments", [{"groups": 2}, {"dilation": 2}])
def test_grouped_and_dilated_convolutions_are_not_replaced(arguments):
    use_cpu_convolutions(block := torchvision.models.resnet.Bottleneck(32, 8, **arguments))
    assert (type(block.conv1), type(block.conv2)) == (MatmulConv2d, torch.nn.Conv2d)


def test_attention_is_inserted_at_its_placement_and_preserves_the_initial_output():
    network = Network(replace(SMALL, placement=("conv2_1", "conv4_6")))
    actual = [name for name, module in network.named_modules() if isinstance(module, NonLocal)]
    assert actual == ["backbone.layer1.0.attention", "backbone.layer3.5.attention"]
    assert torch.equal(network(PIXELS)[1], Network(replace(SMALL, attention="none"))(PIXELS)[1])


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_resnet50_with_torchvisions_weights_equals_torchvisions(tmp_path, suffix):
    original, path = torchvision.models.resnet50().eval(), tmp_path / f"weights{suffix}"
    (torch.save if suffix == ".pth" else save_file)(original.state_dict(), path)
    recipe = Recipe(pretrained=str(path), last_stride=2, image_size=32)
    original.fc = torch.nn.Identity()
    normalise = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    actual = Network(recipe, load_initial_weights(resolve_weights_path(recipe), recipe)).eval()(PIXELS)[0]
    torch.testing.assert_close(actual, original(normalise(PIXELS.permute(0, 3, 1, 2) / 255)), rtol=1e-3, atol=1e-3)


def test_last_stride_one_doubles_the_map_without_dilation():
    backbone = Network(SMALL).backbone
    assert backbone(torch.zeros(1, 3, 64, 64)).shape[2:] == (4, 4)
    assert {module.dilation for module in backbone.modules() if isinstance(module, torch.nn.Conv2d)} == {(1, 1)}


@pytest.mark.parametrize(
    ("name", "reference_name"),
    [
        ("squeezenet1_1", "squeezenet1_1"),
        ("shufflenet_v2", "shufflenet_v2_x1_0"),
        ("mobilenet_v2", "timm:mobilenetv2_100"),
        ("xception", "timm:legacy_xception"),
        ("inception_v4", "timm:inception_v4"),
        ("densenet169", "timm:densenet169"),
    ],
)
def test_each_backbone_loads_its_reference_state_dict(tmp_path, name, reference_name):
    model = (
        timm.create_model(reference_name[5:])
        if reference_name.startswith("timm:")
        else torchvision.models.get_model(reference_name)
    )
    torch.save(model.state_dict(), tmp_path / "w.pth")
    recipe = Recipe(backbone=name, attention="none")
    network = Network(recipe, load_initial_weights(tmp_path / "w.pth", recipe))
    assert all(torch.equal(tensor, model.state_dict()[key]) for key, tensor in network.backbone.state_dict().items())
    assert network.channels == BACKBONES[name].channels
    assert 1 < estimate_checkpoint_bytes(recipe, 1) / (12 * sum(p.numel() for p in network.parameters())) < 1.3
    if reference_name.startswith("timm:"):
        assert (BACKBONES[name].mean, BACKBONES[name].std) == (
            model.pretrained_cfg["mean"],
            model.pretrained_cfg["std"],
        )


def test_mismatched_weights_are_refused(tmp_path):
    torch.save(torchvision.models.resnet18().state_dict(), tmp_path / "w.pth")
    with pytest.raises(InputError, match=r"does not hold the weights of resnet50.*missing"):
        resolve_weights_path(Recipe(pretrained=str(tmp_path / "w.pth")))


@pytest.fixture(scope="module")
def backbone():
    return Network(replace(SMALL, attention="none")).backbone.state_dict()


def add_prefix(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


HEADS = {"heads.weight": torch.zeros(3, 256), "bottleneck.weight": torch.ones(256)}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {"state_dict": add_prefix("module.", state), "epoch": 60},
        lambda state: {"model": add_prefix("backbone.", state) | HEADS, "optimizer": {"state": {0: {"step": PIXELS}}}},
        lambda state: add_prefix("base.", state | {"fc.weight": torch.zeros(9, 256)}),
        lambda state: {"run": {"net": add_prefix("module._orig_mod.encoder.", state)}},
        lambda state: {"model": state, "model_ema": state},
    ],
)
def test_wrapped_and_prefixed_weights_load_as_plain_ones(tmp_path, backbone, wrap):
    torch.save(wrap(backbone), path := tmp_path / "w.bin")
    actual = load_initial_weights(path, SMALL)
    assert actual.keys() == backbone.keys()
    assert all(torch.equal(actual[name], tensor) for name, tensor in backbone.items())
    assert "the backbone under" in describe_initial_weights(path, SMALL)


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda state: add_prefix("base.", state | {"layer3.6.conv1.weight": PIXELS}), "1 tensors unexpected"),
        (lambda state: add_prefix("base.", state | {"conv1.weight": PIXELS}), "1 tensors of another shape"),
        (lambda state: add_prefix("base.", dict(list(state.items())[1:])), "1 tensors missing"),
        (lambda state: {"model": state, "ema": state | {"bn1.bias": state["bn1.bias"] + 1}}, "several backbones"),
        (lambda state: {"epoch": 3}, "not a file of named tensors"),
        (lambda state: PIXELS, "not a file of named tensors"),
    ],
)
def test_a_prefixed_checkpoint_must_match_every_tensor(tmp_path, backbone, wrap, message):
    torch.save(wrap(backbone), tmp_path / "w.pth")
    with pytest.raises(InputError, match=message):
        load_initial_weights(tmp_path / "w.pth", SMALL)


def test_the_legacy_tar_format_is_refused_with_advice(tmp_path):
    with tarfile.open(tmp_path / "resnet50-19c8e357.pth", "w") as archive:
        for name in ("sys_info", "pickle", "tensors", "storages"):
            archive.addfile(tarfile.TarInfo(name))
    with pytest.raises(InputError, match=r"oldest format.*pretrained=true"):
        load_initial_weights(tmp_path / "resnet50-19c8e357.pth", SMALL)


class CreatesFileOnUnpickle:
    def __reduce__(self):
        return open, ("created", "w")


def test_loading_weights_runs_no_code(tmp_path):
    torch.save({"conv1.weight": CreatesFileOnUnpickle()}, tmp_path / "w.pth")
    with pytest.raises(InputError, match="not a file of named tensors"):
        resolve_weights_path(Recipe(pretrained=str(tmp_path / "w.pth")))
    assert not (tmp_path / "created").exists()


def test_folding_preserves_the_features_and_does_not_modify_the_network():
    network = Network(SMALL)
    for _ in range(30):
        network(PIXELS)
    before = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    actual = Embedder(network, SMALL, "float32").embed_batches([PIXELS], 4)
    assert network.training
    assert all(torch.equal(tensor, before[name]) for name, tensor in network.state_dict().items())
    np.testing.assert_allclose(actual, torch.nn.functional.normalize(network.eval()(PIXELS)[1]).detach(), atol=1e-4)
