"""Training sessions on the demo dataset, and mocks of `torch.cuda`."""

from pathlib import Path

import torch

from mdfe.datasets.demo import apply_demo_overlay
from mdfe.recipe import Recipe
from mdfe.training.final import FinalTrainingPaths, train_final_model
from mdfe.training.pretrained import fetch_weights
from mdfe.training.session import TrainingSession


def make_demo_recipe(**values):
    return Recipe(**apply_demo_overlay({}, values))


def train_session(recipe, device_data, last_epoch=None, checkpoint=None):
    session = TrainingSession(recipe, device_data, fetch_weights(recipe) if recipe.pretrained else None, checkpoint)
    while session.epoch < (last_epoch or recipe.epochs):
        session.train_epoch()
    return session


def train_final_on_cpu(recipe, data, cache_directory, output_directory):
    paths = FinalTrainingPaths(cache_directory, Path(output_directory), str(Path("store").resolve()))
    return train_final_model(recipe, data, paths, {}, device="cpu")


def list_differing_tensors(actual_trainer, expected_trainer):
    actual, expected = actual_trainer.get_state(), expected_trainer.get_state()
    assert actual.keys() == expected.keys()
    return [name for name, tensor in expected.items() if not torch.equal(tensor, actual[name])]


def mock_cuda(monkeypatch, **return_values):
    for name, value in return_values.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value, **__: value)
