"""A plugin backbone that loads its own weights."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from mdfe.components.plugins import PartsFile
from mdfe.components.validation import validate_backbones
from mdfe.device.hardware import Hardware
from mdfe.errors import InputError
from mdfe.fingerprint.keys import compute_fingerprint
from mdfe.inference.model_file import read_model_unchecked, write_model
from mdfe.models.network import Network
from mdfe.recipe import Recipe
from tests.support.commands import ROOT, write_file
from tests.support.driver import plan_run

PARTS = ROOT / "tests/programs/self_loading_backbone.py"


def save_weights(path, seed):
    generator = torch.Generator().manual_seed(seed)
    torch.save({"weight": torch.randn(8, 3, 4, 4, generator=generator), "bias": torch.zeros(8)}, path)


def make_recipe(path="", **values):
    options = {"backbone.path": str(Path(path).resolve()) if path else ""}
    return Recipe(
        backbone="build_stem", attention="none", image_size=32, parts=PartsFile.read(PARTS), **options | values
    )


def identify_weights(recipe):
    return compute_fingerprint(recipe, "data", Hardware("cpu", "float32")).weights


def test_the_key_follows_the_loaded_weights_and_not_the_seed():
    save_weights("first.pth", 0)
    save_weights("second.pth", 0)
    recipe = make_recipe("first.pth")
    original_name = identify_weights(recipe)
    assert identify_weights(make_recipe("second.pth", seed=5)) == original_name
    save_weights("first.pth", 1)
    assert identify_weights(recipe) != original_name


def test_pretrained_must_say_whether_the_backbone_loads_weights():
    save_weights("weights.pth", 0)
    validate_backbones([make_recipe("weights.pth"), make_recipe(pretrained=False)])
    with pytest.raises(InputError, match=r"loads its own weights.*`pretrained: true`"):
        validate_backbones([replace(make_recipe("weights.pth"), pretrained=False)])
    with pytest.raises(InputError, match=r"loads no weights.*`pretrained: false`"):
        identify_weights(make_recipe())
    with pytest.raises(InputError, match=r"self_loading_backbone.py, line \d+.*FileNotFoundError"):
        identify_weights(make_recipe("absent.pth"))


def test_a_study_records_pretrained_and_trains_again_only_after_the_weights_change():
    save_weights(path := Path("weights.pth").resolve(), 0)
    base = f"backbone: build_stem, backbone.path: {path}, pretrained: true, attention: none, epochs: 1"
    space = write_file("space.yaml", f"parts: {PARTS}\nbase: {{{base}}}")
    first_run = plan_run(space).run_jobs()
    assert (first_run.controller.epochs_trained, first_run.trials[0].recipe.to_dict()["pretrained"]) == (1, True)
    (caveat,) = first_run.study.list_caveats()
    assert "images of the weights that build_stem loads are not known" in caveat
    assert plan_run(space).run_jobs().controller.epochs_trained == 0
    save_weights(path, 1)
    assert plan_run(space).run_jobs().controller.epochs_trained == 1

    save_weights(path, 2)
    planned_run = plan_run(space)
    save_weights(path, 3)  # The worker must not store these weights' result under the planned key.
    with pytest.raises(RuntimeError, match="fingerprint mismatch"):
        next(planned_run.worker.run_job(planned_run.controller.start_next_job()))


@pytest.mark.parametrize(
    ("values", "expected_unknown", "expected_datasets"),
    [({}, True, ()), ({"pretrained_on": "ImageNet"}, False, ("ImageNet",)), ({"pretrained": False}, False, ())],
)
def test_a_model_records_that_the_training_images_of_loaded_weights_are_not_listed(
    values, expected_unknown, expected_datasets
):
    save_weights("weights.pth", 0)
    recipe = make_recipe("weights.pth", **values)
    write_model(path := Path("model.safetensors"), Network(recipe).state_dict(), recipe, "data", ["0" * 32])
    images = read_model_unchecked(path).training_images
    assert (images.unknown, images.unlisted_datasets) == (expected_unknown, expected_datasets)
