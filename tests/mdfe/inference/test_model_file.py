"""The model file, `mdfe.load`, `mdfe.evaluate` and fine-tuning."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import mdfe
from mdfe.datasets.loading import open_dataset
from mdfe.datasets.split_data import prepare_cross_dataset_split, prepare_split
from mdfe.device.detection import detect_hardware
from mdfe.errors import InputError
from mdfe.inference.embedder import Embedder, generate_probe_images
from mdfe.inference.evaluation import evaluate_features
from mdfe.inference.model_file import read_model, save_model, write_model
from mdfe.io.recipe_file import parse_settings
from mdfe.io.tensor_file import deserialize_tensors, serialize_tensors
from mdfe.models.leakage import read_pretraining_image_hashes, require_no_leakage
from mdfe.models.network import Network
from mdfe.models.non_local import NonLocal
from mdfe.models.weights import describe_initial_weights, load_initial_weights, resolve_weights_path
from mdfe.training.loader import DeviceData
from mdfe.training.pretrained import fetch_weights
from mdfe.training.session import TrainingSession
from tests.support.commands import run_command
from tests.support.networks import SMALL_RECIPE, build_calibrated_network
from tests.support.reference_data import require_reference_data

IMAGES = generate_probe_images(5, 32)


def write_edited_model(model, recipe=(), removed_keys=()):
    tensors, metadata = deserialize_tensors(model.read_bytes())
    metadata = {key: value for key, value in metadata.items() if key not in removed_keys}
    Path("edited.safetensors").write_bytes(
        serialize_tensors(tensors, metadata | {"recipe": metadata["recipe"] | dict(recipe)})
    )
    return Path("edited.safetensors")


def check_leaks(path, data):
    recipe = replace(SMALL_RECIPE, pretrained=str(path))
    require_no_leakage(recipe, read_pretraining_image_hashes(recipe), data)


def build_collapsed_network():
    network = build_calibrated_network(SMALL_RECIPE)
    network.neck.running_mean.fill_(3000)
    return network


def test_embed_gives_equal_vectors_for_files_images_and_arrays(model):
    Image.fromarray(IMAGES[0]).resize((50, 40)).save("a.png")
    array = np.asarray(Image.open("a.png"))
    embedder = mdfe.load(model.parent, device="cpu", precision="float32")
    vectors = embedder.embed(["a.png", Image.open("a.png"), array, array[..., ::-1].copy()[..., ::-1], IMAGES[1]])
    np.testing.assert_allclose(vectors[:4], vectors[[0] * 4], atol=1e-5)
    assert vectors[0] @ vectors[4] < 0.99
    assert embedder.embed(IMAGES).shape == (5, 256)
    assert embedder.embed([]).shape == (0, 256)
    with pytest.raises(TypeError, match="brackets"):
        embedder.embed(array)
    for invalid_array in (array / 255, array.transpose(2, 0, 1), array[..., 0], array[:0]):
        with pytest.raises(InputError, match="uint8 RGB"):
            embedder.embed([invalid_array])


@pytest.mark.parametrize(
    "options",
    [{"device": "gpu"}, {"device": "cuda:99"}, {"precision": "half"}, {"device": "cpu", "precision": "float16"}],
)
def test_load_rejects_unavailable_device_or_precision(model, options):
    with pytest.raises(InputError, match=f"^{[*options][-1]}: "):
        mdfe.load(model, **options)


@pytest.mark.parametrize(("device", "precision"), [("cuda", "float32"), ("cuda", "bfloat16"), ("cpu", "float32")])
def test_loaded_model_disables_tf32_in_float32(model, monkeypatch, device, precision):
    loaded = mdfe.load(model, device="cpu", precision=precision)
    loaded.device = torch.device(device)
    monkeypatch.setattr(Embedder, "embed_batches", lambda *_: torch.backends.cudnn.allow_tf32)
    assert loaded.embed([]) == ((device, precision) != ("cuda", "float32"))
    assert torch.backends.cudnn.allow_tf32


def test_embedder_falls_back_to_float32_only_for_collapsed_features():
    assert Embedder(build_calibrated_network(SMALL_RECIPE), SMALL_RECIPE, "bfloat16").precision == "bfloat16"
    network = build_collapsed_network()
    expected = Embedder(network, SMALL_RECIPE, "float32").embed(IMAGES)
    np.testing.assert_array_equal(Embedder(network, SMALL_RECIPE, "bfloat16").embed(IMAGES), expected)
    assert not np.array_equal(Embedder(network, SMALL_RECIPE, "bfloat16", force_precision=True).embed(IMAGES), expected)


def test_version_0_1_model_loads_and_reports_unknown_training_images(veri, command):
    save_model(Path("m.safetensors"), build_collapsed_network(), SMALL_RECIPE, veri)
    old_path = write_edited_model(Path("m.safetensors"), removed_keys=["seen"])
    assert mdfe.load(old_path).precision == "float32"  # Its features are collapsed.
    expected = Embedder(build_collapsed_network(), SMALL_RECIPE, "bfloat16", force_precision=True).embed(IMAGES)
    np.testing.assert_allclose(mdfe.load(old_path, "cpu", "bfloat16").embed(IMAGES), expected, atol=1e-4)
    result, stderr = command("mdfe.evaluate", old_path, "--data", veri.dataset.root)
    assert (result["copies"], result["precision"]) == (None, "float32")
    assert "does not list" in stderr
    assert "cannot be ruled out" in describe_initial_weights(old_path, SMALL_RECIPE)
    with pytest.raises(InputError, match="all the identities"):
        check_leaks(old_path, replace(veri, split="validation"))


def test_model_is_refused_if_the_code_does_not_reproduce_its_probe_vectors(model, monkeypatch):
    forward = NonLocal.forward
    monkeypatch.setattr(NonLocal, "forward", lambda self, x: forward(self, x) + 1e-6 * x)  # Rounding error.
    mdfe.load(model)
    monkeypatch.setattr(NonLocal, "forward", lambda self, x: forward(self, 1.01 * x))
    with pytest.raises(InputError, match="does not reproduce its probe vectors"):
        mdfe.load(model)
    with pytest.raises(InputError, match="does not reproduce its probe vectors"):
        resolve_weights_path(replace(SMALL_RECIPE, pretrained=str(model)))
    assert mdfe.load(write_edited_model(model, removed_keys=["probe_vectors"])).embed(IMAGES).shape == (5, 256)


def test_load_works_in_a_program_that_has_set_fp32_precision(veri):
    save_model(Path("m.safetensors"), build_collapsed_network(), SMALL_RECIPE, veri)
    run_command("tests.mdfe.inference.load_with_precision_flags", "m.safetensors")


def test_unknown_recipe_keys_are_rejected_only_if_enabled(model):
    newer_model = mdfe.load(write_edited_model(model, {"mixup": 0, "ema": False, "parts": None, "drops": []}))
    np.testing.assert_array_equal(newer_model.embed(IMAGES), mdfe.load(model).embed(IMAGES))
    for values in ({"mixup": 0.2}, {"pooling": "newer"}, {"seed": [1, 2]}):
        with pytest.raises(InputError, match="needs a newer version"):
            mdfe.load(write_edited_model(model, values))


def test_write_model_does_not_read_the_pretrained_file(model, veri):
    # Saved again, because the rounding of probe vectors depends on the thread count, which other tests change.
    save_model(
        expected_path := Path("expected.safetensors"), build_calibrated_network(SMALL_RECIPE), SMALL_RECIPE, veri
    )
    tensors = read_model(expected_path).tensors
    write_model(Path("same.safetensors"), tensors, SMALL_RECIPE, veri.dataset.name, veri.train.hashes)
    assert Path("same.safetensors").read_bytes() == expected_path.read_bytes()
    write_model(
        Path("m.safetensors"),
        read_model(model).tensors,
        replace(SMALL_RECIPE, pretrained="/gone.pth"),
        veri.dataset.name,
        veri.train.hashes,
    )
    np.testing.assert_array_equal(mdfe.load("m.safetensors").embed(IMAGES), mdfe.load(model).embed(IMAGES))
    assert not read_model(Path("m.safetensors")).training_images.is_complete


@pytest.fixture
def leaking_split(veri, cache):
    """Another dataset, whose test split has two of the model's training images under other names."""
    root = Path(shutil.copytree(veri.dataset.root, "other")).resolve()
    for source, camera in zip(veri.train.paths[:2], "23", strict=True):
        (root / source).replace(root / "image_test" / f"0003_c00{camera}_99999999_0.jpg")
    return prepare_split(open_dataset(root, cache), "test", cache)


