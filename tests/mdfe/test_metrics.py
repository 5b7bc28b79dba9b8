import doctest
import json
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from mdfe import metrics
from mdfe.errors import InputError
from mdfe.metrics import score, score_features
from tests.support.reference_data import require_reference_data
from tests.support.synthetic_features import generate_clustered_features


def compute_reference_metrics(row, identity, camera, identities, cameras):
    order = sorted(range(len(row)), key=lambda index: (row[index], index))
    hits = [identities[i] == identity for i in order if (identities[i], cameras[i]) != (identity, camera)]
    ranks = [rank for rank, hit in enumerate(hits, 1) if hit]
    if not ranks:
        return [np.nan] * 4
    precision = [1.0, *(sum(hits[:rank]) / rank for rank in range(1, len(hits) + 1))]
    trapezoid = np.mean([(precision[rank - 1] + precision[rank]) / 2 for rank in ranks])
    return 100 * np.mean([precision[rank] for rank in ranks]), 100 * len(ranks) / ranks[-1], ranks[0], 100 * trapezoid


@given(st.integers(0, 2**32), st.integers(1, 9), st.integers(1, 120), st.sampled_from([1, 3, 50, 10**6]))
def test_scores_equal_the_definition_with_ties(seed, queries, gallery, distinct_value_count):
    generator = np.random.default_rng(seed)
    distances = generator.integers(0, distinct_value_count, (queries, gallery)).astype(np.float32)
    labels = [generator.integers(0, 3, count) for count in (queries, gallery, queries, gallery)]
    expected = np.array(
        [
            compute_reference_metrics(*query, labels[1], labels[3])
            for query in zip(distances, labels[0], labels[2], strict=True)
        ]
    )
    assume(not np.isnan(expected).all())
    actual = score(distances, *labels)
    np.testing.assert_allclose(
        np.c_[actual.ap, actual.pso, actual.first_rank, score(distances, *labels, trapezoid=True).ap], expected
    )
    assert actual.unmatched == np.isnan(expected[:, 0]).sum()


def test_scores_equal_an_independent_evaluator():
    for case in json.loads(require_reference_data("data/retrieval-cases.json").read_text()):
        actual = score(
            *(case[key] for key in ("distances", "query_ids", "gallery_ids", "query_cameras", "gallery_cameras"))
        )
        assert (actual.mAP, actual.rank1, actual.mPSO) == pytest.approx(
            (case["mAP"], case["Rank1"], case["mPSO"]), abs=1e-3
        )


@pytest.mark.parametrize(("last_rank", "pso"), [(10, 40), (6, 66.667)])
def test_the_papers_pso_example(last_rank, pso):
    identities = [int(rank in (1, 2, 4, last_rank)) for rank in range(1, 11)]
    assert score([range(10)], [1], identities).mPSO == pytest.approx(pso, abs=1e-3)


def test_identical_embeddings_score_at_chance_level():
    features = np.full((400, 8), 8**-0.5, np.float32)
    actual = score_features(features[:100], features, np.arange(100), np.arange(400) // 4)
    assert actual.mAP < 5
    assert actual.rank1 == 1


def test_with_one_match_mpso_is_map():
    actual = score(np.random.default_rng(0).random((50, 50)), np.arange(50), np.arange(50))
    assert actual.mPSO == actual.mAP


def test_score_accepts_tensors_string_ids_and_a_gallery_smaller_than_k():
    distances = torch.tensor([[0.2, 0.1]], dtype=torch.bfloat16, requires_grad=True)
    assert score(distances, ["007"], ["007", "7"]).summary() == {
        "mAP": 50,
        "mPSO": 50,
        "Rank1": 0,
        "Rank5": 100,
        "Rank10": 100,
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1, 2]], [1], [1]), "distances has shape"),
        (([[1, np.nan]], [1], [1, 2]), "NaN"),
        (([[1]], [1], [1], [0], [0]), "no query has a true match"),
        (([[1]], [1], [1], [0]), "a camera for every"),
    ],
)
def test_score_rejects_invalid_input(arguments, message):
    with pytest.raises(InputError, match=message):
        score(*arguments)


def test_features_give_the_scores_of_their_distances_in_bounded_memory():
    generator = np.random.default_rng(0)
    queries, gallery = generator.normal(size=(6000, 4)), generator.normal(size=(10_000, 4))
    labels = generator.integers(0, 900, 6000), generator.integers(0, 900, 10_000)
    tracemalloc.start()
    actual = score_features(queries, gallery, *labels)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 0.7 * 6000 * 10_000 * 8
    expected = score(cdist(queries[:600], gallery), labels[0][:600], labels[1])
    np.testing.assert_allclose(actual.ap[:600], expected.ap, atol=1e-2)


@pytest.mark.parametrize("clusters", [1, 2, 7])
@pytest.mark.parametrize("spreads", [[1e-4], [1e-3], [1e-2], [1], [30], [1e-4, 1e-2, 1]])
def test_features_rank_as_in_float64_at_any_spread(spreads, clusters):
    features, identities = generate_clustered_features(1200, 128, spreads, clusters)
    unit_vectors = features / np.linalg.norm(features.astype(np.float64), axis=1, keepdims=True)
    cameras = np.arange(1200) % 3
    labels = identities[:200], identities[200:], cameras[:200], cameras[200:]
    actual = score_features(features[:200], features[200:], *labels)
    assert actual.summary() == pytest.approx(
        score(-unit_vectors[:200] @ unit_vectors[200:].T, *labels).summary(), abs=1e-3
    )
    expected = score(cdist(features[:200], features[200:]), *labels)
    assert actual.summary() == pytest.approx(expected.summary(), abs=1e-5)
    np.testing.assert_allclose(actual.ap, expected.ap, atol=1e-2)


def test_the_docstring_example_runs():
    assert doctest.testmod(metrics) == (0, 1)
