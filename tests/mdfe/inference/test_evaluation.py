import numpy as np
import pytest
from scipy.spatial.distance import cdist

from mdfe.datasets.dataset import ImageEntry, RetrievalTask
from mdfe.inference import distances, reranking
from mdfe.inference.evaluation import evaluate_features
from mdfe.inference.protocol import EvaluationSettings
from mdfe.inference.reranking import iter_reranked_blocks
from mdfe.inference.tracks import GalleryRanker, ItemRetrievalTask
from mdfe.metrics import score
from tests.support.synthetic_features import generate_clustered_features, rerank_dense


@pytest.fixture(autouse=True)
def small_block_sizes(monkeypatch):
    monkeypatch.setattr(reranking, "TILE_SIZE", 97)
    for name, value in {"BLOCK_ROWS": 16, "BLOCK_VALUES": 1, "CHUNK_ROWS": 50}.items():
        monkeypatch.setattr(distances, name, value)


def compute_dense_reranked_distances(queries, gallery):
    return rerank_dense(queries, gallery, lambda features: cdist(features, features, "sqeuclidean"))


def compute_sparse_reranked_distances(queries, gallery):
    return np.vstack([block for _, block in iter_reranked_blocks(queries, gallery)])


def compute_image_thresholds(features, task):
    return GalleryRanker(features, ItemRetrievalTask(task), EvaluationSettings()).evaluate_queries()[1]


def build_retrieval_task(identities, query_count):
    entries = [ImageEntry(str(index), f"{identity:03}", str(index % 3)) for index, identity in enumerate(identities)]
    return RetrievalTask.from_query_and_gallery(entries[:query_count], entries[query_count:])


@pytest.mark.parametrize("count", [3, 9, 23, 25, 100, 400])
@pytest.mark.parametrize(("spreads", "clusters"), [([30], 1), ([1e-4], 1), ([1e-4], 3), ([1e-4, 1], 4)])
@pytest.mark.parametrize("queries_in_gallery", [False, True])
def test_reranking_equals_the_dense_version(count, spreads, clusters, queries_in_gallery):
    features, _ = generate_clustered_features(count, 32, spreads, clusters, noise=1, seed=count)
    queries, gallery = features[: count // 3], features[0 if queries_in_gallery else count // 3 :]
    np.testing.assert_allclose(
        compute_sparse_reranked_distances(queries, gallery),
        compute_dense_reranked_distances(queries, gallery),
        atol=2e-6,
    )


def test_reranking_is_finite_for_identical_features():
    features = np.full((60, 4), 0.5, np.float32)
    assert np.isfinite(compute_sparse_reranked_distances(features[:10], features[10:])).all()


def test_evaluate_features_applies_reranking():
    features, identities = generate_clustered_features(500, 32, noise=1.2)
    task = build_retrieval_task(identities, 100)
    cameras = task.label_codes[1]
    labels = identities[:100], identities[100:], cameras[:100], cameras[100:]
    expected = score(compute_dense_reranked_distances(features[:100], features[100:]), *labels).summary()
    assert evaluate_features(features, task, rerank=True)["scores"] == pytest.approx(expected, abs=1e-3)
    assert evaluate_features(features, task)["scores"]["mAP"] < expected["mAP"] - 3


@pytest.mark.parametrize("spread", [1e-4, 30])
def test_thresholds_equal_quantiles_of_false_pair_similarities(spread):
    features, identities = generate_clustered_features(500, 32, [spread], noise=1)
    task = build_retrieval_task(identities, 100)
    similarities = 1 - cdist(features[:100], features[100:], "sqeuclidean") / 2
    is_same_identity, cameras = identities[:100, None] == identities[100:], task.label_codes[1]
    false_similarities, true_similarities = (
        np.sort(similarities[~is_same_identity])[::-1],
        similarities[is_same_identity & (cameras[:100, None] != cameras[100:])],
    )
    for threshold, inverse_rate in zip(compute_image_thresholds(features, task), (100, 1000), strict=True):
        expected = false_similarities[len(false_similarities) // inverse_rate]
        assert 1 - threshold["similarity"] == pytest.approx(1 - expected, abs=0, rel=1e-6)
        assert threshold["true_matches"] == pytest.approx(100 * np.mean(true_similarities > expected))


def test_too_few_pairs_give_no_threshold():
    features, identities = generate_clustered_features(40, 8, identities=5)
    assert [
        threshold["similarity"] is None
        for threshold in compute_image_thresholds(features, build_retrieval_task(identities, 10))
    ] == [False, True]
