"""The acquisition function: expected improvement of the final result per epoch, with one step of lookahead.

- Expected improvement: Jones, Schonlau and Welch, "Efficient Global Optimization of Expensive Black-Box Functions",
  J. Global Optimization 1998.
- Dividing it by the cost: Snoek, Larochelle and Adams, "Practical Bayesian Optimization of Machine Learning
  Algorithms", NeurIPS 2012.
- Expected hypervolume improvement: Emmerich, Giannakoglou and Naujoks, "Single- and Multiobjective Evolutionary
  Optimization Assisted by Gaussian Random Field Metamodels", IEEE Trans. Evolutionary Computation 2006.

docs/search.md gives the formulas. All scores here are in the surrogate's warped units.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.special import ndtr, ndtri

from search.schedulers.bayesian.gaussian_process import Forecast

# A quadrature of the standard normal, from the upper tail down. The bins are narrowest in that tail, which holds most
# of an unpromising candidate's expected improvement.
_TAIL_PROBABILITIES = np.linspace(0, 1, 17) ** 3
_NODES = -ndtri((_TAIL_PROBABILITIES[1:] + _TAIL_PROBABILITIES[:-1]) / 2)
_WEIGHTS = np.diff(_TAIL_PROBABILITIES)


class Improvement(Protocol):
    def compute_expectation(self, mean: np.ndarray, std: np.ndarray, inference_costs: np.ndarray) -> np.ndarray:
        """Return the expected improvement for normally distributed final scores. The arguments are broadcast."""


@dataclass(frozen=True)
class ScoreImprovement:
    threshold: float

    def compute_expectation(self, mean: np.ndarray, std: np.ndarray, inference_costs: np.ndarray) -> np.ndarray:
        z_score = (mean - self.threshold) / std
        return std * (z_score * ndtr(z_score) + np.exp(-z_score * z_score / 2) / np.sqrt(2 * np.pi))


@dataclass(frozen=True)
class HypervolumeImprovement:
    """The area that a candidate of known inference cost adds to the Pareto front, in unwarped scores.

    The front is a step function: `thresholds[i]` is the score to beat for costs from `edges[i]` to `edges[i + 1]`.
    """

    edges: np.ndarray
    thresholds: np.ndarray

    def compute_expectation(self, mean: np.ndarray, std: np.ndarray, inference_costs: np.ndarray) -> np.ndarray:
        # Not one expression: mypy does not finish resolving NumPy's overloads if these calls are nested.
        lower_edges: np.ndarray = np.maximum(self.edges[:-1], inference_costs[..., None])
        widths: np.ndarray = (self.edges[1:] - lower_edges).clip(min=0)
        mean, std = mean[..., None], std[..., None]
        z_score = (mean - self.thresholds) / std
        # An unwarped score is a constant minus a multiple of exp(-warped score), which is log-normal.
        heights = np.exp(-self.thresholds) * ndtr(z_score) - np.exp(std * std / 2 - mean) * ndtr(z_score - std)
        return (widths * heights).sum(-1) / self.edges[-1]


def compute_improvement_per_epoch(
    forecast: Forecast, improvement: Improvement, inference_costs: np.ndarray, level_epochs: np.ndarray
) -> np.ndarray:
    """Return the acquisition value [candidates, levels] of training to a level and continuing only above a cutoff.

    The cutoff on the score at that level is the one that maximises the value. `level_epochs` are the epochs needed to
    reach each level; they and the result are NaN for the levels that a candidate has passed or skips.
    """
    std = forecast.std[:, None]
    update_std = np.minimum(forecast.update_std, 0.999 * std)
    updated_means = forecast.mean[:, None, None] + update_std[..., None] * _NODES
    residual_std = np.sqrt(std**2 - update_std**2)[..., None]
    expectations = improvement.compute_expectation(updated_means, residual_std, inference_costs[:, None, None])
    continuation_epochs = (level_epochs[:, -1:] - level_epochs)[..., None]
    expected_epochs = level_epochs[..., None] + _TAIL_PROBABILITIES[1:] * continuation_epochs
    return ((expectations * _WEIGHTS).cumsum(2) / np.maximum(expected_epochs, 0.5)).max(2)
