"""Embed images as unit vectors, and write them to a NumPy file that `mdfe.retrieve` can search."""

import argparse

from mdfe.cli import command_line
from mdfe.cli.formatting import format_count
from mdfe.errors import InputError
from mdfe.inference import model_options


def embed_images(arguments: argparse.Namespace) -> command_line.CommandResult:
    from mdfe.cli.console import print_message, track_progress
    from mdfe.datasets.annotations import find_image_tracks
    from mdfe.inference.protocol import TrackMatching
    from mdfe.inference.retrieval import Embeddings, collect_image_paths, is_embeddings_file, write_embeddings

    if not is_embeddings_file(arguments.to):
        raise InputError(f"--to {arguments.to}: name a file that ends in .npz")
    paths = collect_image_paths(arguments.paths, track_progress)
    tracks = find_image_tracks(paths, arguments.paths) if arguments.tracks else None
    model = model_options.load_model_from_arguments(arguments)
    arguments.to.parent.mkdir(parents=True, exist_ok=True)  # Fail on an invalid path before embedding.
    embeddings = Embeddings(paths, model.embed(paths, track_progress), model.file.compute_fingerprint())
    if tracks:
        embeddings = embeddings.average_tracks(tracks.names)
        print_message(f"Tracks come from {tracks.source}. Each has the mean vector of its images.")
    write_embeddings(arguments.to, embeddings)
    vector_count, feature_count = embeddings.vectors.shape
    print_message(f"{format_count(vector_count, 'vector')} of {feature_count:,} values: {arguments.to}")
    document = {"file": arguments.to, "images": len(paths), "features": feature_count}
    return document | ({"tracks": vector_count, "track_matching": TrackMatching.MEAN} if tracks else {}), True


def build_parser() -> argparse.ArgumentParser:
    parser = command_line.create_parser("mdfe.embed", __doc__)
    model_options.add_model_options(parser)
    parse_path = command_line.parse_path
    parser.add_argument(
        "paths", type=parse_path, nargs="+", metavar="PATH", help="images, or directories or tables of them"
    )
    parser.add_argument(
        "--to", type=parse_path, required=True, metavar="FILE.npz", help="the output file, with `paths` and `vectors`"
    )
    parser.add_argument("--tracks", action="store_true", help="write one mean vector per track")
    model_options.add_pixel_range_option(parser)
    model_options.add_device_options(parser)
    return parser


if __name__ == "__main__":
    command_line.run_command(build_parser(), embed_images)
