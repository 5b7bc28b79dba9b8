"""Synthetic features and a dense reference implementation of re-ranking, for tests and benchmarks."""

import numpy as np


def generate_clustered_features(count, width, spreads=(30,), clusters=1, identities=40, noise=2.0, seed=0):
    """Return float32 unit vectors and identities. A spread is the distance within a cluster; 30 disables clustering."""
    generator = np.random.default_rng(seed)

    def sample_directions(rows):
        return generator.standard_normal((rows, width), np.float32) / np.float32(width**0.5)

    identity_indices = generator.integers(0, identities, count)
    spread = np.resize(spreads, identities)[identity_indices, None] / np.hypot(1, noise)
    cluster = (
        np.where(generator.random(count) < 0.8, identity_indices, generator.integers(0, clusters, count)) % clusters
    )
    centres, identity_directions = sample_directions(clusters), sample_directions(identities)
    features = np.empty((count, width), np.float32)
    for start in range(0, count, 1024):
        chunk = slice(start, start + 1024)
        rows = centres[cluster[chunk]] + spread[chunk] * (
            identity_directions[identity_indices[chunk]] + noise * sample_directions(len(identity_indices[chunk]))
        )
        features[chunk] = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    return features, identity_indices


def rerank_dense(queries, gallery, compute_distances, k1=20, k2=6, weight=0.3):
    """Equations 3 to 12 of Zhong and others (2017) on full matrices, with the scaling of the authors' code."""
    distances = compute_distances(np.concatenate([queries, gallery]))
    distances /= distances.max(axis=1, keepdims=True)
    np.fill_diagonal(distances, -1)
    # The stable sort is several times slower, so it is used only in float64, where tie order is compared.
    ranking = np.argsort(distances, axis=1, kind="stable" if distances.dtype == np.float64 else None)
    np.fill_diagonal(distances, 0)

    def find_reciprocal_neighbours(probe, k):
        nearest = ranking[probe, : k + 1]
        return set(nearest[(ranking[nearest, : k + 1] == probe).any(axis=1)].tolist())

    half_sets = [find_reciprocal_neighbours(probe, k1 // 2) for probe in range(len(distances))]
    vectors = np.zeros_like(distances)
    for probe in range(len(distances)):
        members = find_reciprocal_neighbours(probe, k1)
        added_sets = [
            half_sets[member] for member in members if 3 * len(members & half_sets[member]) > 2 * len(half_sets[member])
        ]
        expanded = list(members.union(*added_sets))
        weights = np.exp(-distances[probe, expanded])
        vectors[probe, expanded] = weights / weights.sum()
    vectors = np.stack([vectors[nearest].mean(axis=0) for nearest in ranking[:, :k2]])

    jaccard = np.empty((len(queries), len(gallery)), distances.dtype)
    gallery_vectors = vectors[len(queries) :]
    totals = gallery_vectors.sum(axis=1)
    for probe, vector in enumerate(vectors[: len(queries)]):
        nonzero_columns = np.flatnonzero(vector)  # Everywhere else the minimum is 0.
        minima = np.minimum(gallery_vectors[:, nonzero_columns], vector[nonzero_columns]).sum(axis=1)
        jaccard[probe] = 1 - minima / (totals + vector.sum() - minima)
    return (1 - weight) * jaccard + weight * distances[: len(queries), len(queries) :]
