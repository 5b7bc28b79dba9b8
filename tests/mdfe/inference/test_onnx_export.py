import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import mdfe
from mdfe.components.registry import ATTENTION, BACKBONES
from mdfe.inference import onnx_export
from mdfe.inference.embedder import Embedder, generate_probe_images
from mdfe.inference.model_file import save_model
from tests.support.commands import ROOT, extract_code_blocks
from tests.support.networks import SMALL_RECIPE, build_calibrated_network

# Each component once. Poolings are paired with attention blocks round-robin, since an export takes seconds.
RECIPES = {
    name: replace(SMALL_RECIPE, attention=name, pooling=("avg", "gem")[index % 2])
    for index, name in enumerate(ATTENTION)
}
RECIPES["softmax, flipped"] = replace(SMALL_RECIPE, nla_softmax=True, flip_test=True)
RECIPES |= {
    name: replace(SMALL_RECIPE, backbone=name, attention="none", image_size=max(64, entry.min_image_size))
    for name, entry in BACKBONES.items()
    if name != SMALL_RECIPE.backbone
}


def create_stub_onnx_session(embedder):
    """Return a stub of an onnxruntime session that gives the float32 vectors, which saves the export."""
    return SimpleNamespace(run=lambda _, inputs: [embedder.embed(inputs["images"])])


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_onnx_vectors_equal_torch_vectors(name):
    recipe = RECIPES[name]
    model = Embedder(build_calibrated_network(recipe), recipe, "float32")
    session = onnxruntime.InferenceSession(onnx_export.convert_to_onnx(model))
    images = generate_probe_images(8, recipe.image_size)
    actual = np.vstack([session.run(None, {"images": batch})[0] for batch in (images[:1], images[1:])])
    cosines = actual @ model.embed(images).T
    assert abs(np.diag(cosines) - 1).max() < 1e-4
    assert cosines[~np.eye(8, dtype=bool)].max() < 0.99


def test_documented_example_runs_the_graph_and_a_mismatching_graph_is_not_written(model, command, monkeypatch):
    monkeypatch.setattr(onnx_export, "TIMING_SECONDS", 0)
    result, stderr = command("mdfe.export", model, "--onnx", "model.onnx")
    assert result["cosine"] >= 0.9999
    assert [(latency["batch_size"], latency["runs"]) for latency in result["latency"]] == [(1, 5), (32, 5)]
    assert "Batch 32: median" in stderr
    graph = Path("model.onnx").read_bytes()
    assert str(ROOT).encode() not in graph
    for name, image in zip("ab", generate_probe_images(2, 70), strict=True):
        Image.fromarray(image[:50]).save(f"{name}.jpg")
    (source,) = (text for text in extract_code_blocks("python", [ROOT / "docs" / "models.md"]) if "onnxruntime" in text)
    exec(source, namespace := {})
    assert "mdfe" not in source
    np.testing.assert_allclose(
        namespace["vectors"], mdfe.load(model, "cpu", "float32").embed(["a.jpg", "b.jpg"]), atol=1e-4
    )

    monkeypatch.setattr(
        onnx_export, "convert_to_onnx", lambda model, _: model.network.neck.running_mean.add_(0.1).sum() and graph
    )
    assert "Nothing was written" in command("mdfe.export", model, "--onnx", "wrong.onnx", code=1)[1]
    assert not Path("wrong.onnx").exists()


@pytest.mark.slow
def test_float16_export_has_float16_weights_and_the_same_interface(model, command, monkeypatch):
    monkeypatch.setattr(onnx_export, "TIMING_SECONDS", 0)
    assert command("mdfe.export", model, "--onnx", "m.onnx", "--precision", "float16")[0]["precision"] == "float16"
    weights = [tensor for tensor in onnx.load("m.onnx").graph.initializer if len(tensor.dims) > 1]
    assert {tensor.data_type for tensor in weights} == {onnx.TensorProto.FLOAT16}
    images = generate_probe_images(9, 32)
    (vectors,) = onnxruntime.InferenceSession("m.onnx").run(None, {"images": images})
    assert vectors.dtype == np.float32
    assert np.vecdot(vectors, mdfe.load(model, "cpu", "float32").embed(images)) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("backbone", ["timm/test_vit2", "timm/test_convnext"])
def test_float16_supports_backbones_with_layers_after_the_pooling(backbone):
    recipe = replace(SMALL_RECIPE, backbone=backbone, attention="none", image_size=64)
    embedder = Embedder(build_calibrated_network(recipe), recipe, "float32")
    assert 0.999 < onnx_export.compute_min_onnx_cosine(create_stub_onnx_session(embedder), embedder, "float16") < 1


def test_float16_is_rejected_for_collapsed_features_and_for_overflow(veri, command):
    network = build_calibrated_network(SMALL_RECIPE)
    network.neck.running_mean.fill_(3000)
    save_model(Path("m.safetensors"), network, SMALL_RECIPE, veri)
    assert (
        "nearly parallel" in command("mdfe.export", "m.safetensors", "--onnx=m.onnx", "--precision=float16", code=2)[1]
    )

    network = build_calibrated_network(recipe := replace(SMALL_RECIPE, attention="none"))
    network.backbone.bn1.weight.data *= 1e5
    embedder = Embedder(network, recipe, "float32")
    float32_session = create_stub_onnx_session(embedder)
    assert onnx_export.compute_min_onnx_cosine(float32_session, embedder, "float32") > 0.9999
    assert not onnx_export.compute_min_onnx_cosine(float32_session, embedder, "float16") > 0.999


def test_latency_excludes_the_warm_up_and_reports_percentiles(monkeypatch):
    durations, clock = iter([100, 0.5, 0.1, 0.9, 0.3, 0.7]), SimpleNamespace(seconds=0.0)

    def run_batch(output_names, inputs):
        assert inputs["images"].shape == (32, 4, 6, 3)
        clock.seconds += next(durations)

    monkeypatch.setattr(onnx_export, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))
    session = SimpleNamespace(run=run_batch, get_inputs=lambda: [SimpleNamespace(shape=("N", 4, 6, 3))])
    expected = {"batch_size": 32, "runs": 5, "median_seconds": 0.5, "p10_seconds": 0.18, "p90_seconds": 0.82}
    assert onnx_export.measure_latency(session, 32) == pytest.approx(expected)


def test_export_names_the_missing_onnx_packages(model, command, monkeypatch):
    monkeypatch.delitem(sys.modules, onnx_export.__name__)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install onnx" in command("mdfe.export", model, "--onnx", "model.onnx", code=2)[1]
