"""scikit-learn's gradient boosting with the quantile loss and its default settings, compiled by Numba.

CQR fits 500 small trees for each proposal, and scikit-learn spends nearly all of that time on Python overhead. The
algorithm here is the same: exact greedy splits on the loss's gradient, ties between features broken at random, and the
residuals' quantile in each leaf. `assert_matches_sklearn` compares the two.
"""

import numba
import numpy as np
from sklearn.ensemble import GradientBoostingRegressor

TREE_COUNT, TREE_DEPTH, LEARNING_RATE = 100, 3, 0.1
# A tree is complete, and stored as a heap. A node that is not split has an infinite threshold.
NODE_COUNT = 2 ** (TREE_DEPTH + 1)
MIN_FEATURE_GAP = 1e-7


@numba.njit
def _find_best_split(
    features: np.ndarray, orders: np.ndarray, gradients: np.ndarray, nodes: np.ndarray, node: int
) -> tuple[int, float]:
    """Return the feature index and threshold that reduce the squared error of the node's gradients most."""
    count, total, lowest, highest = 0, 0.0, np.inf, -np.inf
    for sample in range(len(nodes)):
        if nodes[sample] == node:
            count, total = count + 1, total + gradients[sample]
            lowest, highest = min(lowest, gradients[sample]), max(highest, gradients[sample])
    best_gain, best_feature, best_threshold = -np.inf, 0, np.inf
    if lowest >= highest:
        return best_feature, best_threshold
    tie_count = 0
    for feature in range(len(features)):
        gain, threshold, left_count, left_total, previous = -np.inf, np.inf, 0, 0.0, 0.0
        for sample in orders[feature]:
            if nodes[sample] == node:
                value = features[feature, sample]
                if left_count and value > previous + MIN_FEATURE_GAP:
                    split_gain = left_total**2 / left_count + (total - left_total) ** 2 / (count - left_count)
                    if split_gain > gain + 1e-12:
                        gain, threshold = split_gain, (previous + value) / 2
                left_count, left_total, previous = left_count + 1, left_total + gradients[sample], value
        if gain > best_gain + 1e-12:
            tie_count = 0
        if gain > -np.inf and gain >= best_gain - 1e-12:
            tie_count += 1
            if np.random.random() * tie_count < 1:
                best_gain, best_feature, best_threshold = gain, feature, threshold
    return best_feature, best_threshold


@numba.njit
def _fit_trees(
    features: np.ndarray, orders: np.ndarray, residuals: np.ndarray, quantile: float, seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    np.random.seed(seed)
    split_features = np.zeros((TREE_COUNT, NODE_COUNT), np.int64)
    thresholds, values = np.zeros((TREE_COUNT, NODE_COUNT)), np.zeros((TREE_COUNT, NODE_COUNT))
    for tree in range(TREE_COUNT):
        gradients, nodes = np.where(residuals >= 0, quantile, quantile - 1), np.ones(len(residuals), np.int64)
        for node in range(1, NODE_COUNT // 2):
            feature, threshold = _find_best_split(features, orders, gradients, nodes, node)
            split_features[tree, node], thresholds[tree, node] = feature, threshold
            for sample in range(len(nodes)):
                if nodes[sample] == node:
                    nodes[sample] = 2 * node + (features[feature, sample] > threshold)
        for leaf in range(NODE_COUNT // 2, NODE_COUNT):
            leaf_residuals = np.sort(residuals[nodes == leaf])
            if len(leaf_residuals):
                rank = max(0, int(np.ceil(quantile * len(leaf_residuals) - 1e-12)) - 1)
                values[tree, leaf] = LEARNING_RATE * leaf_residuals[rank]
        residuals = residuals - values[tree][nodes]
    return split_features, thresholds, values


@numba.njit
def _predict_trees(
    samples: np.ndarray, split_features: np.ndarray, thresholds: np.ndarray, values: np.ndarray
) -> np.ndarray:
    predictions = np.zeros(len(samples))
    for tree in range(TREE_COUNT):
        for sample in range(len(samples)):
            node = np.uint64(1)
            for _ in range(TREE_DEPTH):
                is_right = samples[sample, np.uint64(split_features[tree, node])] > thresholds[tree, node]
                node = node + node + np.uint64(is_right)
            predictions[sample] += values[tree, node]
    return predictions


def _round_features(samples: np.ndarray) -> np.ndarray:
    """scikit-learn's trees see features in float32."""
    return np.ascontiguousarray(np.asarray(samples, np.float32), np.float64)


class QuantileBoostingRegressor:
    """The part of `GradientBoostingRegressor`'s interface that Syne Tune uses. It draws from the global generator."""

    def __init__(self, loss: str, alpha: float) -> None:
        assert loss == "quantile"
        self._quantile = float(alpha)

    def fit(self, samples: np.ndarray, targets: np.ndarray) -> "QuantileBoostingRegressor":
        features = _round_features(samples).T.copy()
        self._intercept = float(np.quantile(targets, self._quantile))
        self._trees = _fit_trees(
            features, features.argsort(1), targets - self._intercept, self._quantile, np.random.randint(2**31)
        )
        return self

    def predict(self, samples: np.ndarray) -> np.ndarray:
        return self._intercept + _predict_trees(_round_features(samples), *self._trees)


def assert_matches_sklearn() -> None:
    """Compare predictions on random problems. Ties are random, so the baseline is a second scikit-learn fit."""
    generator, differences = np.random.default_rng(0), []
    for sample_count in (6, 20, 60, 200):
        for quantile in (0.17, 0.5, 0.83):
            samples, queries = generator.random((sample_count, 4)), generator.random((500, 4))
            targets = np.sin(5 * samples[:, 0]) + samples[:, 1] + 0.2 * generator.normal(size=sample_count)
            expected, repeated, actual = (
                regressor(loss="quantile", alpha=quantile).fit(samples, targets).predict(queries)
                for regressor in (GradientBoostingRegressor, GradientBoostingRegressor, QuantileBoostingRegressor)
            )
            differences.append([np.abs(actual - expected).mean(), np.abs(repeated - expected).mean()])
    our_difference, own_difference = np.mean(differences, axis=0)
    print(f"Mean difference from scikit-learn: {our_difference:.4f}; between two of its fits: {own_difference:.4f}")
    assert our_difference < 1.5 * own_difference
