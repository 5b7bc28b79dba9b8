"""Components from a parts file: training, keys, options, saved models and error messages."""

import json
import os
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from optuna.distributions import FloatDistribution

import mdfe
from mdfe.components.plugins import PartsFile
from mdfe.components.validation import validate_components
from mdfe.datasets.demo import apply_demo_overlay
from mdfe.device.detection import detect_hardware
from mdfe.device.hardware import Hardware
from mdfe.errors import InputError
from mdfe.fingerprint.keys import compute_fingerprint, compute_recipe_key
from mdfe.inference.embedder import Embedder, generate_probe_images
from mdfe.inference.model_file import save_model
from mdfe.io.recipe_file import parse_settings, read_recipe
from mdfe.models.network import Network
from mdfe.models.weights import load_initial_weights
from mdfe.recipe import Recipe
from mdfe.training.loader import DeviceData
from mdfe.training.session import TrainingSession
from search.space.boundary_configs import list_boundary_rows
from search.space.designs import expand_design
from search.space.rows import build_exported_recipe
from search.space.schema import load_space
from tests.support.commands import ROOT, extract_code_blocks, write_file

PAGE = [ROOT / "docs" / "parts.md"]
MANUAL_EXAMPLE = extract_code_blocks("python", PAGE)[0]
MORE_PLUGINS = (
    "\n\n" + (ROOT / "tests/programs/plugin_components.py").read_text().partition("from torch import nn\n")[2]
)
ALL_SLOTS = {
    "backbone": "build_tiny",
    "attention": "Gate",
    "placement": ["conv3_1"],
    "pooling": "GeM",
    "identity_loss": "Focal",
}
ALL_SLOTS |= {"metric_loss": "contrast", "augmentation": "add_noise", "attention.ratio": 2}


def write_parts_file(old="", new=""):
    assert old in MANUAL_EXAMPLE + MORE_PLUGINS
    return PartsFile.read(write_file("parts.py", (MANUAL_EXAMPLE + MORE_PLUGINS).replace(old, new)))


def make_small_recipe(file, values):
    return Recipe(**apply_demo_overlay({}, {"epochs": 2, "precision": "float32", "parts": file, **values}))


def compute_key(recipe):
    return compute_fingerprint(recipe, "data", Hardware("cpu", "float32")).key


def test_a_part_in_every_slot_trains_and_resumes_exactly_without_its_file(demo, cache):
    recipe = pickle.loads(pickle.dumps(make_small_recipe(write_parts_file(), ALL_SLOTS)))
    Path("parts.py").unlink()
    validate_components([recipe])
    device_data = DeviceData(demo, detect_hardware("cpu"), cache, 1)
    uninterrupted = TrainingSession(recipe, device_data, None)
    uninterrupted.train_epoch()
    resumed = TrainingSession(recipe, device_data, None, uninterrupted.serialize_checkpoint())
    without_noise = TrainingSession(
        replace(recipe, **{"augmentation.amount": 0}), device_data, None, uninterrupted.serialize_checkpoint()
    )
    for session in (uninterrupted, resumed, without_noise):
        session.train_epoch()
    state = uninterrupted.trainer.get_state()
    assert all(torch.equal(tensor, state[name]) for name, tensor in resumed.trainer.get_state().items())
    assert not torch.equal(without_noise.trainer.network.pool.mix.weight, state["network.pool.mix.weight"])
    assert state["network.backbone.2.attention.gate.0.weight"].shape == (8, 16)
    assert uninterrupted.evaluate_model()["scores"]["mAP"] > 0