def test_evaluate_refuses_images_that_the_model_was_trained_on(model, veri, leaking_split, command):
    assert command("mdfe.evaluate", model, "--data", veri.dataset.root)[0]["copies"] == 0
    stderr = command("mdfe.evaluate", model, "--data", "other", code=2)[1]
    assert "trained on 2 images" in stderr
    assert "0003_c003_99999999_0.jpg" in stderr


def test_leak_check_exempts_only_duplicates_within_a_whole_benchmark(
    model, veri, leaking_split, cache, command, monkeypatch
):
    benchmark = replace(leaking_split.dataset, train=leaking_split.dataset.train[:1], whole_benchmark=True)
    monkeypatch.setattr("mdfe.datasets.loading.open_dataset", lambda *_: benchmark)
    assert "trained on 2 images" in command("mdfe.evaluate", model, "--data", "other", code=2)[1]
    with pytest.raises(InputError, match="2 test images are also among the training images"):
        prepare_cross_dataset_split(veri, benchmark, cache)

    for path in veri.train.paths[:2]:
        shutil.copy(veri.dataset.root / path, benchmark.root / path)
    benchmark = replace(benchmark, train=veri.dataset.train)
    result, stderr = command("mdfe.evaluate", model, "--data", "other")
    assert result["copies"] == prepare_cross_dataset_split(veri, benchmark, cache).duplicate_count == 2
    assert "trained on 2 images" in stderr


