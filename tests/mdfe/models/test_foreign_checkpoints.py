"""Checkpoints of other re-identification tools as initial weights: what is loaded, and the leak check."""

import argparse
import pickle
import zipfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from mdfe.datasets.split_data import prepare_split
from mdfe.errors import InputError
from mdfe.fingerprint.keys import compute_recipe_key
from mdfe.inference.model_file import read_model_unchecked
from mdfe.io.tensor_file import deserialize_tensors, serialize_tensors
from mdfe.models.leakage import read_pretraining_image_hashes, require_no_leakage
from mdfe.models.network import Network
from mdfe.models.weights import describe_initial_weights, load_initial_weights
from mdfe.training.final import FinalTrainingPaths, train_final_model
from tests.support.networks import SMALL_RECIPE

CHECKPOINT = Path("checkpoint.pth")
FINE_TUNING = replace(SMALL_RECIPE, pretrained=str(CHECKPOINT))
OPTIMIZER = {"state": {0: {"exp_avg": torch.zeros(3)}}, "param_groups": [{"lr": np.float64(0.1)}]}
NON_LOCAL = {f"NL_2.0.{name}.weight": torch.zeros(1, 64, 1, 1) for name in ("g", "phi")}


def add_prefix(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def make_head(name, class_count):
    return {f"{name}.weight": torch.zeros(class_count, 256), f"{name}.bias": torch.zeros(class_count)}


REID_CHECKPOINTS = {
    "torchreid zoo": lambda backbone: {"state_dict": add_prefix("module.", backbone | make_head("classifier", 9))},
    "torchreid training": lambda backbone: {
        "state_dict": backbone | make_head("classifier", 1000),
        "rank1": np.float32(0.9),
        "optimizer": OPTIMIZER,
        "scheduler": {"milestones": Counter([20, 40])},
    },
    "fast-reid": lambda backbone: {
        "model": add_prefix("backbone.", backbone | NON_LOCAL) | {"heads.weight": torch.zeros(9, 256)},
        "metric": np.float64(0.8),
    },
    "ImageNet head beside an identity head": lambda backbone: (
        add_prefix("base.", backbone | make_head("fc", 1000)) | make_head("classifier", 575)
    ),
    "fc resized to the identities": lambda backbone: backbone | make_head("fc", 575),
    "head removed, prefix retained": lambda backbone: add_prefix("backbone.", backbone),
    "head removed, scores retained": lambda backbone: {"model": backbone, "mAP": 0.8, "curve": np.ones(5)},
}
IMAGENET_CHECKPOINTS = {
    "without head": lambda backbone: backbone,
    "with head": lambda backbone: backbone | make_head("fc", 1000),
    "with optimizer and average": lambda backbone: {
        "state_dict": add_prefix("module.", backbone | make_head("fc", 1000)),
        "state_dict_ema": backbone | make_head("fc", 1000),
        "optimizer": OPTIMIZER,
        "args": argparse.Namespace(lr=0.1),
    },
}


@pytest.fixture(scope="module")
def backbone():
    return Network(replace(SMALL_RECIPE, attention="none")).backbone.state_dict()


@pytest.fixture(scope="module")
def validation(veri, cache):
    return prepare_split(veri.dataset, "validation", cache)


def check_leaks(recipe, data):
    require_no_leakage(recipe, read_pretraining_image_hashes(recipe), data)


@pytest.mark.parametrize("name", REID_CHECKPOINTS)
def test_reid_checkpoint_loads_but_validation_requires_its_training_dataset(backbone, veri, validation, name):
    torch.save(REID_CHECKPOINTS[name](backbone), CHECKPOINT)
    torch.testing.assert_close(load_initial_weights(CHECKPOINT, SMALL_RECIPE), dict(backbone), rtol=0, atol=0)
    seen = read_pretraining_image_hashes(FINE_TUNING)
    assert not seen.is_complete
    require_no_leakage(FINE_TUNING, seen, veri)
    require_no_leakage(replace(FINE_TUNING, pretrained_on="Market-1501"), seen, validation)
    with pytest.raises(InputError, match=r"training images are unknown.*pretrained_on"):
        require_no_leakage(FINE_TUNING, seen, validation)


@pytest.mark.parametrize("name", IMAGENET_CHECKPOINTS)
def test_imagenet_checkpoint_is_accepted_for_validation(backbone, validation, name):
    torch.save(IMAGENET_CHECKPOINTS[name](backbone), CHECKPOINT)
    check_leaks(FINE_TUNING, validation)
    assert read_pretraining_image_hashes(FINE_TUNING).is_complete


def test_statement_that_names_the_validation_dataset_is_refused(backbone, validation):
    torch.save(backbone, CHECKPOINT)
    for statement in ("VeRi-776", "veri", ["ImageNet", "VeRi 776"], "VeRi776_train", f"{validation.dataset.root}/"):
        with pytest.raises(InputError, match="all the identities"):
            check_leaks(replace(FINE_TUNING, pretrained_on=statement), validation)
    for statement in ("VERI-Wild", "VehicleID + VRIC", "verification set"):
        check_leaks(replace(FINE_TUNING, pretrained_on=statement), validation)
    assert compute_recipe_key(replace(FINE_TUNING, pretrained_on="VRIC")) == compute_recipe_key(FINE_TUNING)


def test_unused_tensors_are_listed(backbone):
    torch.save(REID_CHECKPOINTS["fast-reid"](backbone), CHECKPOINT)
    assert "Not used: backbone.NL_2 (2 tensors), heads (1 tensor)" in describe_initial_weights(CHECKPOINT, SMALL_RECIPE)


def test_checkpoint_pickled_with_numpy_1_loads(backbone):
    torch.save({"state_dict": backbone, "rank1": np.float32(0.9)}, "numpy2.pth")
    with zipfile.ZipFile("numpy2.pth") as source, zipfile.ZipFile(CHECKPOINT, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"numpy._core.", b"numpy.core."))
    assert load_initial_weights(CHECKPOINT, SMALL_RECIPE).keys() == backbone.keys()


