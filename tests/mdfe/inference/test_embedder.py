"""The inference cost of a network."""

from types import SimpleNamespace

import torch

from mdfe.inference import embedder
from tests.support.networks import SMALL_RECIPE, build_calibrated_network


def test_the_time_per_image_is_that_of_the_fastest_batch(monkeypatch):
    model = embedder.Embedder(build_calibrated_network(SMALL_RECIPE), SMALL_RECIPE, "float32")
    batch = torch.from_numpy(embedder.generate_probe_images(4, SMALL_RECIPE.input_size))
    monkeypatch.setattr(embedder, "time", SimpleNamespace(perf_counter=iter([0, 10, 20, 22]).__next__))
    assert embedder.measure_inference_cost(model, batch)["image_seconds"] == 0.5
