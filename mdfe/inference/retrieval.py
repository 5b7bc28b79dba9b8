"""Embedding files, and nearest-neighbour search in a gallery of embeddings."""

import io
import itertools
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mdfe.datasets.dataset import ImageEntry, encode_labels
from mdfe.datasets.integrity import validate_and_checksum_images
from mdfe.datasets.readers.file_listing import iter_image_paths
from mdfe.datasets.readers.label_files import TABLE_SUFFIXES
from mdfe.datasets.readers.tables import expand_frames_to_crops, list_table_images
from mdfe.datasets.splits import group_indices
from mdfe.device.resources import ProgressWrapper
from mdfe.errors import InputError
from mdfe.inference.distances import compute_squared_norms, find_smallest_columns, iter_distance_blocks
from mdfe.inference.identity_labels import Labels
from mdfe.inference.reranking import iter_reranked_blocks
from mdfe.inference.tracks import compute_mean_vectors
from mdfe.io.atomic_write import write_atomically


@dataclass(frozen=True)
class Embeddings:
    paths: list[Path]  # One per vector. A track is represented by its middle image.
    vectors: np.ndarray
    model_fingerprint: str
    tracks: dict[str, list[Path]] | None = None  # If the vectors are of tracks: their images by name, in row order.

    def list_images(self) -> list[Path]:
        return [path for paths in self.tracks.values() for path in paths] if self.tracks else self.paths

    def average_tracks(self, track_names: Sequence[str]) -> "Embeddings":
        """Return one mean vector per track. `track_names` has the track of each image."""
        groups = group_indices(track_names, range(len(self.paths)))
        tracks = {name: [self.paths[index] for index in indices] for name, indices in groups.items()}
        middle_paths = [paths[len(paths) // 2] for paths in tracks.values()]
        return Embeddings(
            middle_paths, compute_mean_vectors(self.vectors, groups.values()), self.model_fingerprint, tracks
        )


@dataclass(frozen=True)
class Match:
    index: int  # In the gallery.
    path: Path
    similarity: float
    correct: bool | None  # None if the identity of the query or the match is unknown.
    distance: float  # The ranking key: the re-ranked or the squared Euclidean distance.


def collect_image_paths(input_paths: Iterable[Path], progress: ProgressWrapper) -> list[Path]:
    """Return the absolute paths of the images in `input_paths`. Raise `InputError` for missing or truncated files.

    Directories are searched recursively, a table gives the images that it lists, and a frame with boxes its crops.
    """
    paths, directories = [], []
    for input_path in input_paths:
        if input_path.is_dir():
            if not (names := list(iter_image_paths(directory := input_path.resolve()))):
                raise InputError(f"{directory}: there is no image in it")
            directories.append(directory)
            paths += [directory / name for name in names]
        elif (file := input_path.parent.resolve() / input_path.name).suffix.lower() in TABLE_SUFFIXES:
            paths += list_table_images(file)
        else:
            directories.append(file.parent)
            paths.append(file)
    paths = expand_frames_to_crops(paths, directories)
    validate_and_checksum_images(Path.cwd(), [str(path) for path in paths], progress)
    return paths


def is_embeddings_file(path: Path) -> bool:
    return path.suffix.lower() == ".npz" and not path.is_dir()


def write_embeddings(path: Path, embeddings: Embeddings) -> None:
    arrays: dict[str, Any] = {"paths": list(map(str, embeddings.paths)), "vectors": embeddings.vectors}
    if embeddings.tracks:
        arrays["tracks"] = list(embeddings.tracks)
        arrays["image_counts"] = list(map(len, embeddings.tracks.values()))
        arrays["image_paths"] = list(map(str, embeddings.list_images()))
    np.savez(content := io.BytesIO(), model=embeddings.model_fingerprint, **arrays)
    write_atomically(path, content.getvalue())


def read_embeddings(path: Path) -> Embeddings:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            paths, tracks = list(map(Path, arrays["paths"].tolist())), None
            if "image_counts" in arrays:
                image_paths = map(Path, arrays["image_paths"].tolist())
                counts = zip(arrays["tracks"].tolist(), arrays["image_counts"].tolist(), strict=True)
                tracks = {name: list(itertools.islice(image_paths, count)) for name, count in counts}
            embeddings = Embeddings(paths, arrays["vectors"], str(arrays["model"]), tracks)
        if embeddings.vectors.ndim != 2 or not 0 < len(embeddings.vectors) == len(paths) == len(tracks or paths):
            raise ValueError("expected one vector per path")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
        raise InputError(f"{path}: damaged, or not written by mdfe.embed") from None
    return embeddings


def find_matches(queries: Embeddings, gallery: Embeddings, labels: Labels, top: int, rerank: bool) -> list[list[Match]]:
    """Return each query's `top` matches, without those that share an image, or identity and camera, with it."""
    paths = [*queries.paths, *gallery.paths]
    entries = [labels.get(path) or ImageEntry(str(path), "") for path in paths]
    # Images with equal codes exclude each other.
    exclusion_codes = encode_labels(
        f"{entry.identity}\n{entry.camera}" if entry.camera else str(path)
        for entry, path in zip(entries, paths, strict=True)
    )
    gallery_start = len(queries.paths)
    column_by_image = {path: column for column, paths in enumerate((gallery.tracks or {}).values()) for path in paths}
    query_images = list(queries.tracks.values()) if queries.tracks else [[path] for path in queries.paths]
    results = []
    for rows, block in (iter_reranked_blocks if rerank else iter_distance_blocks)(queries.vectors, gallery.vectors):
        block[exclusion_codes[rows.start : rows.stop, None] == exclusion_codes[gallery_start:]] = np.inf
        for row, query_index in enumerate(rows):
            block[row, [column_by_image[path] for path in query_images[query_index] if path in column_by_image]] = (
                np.inf
            )
        for query_index, distances, columns in zip(rows, block, find_smallest_columns(block, top), strict=True):
            columns = columns[distances[columns] < np.inf]
            differences = gallery.vectors[columns].astype(np.float64) - queries.vectors[query_index]
            similarities = 1 - compute_squared_norms(differences) / 2
            matches = []
            for column, similarity in zip(columns, similarities.tolist(), strict=True):
                query_identity, identity = entries[query_index].identity, entries[gallery_start + column].identity
                is_correct = query_identity == identity if query_identity and identity else None
                matches.append(
                    Match(int(column), gallery.paths[column], similarity, is_correct, float(distances[column]))
                )
            results.append(matches)
    return results
