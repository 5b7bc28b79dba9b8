"""The range of 16-bit samples, from a dataset through training into the model and its commands."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mdfe
from mdfe.datasets.loading import read_dataset
from mdfe.datasets.split_data import prepare_split
from mdfe.errors import InputError
from mdfe.inference.embedder import generate_probe_images
from mdfe.inference.model_file import save_model
from mdfe.io.tensor_file import deserialize_tensors, serialize_tensors
from reports.analysis.ranking import analyze_study
from search.execution.model_export import export_model
from tests.support.commands import ROOT, extract_code_blocks, write_file
from tests.support.driver import plan_run
from tests.support.networks import SMALL_RECIPE, build_calibrated_network

OFFSET = 7700
IMAGES = generate_probe_images(144, 32)[..., 0]
IMAGES[:, 0], IMAGES[:, 1] = 0, 255


def write_dataset(directory, convert):
    """24 training and 12 test identities, with four unrelated images each."""
    for index, image in enumerate(IMAGES):
        split = "train" if index < 96 else "test"
        (path := Path(directory, split, f"vehicle{index // 4}", f"{'abcd'[index % 4]}.png")).parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(convert(image, split)).save(path)
    return read_dataset(Path(directory).resolve())


@pytest.fixture
def thermal():
    return write_dataset("thermal", lambda image, split: image.astype(np.uint16) + OFFSET)


def test_model_without_a_range_uses_the_dataset_range_and_requires_one_for_single_files(model, thermal, command):
    write_dataset("twin", lambda image, split: image)
    scores = [command("mdfe.evaluate", model, "--data", name)[0]["mAP"] for name in ("thermal", "twin")]
    assert scores[0] == scores[1]
    path = thermal.root / thermal.train[0].path
    assert "--pixel-range" in command("mdfe.embed", model, path, "--to", "a.npz", code=2)[1]
    command("mdfe.embed", model, path, "--to", "a.npz", "--pixel-range", OFFSET, OFFSET + 255)
    expected = mdfe.load(model).embed([Path("twin", thermal.train[0].path)])
    np.testing.assert_array_equal(np.load("a.npz")["vectors"], expected)
    np.testing.assert_array_equal(mdfe.load(model, pixel_range=(OFFSET, OFFSET + 255)).embed([path]), expected)


def test_saved_and_exported_models_store_the_range(thermal, cache):
    save_model(
        Path("saved.safetensors"),
        build_calibrated_network(SMALL_RECIPE),
        SMALL_RECIPE,
        prepare_split(thermal, "test", cache),
    )
    space = write_file(
        "a.yaml", "base: {epochs: 1, steps_per_epoch: 1, pretrained: false, width: 0.125, image_size: 32}"
    )
    completed_run = plan_run(space, "--data", "thermal", "--set=batch_size=8").run_jobs()
    analysis = analyze_study(completed_run.study.create_record())
    export_model(analysis.study, analysis.reference, None, completed_run.controller.store, Path("exported"))
    dark_image = IMAGES[0] // 2
    Image.fromarray(dark_image.astype(np.uint16) + OFFSET).save("dark.png")
    for model in map(mdfe.load, ("saved.safetensors", "exported")):
        np.testing.assert_array_equal(model.embed(["dark.png"]), model.embed([Image.fromarray(dark_image)]))


def test_model_of_version_0_2_is_scored_with_the_high_byte_that_it_was_trained_on(cache, command):
    dataset = write_dataset("14-bit", lambda image, split: image.astype(np.uint16) * 64)
    write_dataset("high-byte", lambda image, split: image // 4)
    save_model(
        path := Path("old.safetensors"),
        build_calibrated_network(SMALL_RECIPE),
        SMALL_RECIPE,
        prepare_split(dataset, "test", cache),
    )
    tensors, metadata = deserialize_tensors(path.read_bytes())
    path.write_bytes(
        serialize_tensors(tensors, {key: value for key, value in metadata.items() if key != "pixel_range"})
    )
    scores = [command("mdfe.evaluate", path, "--data", name)[0]["mAP"] for name in ("14-bit", "high-byte")]
    assert scores[0] == scores[1]


def test_test_images_outside_the_training_range_are_refused(cache):
    dataset = write_dataset("mixed", lambda image, split: image.astype(np.uint16) + OFFSET * (split == "test"))
    with pytest.raises(InputError, match=r"pixel_range: \[0, 7955\]"):
        prepare_split(dataset, "test", cache)
    assert prepare_split(replace(dataset, tests={}), "validation", cache).scored.pixel_range == (0, 255)


@pytest.mark.slow
def test_onnx_preprocessing_in_the_manual_agrees_with_embed(thermal, cache, command):
    recipe = replace(SMALL_RECIPE, keep_aspect=True)
    save_model(
        path := Path("m.safetensors"), build_calibrated_network(recipe), recipe, prepare_split(thermal, "test", cache)
    )
    command("mdfe.export", path, "--onnx", "model.onnx")
    Image.fromarray(IMAGES[0, :21].astype(np.uint16) + OFFSET).save("a.jpg", "PNG")
    Image.fromarray(np.dstack(IMAGES[1:5, :, :19])).save("b.jpg", "PNG")
    (source,) = (text for text in extract_code_blocks("python", [ROOT / "docs" / "models.md"]) if "onnxruntime" in text)
    exec(source, namespace := {})
    expected = mdfe.load(path, "cpu", "float32").embed(["a.jpg", "b.jpg"])
    np.testing.assert_allclose(namespace["vectors"], expected, atol=1e-4)