class CreatesFileOnUnpickle:
    def __reduce__(self):
        return open, ("created", "w")


class PicklesAsNumpyObjectScalar:
    def __reduce__(self):
        return np.float32(0).__reduce__()[0], (np.dtype(object), pickle.dumps(CreatesFileOnUnpickle()))


def test_numpy_values_cannot_run_code(backbone):
    torch.save({"model": backbone, "score": PicklesAsNumpyObjectScalar()}, CHECKPOINT)
    assert load_initial_weights(CHECKPOINT, SMALL_RECIPE).keys() == backbone.keys()
    torch.save({"model": backbone, "scores": np.array([CreatesFileOnUnpickle()])}, CHECKPOINT)
    with pytest.raises(InputError, match="not a file of named tensors"):
        load_initial_weights(CHECKPOINT, SMALL_RECIPE)
    assert not Path("created").exists()


def test_fine_tuned_model_inherits_the_unknown_training_images(backbone, veri, demo, cache):
    torch.save(REID_CHECKPOINTS["fast-reid"](backbone), CHECKPOINT)
    model = Path(
        train_final_model(
            FINE_TUNING, veri, FinalTrainingPaths(cache, Path("final"), str(Path("store").resolve())), {}
        )["model"]
    )
    assert not read_model_unchecked(model).training_images.is_complete
    tensors, note = deserialize_tensors(model.read_bytes())
    recorded_as_clean = note | {"seen": {"hashes": note["seen"]["hashes"], "complete": True}}  # As 0.2.0 wrote it.
    Path("released.safetensors").write_bytes(serialize_tensors(tensors, recorded_as_clean))
    for path in (str(model), "released.safetensors"):
        with pytest.raises(InputError, match="training images are unknown"):
            check_leaks(replace(SMALL_RECIPE, pretrained=path), demo)
