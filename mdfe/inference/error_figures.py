"""The figures of the error report, encoded as files."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageDraw

from mdfe.datasets.decoding import decode_image
from mdfe.device.resources import split_range
from mdfe.inference.activation_maps import ActivationMaps, compute_activation_maps
from mdfe.inference.contact_sheet import (
    MATCH_COLOURS,
    QUERY_COLOUR,
    THUMBNAIL_SIZE,
    ThumbnailCell,
    load_thumbnail,
    render_contact_sheet,
)
from mdfe.inference.error_analysis import QueryResult, RankedMatch
from mdfe.inference.model_evaluation import CameraScores, ModelEvaluation

# Camera names are user text, so `$` must not start math. Journals reject Type 3 fonts.
CHART_STYLE: dict[Any, Any] = {"text.parse_math": False, "pdf.fonttype": 42, "font.size": 9, "svg.fonttype": "none"}
SERIES_COLOURS = ("#0b6aa8", "#c8501a")
MAX_LABELLED_CAMERAS = 60
MAX_LABEL_LENGTH = 20
MIN_CHART_SLOTS = 4  # Limits the width of a bar.
HEATMAP_OPACITY = 0.55
MARKER_RADIUS = 4


def render_camera_chart(series: Sequence[Sequence[CameraScores]], names: Sequence[str], label: str) -> dict[str, bytes]:
    """Return a bar chart of each model's mAP per camera, by file suffix. `label` names the protocol."""
    cameras = [scores["camera"] for scores in series[0]]
    positions, bar_width = np.arange(len(cameras)), 0.8 / len(series)
    with matplotlib.rc_context(CHART_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The SVG keeps text as text, so a browser draws any script.
        figure = Figure((8, 3))
        axes = figure.add_subplot()
        for index, (camera_scores, name) in enumerate(zip(series, names, strict=True)):
            edges = (positions[:, None] + (index * bar_width - 0.4, (index + 1) * bar_width - 0.4)).flatten()
            heights = [height for scores in camera_scores for height in (scores["mAP"], 0)][:-1]
            axes.stairs(heights, edges, fill=True, color=SERIES_COLOURS[index], label=name)  # One artist for all bars.
        step = -(-len(cameras) // MAX_LABELLED_CAMERAS)
        tick_labels = [camera[:MAX_LABEL_LENGTH] + "…" * (len(camera) > MAX_LABEL_LENGTH) for camera in cameras[::step]]
        longest = max(map(len, tick_labels))
        is_rotated = (longest + 1) * len(tick_labels) > 100
        axes.set_xticks(positions[::step], tick_labels, rotation=90 * is_rotated)
        axes.set(
            xlabel="Query camera",
            ylabel="mAP (%)",
            xlim=(-0.6, max(len(cameras), MIN_CHART_SLOTS) - 0.4),
            ylim=(0, None),
        )
        axes.set_title(label, loc="left", fontsize=8, y=1.02)
        axes.spines[["top", "right"]].set_visible(False)
        if len(series) > 1:
            figure.legend(loc="lower right", ncols=len(series), frameon=False)
        figure.subplots_adjust(left=0.08, right=0.99, top=0.9, bottom=0.16 + is_rotated * 0.02 * longest)
        files = {"svg": io.BytesIO(), "pdf": io.BytesIO()}
        for suffix, file in files.items():
            figure.savefig(file, format=suffix)
    return {suffix: file.getvalue() for suffix, file in files.items()}


def build_match_row(evaluation: ModelEvaluation, result: QueryResult, name: str) -> list[ThumbnailCell]:
    """Return the query, its top matches and, if it is not among them, its first true match."""

    def build_cell(item: int, colour: tuple[int, int, int], caption: str) -> ThumbnailCell:
        path = evaluation.split.dataset.root / evaluation.split.get_entry(item).path
        return ThumbnailCell(load_thumbnail(path, evaluation.pixel_range), colour, caption)

    matches = result.top_matches + [result.first_true_match] * (result.first_true_match not in result.top_matches)
    return [
        build_cell(result.item, QUERY_COLOUR, f"{name}: AP {result.ap:.1f}"),
        *(build_cell(match.item, MATCH_COLOURS[match.is_correct], _format_match(match)) for match in matches),
    ]


def build_heatmap_rows(
    evaluation: ModelEvaluation, results: Sequence[QueryResult]
) -> tuple[list[list[ThumbnailCell]], list[list[ThumbnailCell]]]:
    """Return a row of activation maps for each of `results`, and a row of affinity maps if the model has any."""
    model, split = evaluation.model, evaluation.split
    matches = [[match for match in (row.first_false_match, row.first_true_match) if match] for row in results]
    items = list({*(result.item for result in results), *(match.item for row in matches for match in row)})
    paths = [split.dataset.root / split.get_entry(item).path for item in items]
    pixels = np.stack([decode_image(path, model.recipe.input_size, pixel_range=model.pixel_range) for path in paths])
    maps: dict[int, ActivationMaps] = {}
    for batch in split_range(len(items), model.batch_size):
        maps.update(zip(items[batch.start : batch.stop], compute_activation_maps(model, pixels[batch]), strict=True))
    images = {
        item: Image.fromarray(array).resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BICUBIC)
        for item, array in zip(items, pixels, strict=True)
    }

    activation_rows, affinity_rows = [], []
    for number, (result, row_matches) in enumerate(zip(results, matches, strict=True), 1):
        columns = [(result.item, QUERY_COLOUR, f"query {number}")]
        columns += [(match.item, MATCH_COLOURS[match.is_correct], _format_match(match)) for match in row_matches]
        activation_rows.append(
            [
                cell
                for item, colour, caption in columns
                for cell in (
                    ThumbnailCell(images[item], colour, caption),
                    ThumbnailCell(_overlay_heatmap(images[item], maps[item].activation), colour, "activation"),
                )
            ]
        )
        query_maps, image = maps[result.item], images[result.item]
        if query_maps.affinities:
            layers = {f"query {number}": image.copy()}
            layers |= {name: _overlay_heatmap(image, affinity) for name, affinity in query_maps.affinities.items()}
            affinity_rows.append(
                [
                    ThumbnailCell(_mark_point(layer, query_maps.peak), QUERY_COLOUR, name)
                    for name, layer in layers.items()
                ]
            )
    return activation_rows, affinity_rows


def encode_contact_sheet(rows: Sequence[Sequence[ThumbnailCell]]) -> dict[str, bytes]:
    file = io.BytesIO()
    render_contact_sheet(rows).save(file, "JPEG", quality=90, subsampling=0)
    return {"jpg": file.getvalue()}


def _format_match(match: RankedMatch) -> str:
    return f"rank {match.rank:,}: {match.similarity:.3f}"


def _overlay_heatmap(image: Image.Image, values: np.ndarray) -> Image.Image:
    """Blend `values`, scaled from their minimum to their maximum, over a greyscale copy of `image`."""
    scaled = (values - values.min()) / max(float(np.ptp(values)), 1e-30)
    resized = Image.fromarray(scaled.astype(np.float32)).resize(image.size, Image.Resampling.BILINEAR)
    heatmap = matplotlib.colormaps["turbo"](np.asarray(resized), bytes=True)[..., :3]
    return Image.blend(image.convert("L").convert("RGB"), Image.fromarray(heatmap), HEATMAP_OPACITY)


def _mark_point(image: Image.Image, point: tuple[float, float]) -> Image.Image:
    ImageDraw.Draw(image).circle((point[1] * image.width, point[0] * image.height), MARKER_RADIUS, "white", "black")
    return image