def test_evaluate_labels_reranking_and_takes_it_from_the_recipe(model, veri, command):
    reranking, data = write_edited_model(model, {"rerank": True}), ("--data", veri.dataset.root)
    features = mdfe.load(model).embed([veri.scored.root / path for path in veri.scored.paths])
    for arguments, rerank in (
        ([model], False),
        ([model, "--rerank"], True),
        ([reranking], True),
        ([reranking, "--no-rerank"], False),
    ):
        result, stderr = command("mdfe.evaluate", *arguments, *data)
        assert result["rerank"] == ("re-ranked" in stderr) == rerank
        assert result["mAP"] == evaluate_features(features, veri.retrieval, rerank=rerank)["scores"]["mAP"]
        assert [threshold["false_matches"] for threshold in result["thresholds"]] == [1, 0.1]


def test_fine_tuning_loads_all_tensors_for_any_seed_and_image_size(model):
    recipe = replace(
        SMALL_RECIPE, seed=5, image_size=48, metric_loss="triplet", **parse_settings([f"pretrained={model.parent}"])
    )
    network = Network(recipe, load_initial_weights(resolve_weights_path(recipe), recipe))
    stored, new_network = deserialize_tensors(model.read_bytes())[0], Network(SMALL_RECIPE)
    assert all(torch.equal(tensor, stored[name]) for name, tensor in network.state_dict().items())
    assert [tensor.requires_grad for tensor in network.parameters()] == [
        tensor.requires_grad for tensor in new_network.parameters()
    ]
    assert "initialised anew" in describe_initial_weights(model, recipe)


@pytest.mark.parametrize(
    "change",
    [
        *({"last_stride": 2}, {"nla_softmax": True}, {"r": 4}, {"width": 0.25}, {"pooling": "gem"}),
        *({"attention": "none"}, {"attention": "cbam"}, {"placement": ("conv3_4",)}),
        {"backbone": "squeezenet1_1", "attention": "none"},
        {"branches": 2},
        {"embedding_dim": 16},
    ],
)
def test_architecture_mismatch_error_lists_the_matching_settings(model, change):
    recipe = replace(SMALL_RECIPE, pretrained=str(model), **change)
    with pytest.raises(InputError, match="a different architecture") as error_info:
        resolve_weights_path(recipe)
    assert resolve_weights_path(replace(recipe, **parse_settings(str(error_info.value).split(" --set ")[1:]))) == model


def test_pretrained_model_and_its_descendants_are_rejected_if_trained_on_scored_images(
    model, veri, leaking_split, demo, cache
):
    check_leaks(model, veri)
    recipe = replace(SMALL_RECIPE, pretrained=str(model))
    save_model(
        child_path := Path("child.safetensors"),
        build_calibrated_network(SMALL_RECIPE),
        recipe,
        demo,
        read_pretraining_image_hashes(recipe),
    )
    for pretrained_path in (model, child_path):
        with pytest.raises(InputError, match=r"trained on \d+ validation images.*split: test"):
            check_leaks(pretrained_path, prepare_split(veri.dataset, "validation", cache))
        with pytest.raises(InputError, match="trained on 2 test images"):
            check_leaks(pretrained_path, leaking_split)


def test_duplicates_within_a_whole_benchmark_do_not_reject_a_pretrained_model(model, veri, cache):
    root = Path(shutil.copytree(veri.dataset.root, "whole")).resolve()
    dataset = replace(open_dataset(root, cache), whole_benchmark=True)
    shutil.copy(root / veri.train.paths[0], root / veri.scored.paths[-1])
    data = prepare_split(dataset, "test", cache)
    assert data.duplicate_count == 1
    check_leaks(model, data)


def test_fine_tuning_on_real_images_starts_at_the_pretrained_score(cache):
    dataset = open_dataset(require_reference_data("data/two-cameras"), cache)
    half_identities = sorted({entry.identity for entry in dataset.train})[::2]
    half_split = prepare_split(
        replace(dataset, train=[entry for entry in dataset.train if entry.identity in half_identities]), "test", cache
    )
    recipe = replace(SMALL_RECIPE, epochs=10, steps_per_epoch=5, warmup_epochs=0, lr=2e-3, padding=2)
    first_session = TrainingSession(recipe, DeviceData(half_split, detect_hardware(), cache), None)
    untrained = first_session.evaluate_model()["scores"]
    for _ in range(recipe.epochs):
        first_session.train_epoch()
    save_model(path := Path("half.safetensors"), first_session.trainer.network, recipe, half_split)

    full_split, fine_tuning_recipe = (
        prepare_split(dataset, "test", cache),
        replace(recipe, pretrained=str(path), seed=1),
    )
    check_leaks(path, full_split)
    second_session = TrainingSession(
        fine_tuning_recipe, DeviceData(full_split, detect_hardware(), cache), fetch_weights(fine_tuning_recipe)
    )
    assert second_session.evaluate_model()["scores"] == first_session.evaluate_model()["scores"] != untrained
    second_session.train_epoch()
    assert not torch.equal(second_session.trainer.network.neck.weight, first_session.trainer.network.neck.weight)
