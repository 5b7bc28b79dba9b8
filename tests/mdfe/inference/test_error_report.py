"""`mdfe.evaluate --report`: the selected queries, the maps, and the page in a browser."""

import base64
import csv
import io
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from mdfe.datasets.loading import read_dataset
from mdfe.device.resources import hide_progress
from mdfe.inference.activation_maps import compute_activation_maps
from mdfe.inference.embedder import Embedder, generate_probe_images
from mdfe.inference.error_analysis import rank_gallery_for_queries
from mdfe.inference.model_evaluation import evaluate_on_split, prepare_evaluation_split
from mdfe.inference.model_file import load_model, save_model
from mdfe.inference.protocol import EvaluationProtocol, EvaluationSettings, TrackMatching
from mdfe.models.non_local import NonLocal
from tests.support import lookalikes
from tests.support.browser import open_browser_page
from tests.support.commands import require_programs
from tests.support.networks import SMALL_RECIPE, build_calibrated_network

CAMERAS = ("<script>alert(1)</script>", "$5 & $6_", "=入口")


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """Unrelated images, so that every model makes errors: 6 identities with 1 query and 2 gallery images per camera."""
    root, rows = tmp_path_factory.mktemp("errors"), [("path", "identity", "camera", "split", "track")]
    for index, pixels in enumerate(generate_probe_images(54, 32)):
        Image.fromarray(pixels).save(root / f"{index}.png")
        split = "gallery" if index % 3 else "query"
        rows.append((f"{index}.png", f"<b>{index // 9}", CAMERAS[index // 3 % 3], split, f"t{index // 3}"))
    with (root / "manifest.csv").open("w", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return root


@pytest.fixture(scope="module")
def baseline(tmp_path_factory, veri):
    recipe = replace(SMALL_RECIPE, attention="none", seed=1)
    save_model(
        path := tmp_path_factory.mktemp("baseline") / "b.safetensors", build_calibrated_network(recipe), recipe, veri
    )
    return path


@pytest.fixture
def page():
    with open_browser_page(width=1200) as page:
        yield page


def get_panel(html, name):
    return re.search(rf'<section id="{name}">.*?</section>', html, re.S)[0]


def test_report_lists_the_worst_and_the_most_changed_queries(model, baseline, manifest, command):
    result, stderr = command("mdfe.evaluate", model, "--data", manifest, "--report", "out", "--compare", baseline)
    assert (result["report"], [path.name for path in Path("out").iterdir()]) == ("out/index.html", ["index.html"])
    assert stderr.count("normal protocol (image-to-image)") == 2
    html = Path(result["report"]).read_text()
    content = base64.b64decode(re.search(r'download="queries.csv" href="[^,]*,([^"]*)"', html)[1])
    rows = list(csv.DictReader(io.StringIO(content.decode())))
    ap, baseline_ap = (np.array([float(row[column]) for row in rows]) for column in ("AP", "baseline_AP"))
    assert (ap.mean(), baseline_ap.mean()) == pytest.approx((result["mAP"], result["compare"]["mAP"]), abs=1e-3)
    assert result["compare"]["mAP"] == command("mdfe.evaluate", baseline, "--data", manifest)[0]["mAP"]
    assert {row["camera"] for row in rows} == {*CAMERAS[:2], f"'{CAMERAS[2]}"}
    assert {row["camera"]: row["mAP"] for row in result["cameras"]} == pytest.approx(
        {camera: ap[index::3].mean() for index, camera in enumerate(CAMERAS)}, abs=1e-3
    )
    for name, sort_keys, count in (
        ("worst", ap - 100, 10),
        ("gained", baseline_ap - ap, 5),
        ("lost", ap - baseline_ap, 5),
    ):
        expected = [rows[index]["query"] for index in np.argsort(sort_keys)[:count] if sort_keys[index] < 0]
        assert re.findall(r"<tr><td>\d+</td><td>(.*?)</td>", get_panel(html, name)) == expected != []
    assert "<img" in get_panel(html, "affinity")


@pytest.mark.parametrize(
    "settings",
    [
        EvaluationSettings(),
        EvaluationSettings(rerank=True),
        EvaluationSettings(EvaluationProtocol.TRACK_TO_TRACK, TrackMatching.NEAREST, rerank=True),
    ],
)
def test_displayed_ranking_is_the_one_that_was_scored(model, manifest, cache, settings):
    split = prepare_evaluation_split(
        dataset := read_dataset(manifest), *dataset.tests, settings.protocol, cache, hide_progress
    )
    evaluation = evaluate_on_split(load_model(model), model, split, settings, hide_progress)
    for position, result in rank_gallery_for_queries(evaluation, [11, 2, 11, 17], top=100).items():
        ranks = [match.rank for match in result.top_matches if match.is_correct]
        assert result.ap == pytest.approx(100 * np.mean(np.arange(1, len(ranks) + 1) / ranks))
        assert result.first_true_match.rank == ranks[0] == evaluation.scores.first_rank[position]


@pytest.mark.parametrize("softmax", [False, True])
def test_affinity_map_reproduces_the_output_of_its_block(softmax):
    recipe = replace(SMALL_RECIPE, image_size=(64, 96), nla_softmax=softmax)
    embedder, pixels = (
        Embedder(build_calibrated_network(recipe), recipe, "float32"),
        generate_probe_images(2, recipe.input_size),
    )
    blocks = {name: block for name, block in embedder.network.backbone.named_modules() if isinstance(block, NonLocal)}
    block = blocks["layer2.3.attention"]
    tensors = {}
    block.project.register_forward_hook(lambda _, inputs, output: tensors.update(g=output[1].chunk(3, dim=1)[2]))
    block.restore.register_forward_pre_hook(lambda _, inputs: tensors.update(y=inputs[0][1]))

    maps = compute_activation_maps(embedder, pixels)[1]
    assert (maps.activation.shape, len(maps.affinities)) == ((4, 6), len(recipe.placement))
    assert maps.activation[int(4 * maps.peak[0]), int(6 * maps.peak[1])] == maps.activation.max()
    affinity = maps.affinities["conv3_4"]
    height, width = affinity.shape
    expected = tensors["y"].view(height, width, -1)[int(height * maps.peak[0]), int(width * maps.peak[1])]
    torch.testing.assert_close(torch.from_numpy(affinity).flatten() @ tensors["g"], expected)


def test_report_has_a_section_per_test_list_and_omits_what_does_not_apply(baseline, command):
    lookalikes.write_vehicleid(Path("data").resolve())
    result = command("mdfe.evaluate", baseline, "--data", "data", "--report", "out", "--compare", baseline)[0]
    html = Path("out/index.html").read_text()
    assert (html.count("<h1>"), result["cameras"]) == (3, [])
    assert "no camera labels" in get_panel(html, "cameras-3")
    assert "No query gained" in get_panel(html, "gained-3")
    assert "<img" in get_panel(html, "activation-3")
    assert "Affinity" not in html


def test_invalid_report_options_are_rejected(model, command):
    assert "needs --report" in command("mdfe.evaluate", model, "--compare", model, code=2)[1]
    for path in (model, "report.html"):
        assert "expected a directory" in command("mdfe.evaluate", model, "--report", path, code=2)[1]


@pytest.mark.slow
@require_programs("chromium")
def test_report_renders_offline_and_its_figures_download(model, baseline, manifest, command, page):
    options = ("--protocol", "image-to-track", "--report", "out", "--compare", baseline)
    result = command("mdfe.evaluate", model, "--data", manifest, *options)[0]
    address, events = Path("out/index.html").rename("sent-alone.html").resolve().as_uri(), []
    for event_name in ("console", "pageerror", "dialog", "request"):
        page.on(event_name, lambda event: events.append(getattr(event, "url", str(event))))
    page.goto(address)
    assert [event for event in events if not event.startswith("data:")] == [address]
    assert "image-to-track protocol (tracks matched by their mean vector)" in page.inner_text(".settings")
    assert f"{result['mAP']:.2f}" in page.inner_text("#queries")
    assert set(page.locator("#cameras td:first-child").all_inner_texts()) == set(CAMERAS)
    assert page.locator("script, b").count() == 0
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 6
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    for name, signature in (("cameras.pdf", b"%PDF"), ("cameras.svg", b"<?xml"), ("affinity.jpg", b"\xff\xd8")):
        with page.expect_download() as download:
            page.click(f'a[download="{name}"]')
        assert download.value.suggested_filename == name
        assert download.value.path().read_bytes().startswith(signature)