def test_an_edit_changes_the_keys_of_the_rows_that_use_it_and_no_others():
    rows = {"paper": {}, "gate": {"attention": "Gate"}, "loss": {"metric_loss": "contrast"}, "net": ALL_SLOTS}

    def list_changed_rows(old, new):
        return {
            name
            for name, row in rows.items()
            if compute_key(make_small_recipe(write_parts_file(), row))
            != compute_key(make_small_recipe(write_parts_file(old, new), row))
        }

    assert list_changed_rows("-1e4", "-1e3") == {"loss", "net"}
    assert list_changed_rows("2 * x", "3 * x") == {"gate", "net"}
    assert list_changed_rows("out_channels, 3, 2, 1", "out_channels, 5, 2, 2") == {"net"}
    assert list_changed_rows("class Gate", "def unused(): ...\n# A note.\nclass Gate") == set()
    assert compute_key(make_small_recipe(write_parts_file(), {})) == compute_key(make_small_recipe(None, {}))


def test_options_are_part_of_the_key():
    def make_recipe_with_options(**options):
        return make_small_recipe(write_parts_file(), {"attention": "Gate", "augmentation": "add_noise", **options})

    default = make_recipe_with_options()
    assert (default.to_dict()["attention.ratio"], default.get_effective_values()["augmentation.amount"]) == (4, 0.1)
    assert compute_key(
        make_recipe_with_options(**{"attention.ratio": "4", "identity_loss.power": 3, "r": 2})
    ) == compute_key(default)
    assert (
        len({compute_key(make_recipe_with_options(**{"augmentation.amount": amount})) for amount in (0, 0.1, 1, 1.0)})
        == 3
    )


def test_a_stored_recipe_is_rebuilt_but_cannot_run_the_file():
    recipe = make_small_recipe(
        write_parts_file("import torch", "import torch; open('ran', 'w')"), ALL_SLOTS | {"identity_loss.scale": 8}
    )
    stored = Recipe(**json.loads(json.dumps(recipe.to_dict())))
    assert (stored.to_dict(), stored.get_effective_values()) == (recipe.to_dict(), recipe.get_effective_values())
    assert compute_recipe_key(replace(stored, seed=1)) == compute_recipe_key(replace(recipe, seed=1))
    with pytest.raises(InputError, match="--parts FILE"):
        Network(stored)
    with pytest.raises(InputError, match="not the record"):
        Recipe(parts="parts.py")
    assert not Path("ran").exists()


