"""Scoring at VeRi's size against `numpy.argsort` and float32 dot products, and a very large gallery's memory."""

import resource

import numpy as np

from benchmarks.common import measure_seconds, run_in_subprocess
from mdfe.device.resources import split_range
from mdfe.metrics import score, score_blocks, score_features
from tests.support.synthetic_features import generate_clustered_features


def generate_labels(queries: int, gallery: int, identities: int) -> list[np.ndarray]:
    generator = np.random.default_rng(0)
    return [
        generator.integers(0, value_count, count) for value_count in (identities, 20) for count in (queries, gallery)
    ]


def compare_with_argsort(queries: int, gallery: int, identities: int, dtype: type) -> None:
    distances: np.ndarray = np.random.default_rng(0).random((queries, gallery)).astype(dtype)
    labels = generate_labels(queries, gallery, identities)
    seconds, baseline_seconds = (
        measure_seconds(lambda: score(distances, *labels), 5),
        measure_seconds(lambda: np.argsort(distances, axis=1), 5),
    )
    print(
        f"{queries:,} × {gallery:,} {dtype.__name__}: {seconds:.3f} s, "
        f"argsort {baseline_seconds:.3f} s ({baseline_seconds / seconds:.1f}×)"
    )


def compare_with_dot_products(name: str, spread: float, clusters: int) -> None:
    features, identities = generate_clustered_features(1678 + 11_579, 2048, [spread], clusters, identities=200, noise=4)
    queries, gallery, labels = features[:1678], features[1678:], (identities[:1678], identities[1678:])

    def score_dot_products(queries: np.ndarray, gallery: np.ndarray) -> float:
        blocks = ((rows, -queries[rows.start : rows.stop] @ gallery.T) for rows in split_range(len(queries), 256))
        return score_blocks(blocks, *labels).mAP

    seconds, baseline_seconds = (
        measure_seconds(lambda: score_features(queries, gallery, *labels), 3),
        measure_seconds(lambda: score_dot_products(queries, gallery), 3),
    )
    unit_vectors = features / np.linalg.norm(features.astype(np.float64), axis=1, keepdims=True)
    print(
        f"{name}: {seconds:.2f} s, {seconds / baseline_seconds:.2f}× the time of float32 dot products; "
        f"mAP {score_features(queries, gallery, *labels).mAP:.5f}, "
        f"in float64 {score_dot_products(unit_vectors[:1678], unit_vectors[1678:]):.5f}, "
        f"in float32 {score_dot_products(queries, gallery):.5f}"
    )


def measure_large_gallery_scoring() -> str:
    features = np.random.default_rng(0).standard_normal((92_000, 2048), np.float32)
    initial_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds = measure_seconds(
        lambda: score_features(features[:12_000], features[12_000:], *generate_labels(12_000, 80_000, 2000))
    )
    extra_gigabytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_peak) * 1024 / 1e9
    return f"12,000 × 80,000 from 2,048 features: {seconds:.0f} s, {extra_gigabytes:.2f} GB above the features"


if __name__ == "__main__":
    compare_with_argsort(1678, 11_579, 200, np.float32)
    compare_with_argsort(1678, 11_579, 200, np.float64)
    compare_with_argsort(17_377, 2400, 2400, np.float32)
    compare_with_dot_products("Ordinary features", 30, 1)
    compare_with_dot_products("Features 1e-4 apart", 1e-4, 1)
    compare_with_dot_products("Five such clusters", 1e-4, 5)
    print(run_in_subprocess(measure_large_gallery_scoring))
