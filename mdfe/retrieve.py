"""Find each query's nearest images or tracks in a gallery, and write them as CSV and as an image."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mdfe.cli import command_line
from mdfe.errors import InputError
from mdfe.inference import model_options
from mdfe.inference.protocol import EvaluationProtocol, EvaluationSettings, TrackMatching

if TYPE_CHECKING:
    from mdfe.datasets.decoding import PixelRange
    from mdfe.inference.identity_labels import Labels
    from mdfe.inference.model_file import LoadedModel
    from mdfe.inference.retrieval import Embeddings, Match

MAX_RENDERED_QUERIES = 100
MAX_TOP = 100


class _EmbeddedInputs(NamedTuple):
    model: LoadedModel
    queries: Embeddings
    gallery: Embeddings
    labels: Labels
    label_source: str


def retrieve_matches(arguments: argparse.Namespace) -> command_line.CommandResult:
    from mdfe.cli.console import print_message
    from mdfe.inference.reranking import RERANKING_LABEL
    from mdfe.inference.retrieval import find_matches
    from mdfe.io.atomic_write import write_atomically
    from mdfe.io.csv_file import format_csv

    if not 1 <= arguments.top <= MAX_TOP:
        raise InputError(f"--top {arguments.top}: it must be from 1 to {MAX_TOP}")
    inputs = _embed_inputs(arguments)
    queries, gallery, rerank = inputs.queries, inputs.gallery, model_options.should_rerank(arguments, inputs.model)
    results = list(
        zip(queries.paths, find_matches(queries, gallery, inputs.labels, arguments.top, rerank), strict=True)
    )

    query_tracks, gallery_tracks = list(queries.tracks or ()), list(gallery.tracks or ())
    header = ["query", "rank", "match", "similarity", "correct", *["reranked_distance"] * rerank]
    header += ["query_track"] * bool(query_tracks) + ["match_track"] * bool(gallery_tracks)
    rows = [
        [str(query), rank, str(match.path), round(match.similarity, 5), match.correct]
        + [round(match.distance, 5)] * rerank
        + query_tracks[query_index : query_index + 1]
        + gallery_tracks[match.index : match.index + 1]
        for query_index, (query, matches) in enumerate(results)
        for rank, match in enumerate(matches, 1)
    ]
    csv_path, image_path = arguments.output / "matches.csv", arguments.output / "matches.png"
    write_atomically(csv_path, format_csv([header, *rows]).encode(errors="surrogateescape"))
    _write_match_contact_sheet(image_path, results[:MAX_RENDERED_QUERIES], rerank, inputs.model.pixel_range)

    settings = EvaluationSettings()
    if gallery.tracks:
        has_track_queries = len(queries.list_images()) > len(queries.paths)
        protocol = EvaluationProtocol.TRACK_TO_TRACK if has_track_queries else EvaluationProtocol.IMAGE_TO_TRACK
        settings = EvaluationSettings(protocol, TrackMatching.MEAN)
    print_message(f"Identities: {inputs.label_source}")
    print_message(f"Matches, {settings.describe_protocol()}{f', {RERANKING_LABEL}' * rerank}: {csv_path}")
    truncation_note = f" (the first {MAX_RENDERED_QUERIES} queries)" * (len(results) > MAX_RENDERED_QUERIES)
    print_message(f"Image: {image_path}{truncation_note}")
    return {
        "csv": csv_path,
        "picture": image_path,
        "protocol": settings.protocol,
        "track_matching": settings.track_matching,
        "rerank": rerank,
        "identities": inputs.label_source,
        "matches": [dict(zip(header, row, strict=True)) for row in rows],
    }, True


def _embed_inputs(arguments: argparse.Namespace) -> _EmbeddedInputs:
    """Validate all inputs, then embed the queries and, unless it is an embedding file, the gallery."""
    from mdfe.cli.console import print_message, track_progress
    from mdfe.datasets.annotations import find_image_tracks
    from mdfe.inference.identity_labels import infer_identity_labels
    from mdfe.inference.retrieval import Embeddings, collect_image_paths, is_embeddings_file, read_embeddings

    gallery = read_embeddings(arguments.gallery) if is_embeddings_file(arguments.gallery) else None
    if not gallery and not arguments.gallery.is_dir():
        raise InputError(f"--gallery {arguments.gallery}: expected a directory, or an .npz file from mdfe.embed")
    query_paths = collect_image_paths(arguments.query, track_progress)
    if gallery:
        gallery_paths = gallery.list_images()
        gallery_directory = Path(os.path.commonpath({path.parent for path in gallery_paths}))
    else:
        gallery_paths = collect_image_paths([arguments.gallery], track_progress)
        gallery_directory = arguments.gallery.resolve()

    track_count = len(gallery.tracks) if gallery and gallery.tracks else None
    query_tracks = find_image_tracks(query_paths, arguments.query) if arguments.tracks else None
    gallery_tracks = None
    if arguments.tracks and not track_count:
        if not gallery_directory.is_dir():
            raise InputError(
                f"--gallery {arguments.gallery} has no tracks, and {gallery_directory} no longer exists to read them "
                "from; write it with mdfe.embed --tracks"
            )
        gallery_tracks = find_image_tracks(gallery_paths, [gallery_directory])
        track_count = len(set(gallery_tracks.names))
    for role, tracks in (("Query", query_tracks), ("Gallery", gallery_tracks)):
        if tracks:
            print_message(f"{role} tracks: {len(set(tracks.names)):,}, from {tracks.source}")
    labels, source = infer_identity_labels(
        query_paths, gallery_paths, gallery_directory, arguments.identities, track_count
    )

    model = model_options.load_model_from_arguments(arguments)
    fingerprint = model.file.compute_fingerprint()
    if gallery and gallery.model_fingerprint != fingerprint:
        raise InputError(f"--gallery {arguments.gallery}: another model made it; run mdfe.embed with {arguments.model}")
    gallery = gallery or Embeddings(gallery_paths, model.embed(gallery_paths, track_progress), fingerprint)
    queries = Embeddings(query_paths, model.embed(query_paths, track_progress), fingerprint)
    return _EmbeddedInputs(
        model,
        queries.average_tracks(query_tracks.names) if query_tracks else queries,
        gallery.average_tracks(gallery_tracks.names) if gallery_tracks else gallery,
        labels,
        source,
    )


def _write_match_contact_sheet(
    path: Path, results: Sequence[tuple[Path, list[Match]]], rerank: bool, pixel_range: PixelRange | None
) -> None:
    from mdfe.inference.contact_sheet import (
        MATCH_COLOURS,
        QUERY_COLOUR,
        ThumbnailCell,
        load_thumbnail,
        render_contact_sheet,
    )

    rows = [
        [ThumbnailCell(load_thumbnail(query, pixel_range), QUERY_COLOUR, "query, re-ranked" if rerank else "query")]
        + [
            ThumbnailCell(
                load_thumbnail(match.path, pixel_range), MATCH_COLOURS[match.correct], f"{rank}: {match.similarity:.3f}"
            )
            for rank, match in enumerate(matches, 1)
        ]
        for query, matches in results
    ]
    render_contact_sheet(rows).save(path)


def build_parser() -> argparse.ArgumentParser:
    parser = command_line.create_parser("mdfe.retrieve", __doc__)
    model_options.add_model_options(parser)
    parse_path = command_line.parse_path
    parser.add_argument(
        "--query",
        type=parse_path,
        nargs="+",
        required=True,
        metavar="PATH",
        help="images, or directories or tables of them",
    )
    parser.add_argument(
        "--gallery", type=parse_path, required=True, metavar="PATH", help="a directory, or an .npz file from mdfe.embed"
    )
    parser.add_argument("--top", type=int, default=10, metavar="N", help="matches per query (default: 10)")
    parser.add_argument(
        "--identities",
        choices=("auto", "folders", "none"),
        default="auto",
        help="the source of the identities that mark a match as true or false (default: auto)",
    )
    parser.add_argument("--tracks", action="store_true", help="match tracks by their mean vectors, instead of images")
    model_options.add_rerank_option(parser)
    model_options.add_pixel_range_option(parser)
    model_options.add_device_options(parser)
    parser.add_argument(
        "--output", type=parse_path, default=Path("runs"), metavar="DIR", help="the output directory (default: runs/)"
    )
    return parser


if __name__ == "__main__":
    command_line.run_command(build_parser(), retrieve_matches)