def test_a_model_opens_only_with_the_file_that_it_was_trained_with(demo):
    recipe, images = make_small_recipe(write_parts_file(), ALL_SLOTS), generate_probe_images(3, 32)
    network = Network(recipe)
    save_model(path := Path("model.safetensors"), network, recipe, demo)
    with pytest.raises(InputError, match=r"needs the parts in parts\.py.*--parts FILE"):
        mdfe.load(path)
    write_parts_file("2 * x", "open('ran', 'w') and x")
    with pytest.raises(InputError, match=r"is not the parts\.py that it was trained with"):
        mdfe.load(path, parts="parts.py")
    assert not Path("ran").exists()
    edited_file = write_parts_file("def contrast", "def renamed")
    embeddings = mdfe.load(path, parts="parts.py").embed(images)
    np.testing.assert_allclose(embeddings, Embedder(network, recipe, "float32").embed(images), atol=1e-5)
    assert (
        load_initial_weights(path, make_small_recipe(edited_file, ALL_SLOTS | {"metric_loss": "wrt"})).keys()
        == network.state_dict().keys()
    )

    recipe = make_small_recipe(write_parts_file(), {"metric_loss": "contrast"})
    save_model(path, Network(recipe), recipe, demo)
    assert mdfe.load(path).recipe.metric_loss == "contrast"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("class Gate(nn.Module):", "class Gate(nn.Module)", "line 5: expected ':'"),
        ("channels, *, ratio=4", "channels, size, *, ratio=4", r"line 5: Gate"),
        ("channels, *, ratio=4", "channels, ratio=4", r"line 5: Gate, put `\*,` before ratio"),
        ("temperature=0.1", "temperature", "line 15: contrast needs a plain default"),
        ("import torch", "import torch, sibling", "line 1: sibling is a sibling module"),
        ("import torch", "import torch, not_installed", "line 1: .*ModuleNotFoundError"),
        ("channels // ratio", "channels // ration", "line 8: Gate, attention.ratio=2: NameError"),
        ("x.mean((2, 3))", "x.mean((1, 2))", "line 12: Gate.*RuntimeError"),
        ("2 * x *", "2 *", r"line 5: Gate.*returns \[6, 16, 1, 1\], not \[6, 16, 4, 4\]"),
        (
            "-(log_probabilities * is_positive).sum()",
            "-(log_probabilities * is_positive).sum(1)",
            "line 15: contrast.*not a scalar",
        ),
        ("normalize(features)", "normalize(features.detach())", "contrast.*no gradient"),
        ("torch.randn_like(images)", "__import__('random').random()", "add_noise.*not deterministic"),
        ("ConvBlock(8, channels))", "ConvBlock(8, channels), nn.Flatten())", r"build_tiny.*not maps"),
        (
            "ConvBlock(8, 8), ConvBlock(8, channels)",
            "ConvBlock(8, channels)",
            "no position 'conv3_1'; it has conv1_1 to conv1_1, ",
        ),
    ],
)
def test_an_error_names_its_line_in_the_parts_file(old, new, message):
    write_file("sibling.py", "")
    values = ALL_SLOTS if "size" not in new else {"attention": "Gate"}
    with pytest.raises(InputError, match=message) as raised:
        validate_components([make_small_recipe(write_parts_file(old, new), values)])
    assert "parts.py, line" in str(raised.value) or "position" in message


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base: {attention: gate}", "did you mean 'Gate'"),
        ("base: {attention: Gate, attention.ration: 2}", "did you mean 'attention.ratio'"),
        ("vary: {attention: [Gate], attention.ratio: [2, 2.5]}", "vary.attention.ratio: 2.5 is not a valid integer"),
        ("vary: {attention.ratio: [2, 4]}", "no row's attention has this option"),
        ("base: {augmentation: jitter, augmentation.chance: 2}", "at most 1"),
    ],
)
def test_an_invalid_space_is_refused_while_planning(text, message):
    write_parts_file()
    with pytest.raises(InputError, match=message):
        expand_design(load_space(write_file("space.yaml", f"parts: parts.py\n{text}")), demo=False)


def test_options_are_searched_and_exported():
    write_parts_file()
    text = "parts: parts.py\ndesign: optimize\nbudget: {trials: 9}\n"
    text += "vary: {identity_loss: [softmax, Focal], identity_loss.power: {low: 1, high: 3}}"
    space = load_space(write_file("space.yaml", text), parse_settings(["pooling=GeM", "attention=CBAM"]))
    assert space.vary["identity_loss.power"] == FloatDistribution(1.0, 3.0)
    rows = [*expand_design(space, demo=False), *list_boundary_rows(space, demo=False)]
    assert all(space.vary.keys() <= row.recipe.to_dict().keys() for row in rows)
    assert {(row.recipe.pooling, row.recipe.attention) for row in rows} == {("GeM", "cbam")}
    for row in rows:
        values, _ = read_recipe(write_file("elsewhere/best.yaml", json.dumps(build_exported_recipe(space, row))))
        assert compute_key(Recipe(**values)) == compute_key(row.recipe)


def test_planning_neither_runs_the_file_nor_imports_torch():
    write_file("parts.py", "open('ran', 'w')\n" + MANUAL_EXAMPLE)
    write_file("gate.yaml", extract_code_blocks("yaml", PAGE)[0])
    command = [sys.executable, ROOT / "tests/programs/report_torch_import.py", "gate.yaml", "--dry-run"]
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert "3 trials" in process.stdout, process.stderr
    assert process.stdout.endswith("False\n")
    assert not Path("ran").exists()


@pytest.mark.parametrize("values", [{"r": 2.5}, {"lr": True}, {"epochs": None}, {"placement": 3}, {"colour": 1}])
def test_values_of_the_wrong_type_are_refused(values):
    with pytest.raises(InputError, match=f"^{next(iter(values))}: "):
        Recipe(**values)
