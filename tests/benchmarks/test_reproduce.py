from pathlib import Path

import pytest

from mdfe.datasets import dataset
from tests.support import lookalikes

SMALL_RECIPE = ("pretrained=false", "width=0.125", "image_size=32", "padding=2", "epochs=1")


def test_a_partial_dataset_is_refused_before_training(command):
    lookalikes.write_veri776(Path("veri"))
    _, stderr = command("benchmarks.reproduce", "--data", "veri", code=2)
    assert "90 training images and is not a whole copy" in stderr
    assert not Path("runs").exists()


@pytest.mark.slow
def test_the_measured_scores_and_hours_are_printed_beside_the_published_ones(command, monkeypatch):
    lookalikes.write_veri776(Path("veri"))
    monkeypatch.setitem(dataset.BENCHMARK_SIZES, "VeRi-776", ((90,), 6, 18))
    settings = [f"--set={setting}" for setting in SMALL_RECIPE]
    document, stderr = command("benchmarks.reproduce", "--data", "veri", *settings)
    assert document["published"] == {"mAP": 80.33, "mPSO": 43.47, "Rank1": 97.01, "gpu_hours": 5.6}
    assert 0 < document["ours"]["gpu_hours"] < 0.1
    assert f"{document['ours']['mAP']:.2f}      80.33" in stderr
    assert "not the paper's recipe" in stderr
