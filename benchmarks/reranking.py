"""Re-ranking at VeRi's size against the dense reference, and with `--large` the memory of 10,000 × 130,000."""

import argparse
import resource
import time

import numpy as np

from benchmarks.common import run_in_subprocess
from mdfe.inference.reranking import score_reranked_features
from mdfe.metrics import score
from tests.support.synthetic_features import generate_clustered_features, rerank_dense


def compute_distance_matrix(features: np.ndarray) -> np.ndarray:
    return 2 - 2 * (features @ features.T)


def measure_reranking(
    dense: bool, query_count: int, gallery_count: int, identities: int, width: int
) -> tuple[float, str]:
    features, identity_indices = generate_clustered_features(
        gallery_count, width, identities=identities, noise=(width / 8) ** 0.25 * 1.2
    )
    cameras = np.arange(gallery_count) % 20
    # As in VeRi, each query is also in the gallery.
    feature_sets, labels = (
        (features[:query_count], features),
        (identity_indices[:query_count], identity_indices, cameras[:query_count], cameras),
    )
    started_at = time.perf_counter()
    scores = (
        score(rerank_dense(*feature_sets, compute_distance_matrix), *labels)
        if dense
        else score_reranked_features(*feature_sets, *labels)
    )
    seconds = time.perf_counter() - started_at
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    name = f"{query_count:,} × {gallery_count:,} from {width:,} features, {'dense' if dense else 'sparse'}"
    return seconds, f"{name}: {seconds:.1f} s, {peak_gigabytes:.1f} GB at the peak, mAP {scores.mAP:.3f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", type=int, metavar="WIDTH", help="the large case, with this many features")
    if width := parser.parse_args().large:
        print(run_in_subprocess(measure_reranking, False, 10_000, 130_000, 10_000, width)[1])
    else:
        sparse_result, dense_result = (
            run_in_subprocess(measure_reranking, dense, 1678, 11_579, 200, 2048) for dense in (False, True)
        )
        print(sparse_result[1], dense_result[1], f"{dense_result[0] / sparse_result[0]:.1f}× as fast", sep="\n")
