"""The surrogate: one multi-fidelity Gaussian process over recipes and fidelity levels.

The covariance is a Matérn 5/2 term, a linear term and a per-training term, each multiplied by a learned correlation
between levels. The output is the negative log of the gap to each level's best score, which resolves the leading
recipes more finely than the poor ones. docs/search.md gives the formulas.

- Posterior, marginal likelihood and its gradient: Rasmussen and Williams, "Gaussian Processes for Machine Learning",
  MIT Press 2006, chapters 2, 4 and 5.
- A product kernel over recipes and fidelities: Swersky, Snoek and Adams, "Multi-Task Bayesian Optimization",
  NeurIPS 2013. Their "Freeze-Thaw Bayesian Optimization", arXiv:1406.3896, pauses and resumes trainings with a GP.
- Learning an output warp through its Jacobian: Snelson, Rasmussen and Ghahramani, "Warped Gaussian Processes",
  NeurIPS 2003.

`scores` is always an array [trainings, levels] with NaN for a missing score, and `points` is [trainings, dimensions].
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from search.schedulers.bayesian.candidates import FINAL_LEVEL, LEVEL_COUNT, LEVEL_FRACTIONS

# Medians of the log-normal hyperpriors, each with a standard deviation of 1 in the log.
PRIOR_LENGTH_SCALE = 0.23  # Multiplied by the square root of the dimension count.
PRIOR_VARIANCES = (0.5, 0.2, 0.1, 0.015)  # Matérn, linear, per-training, noise.
PRIOR_CORRELATION_LENGTH = 3.0  # In log epochs: two scores this far apart have a correlation of 1/e.
# A level's warp scale is this quantile of its gaps, and at least this fraction of the gain after that level.
WARP_GAP_QUANTILE = 0.15
WARP_GAIN_FRACTION = 0.1

# The reference is assumed to be at the 80th percentile: a random recipe's prior mean is this many deviations lower.
REFERENCE_Z_SCORE = 0.8

LEVEL_MEAN_VARIANCE = 4.0  # A nearly flat prior on each level's mean.
MAX_FIT_ITERATIONS = 20
MAX_LOG_DEVIATION = 4  # Of a hyperparameter from its prior median.
# Inference is cubic in the number of scores, so larger sets are subsampled.
MAX_FIT_SCORES = 200
MAX_POSTERIOR_SCORES = 1000

NEW_TRAINING_INDEX = -1  # In place of an index into `scores`.

_IS_STEP_BEFORE_LEVEL = np.tri(LEVEL_COUNT, FINAL_LEVEL, -1)  # [levels, steps]
_IS_STEP_BETWEEN_LEVELS = np.abs(_IS_STEP_BEFORE_LEVEL[:, None] - _IS_STEP_BEFORE_LEVEL)  # [levels, levels, steps]


class Kernel:
    """The hyperparameters and the covariance terms that they define."""

    def __init__(self, log_parameters: np.ndarray) -> None:
        sections = np.split(np.exp(log_parameters), np.cumsum([len(PRIOR_VARIANCES), FINAL_LEVEL, LEVEL_COUNT]))
        variances, self.level_steps, self.warp_scales, self.length_scales = sections
        self.matern_variance, self.linear_variance, self.training_variance, self.noise_variance = variances
        self.level_correlation = np.exp(-_IS_STEP_BETWEEN_LEVELS @ self.level_steps)  # [levels, levels]
        self.training_covariance = self.training_variance * self.level_correlation
        self.prior_std = float(np.sqrt(self.matern_variance + self.linear_variance + self.training_variance))

    def compute_recipe_terms(self, first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return, between two sets of points, the Matérn term, the linear term and the Matérn gradient's factor."""
        distance = np.sqrt(5) * cdist(first / self.length_scales, second / self.length_scales)
        exponential = self.matern_variance * np.exp(-distance)
        first_order = exponential * (1 + distance)
        linear = self.linear_variance * _standardize_points(first) @ _standardize_points(second).T
        return first_order + exponential * distance * distance / 3, linear, first_order * (5 / 3)

    def compute_recipe_covariance(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        matern, linear, _ = self.compute_recipe_terms(first, second)
        return matern + linear

    def compute_curve_covariance(self, points: np.ndarray) -> np.ndarray:
        """Return the prior covariance [points, levels, levels] among each training's own scores."""
        recipe_variance = self.matern_variance + self.linear_variance * np.square(_standardize_points(points)).sum(1)
        diagonal = (self.noise_variance + LEVEL_MEAN_VARIANCE) * np.eye(LEVEL_COUNT)
        return recipe_variance[:, None, None] * self.level_correlation + self.training_covariance + diagonal

    def compute_residual_terms(self, indices: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return, between scores, the per-training term and the sum of the level-mean and noise terms."""
        per_training = (indices[:, None] == indices) * self.training_covariance[levels][:, levels]
        level_means = LEVEL_MEAN_VARIANCE * (levels[:, None] == levels)
        return per_training, level_means + self.noise_variance * np.eye(len(indices))


def fit_kernel(points: np.ndarray, scores: np.ndarray) -> Kernel:
    """Return the MAP hyperparameters. Optimisation starts at the prior, so the result depends only on the arguments."""
    dimension_count = points.shape[1]
    level_steps = np.diff(np.log(LEVEL_FRACTIONS)) / PRIOR_CORRELATION_LENGTH
    length_scales = [PRIOR_LENGTH_SCALE * np.sqrt(dimension_count)] * dimension_count
    log_prior = np.log([*PRIOR_VARIANCES, *level_steps, *_estimate_warp_scales(scores), *length_scales])
    indices, levels = _subsample_scores(scores, MAX_FIT_SCORES)
    if len(indices) < 2:
        return Kernel(log_prior)
    gaps, is_at_level = _get_level_maxima(scores)[levels] - scores[indices, levels], np.eye(LEVEL_COUNT)[levels]
    used_indices, indices = np.unique(indices, return_inverse=True)
    points = points[used_indices]
    inputs = points[indices]
    # The best score's gap is 0 by construction, which would let the warp's Jacobian grow without bound as its scale
    # shrinks. In the Jacobian it is replaced by the level's smallest positive gap.
    min_gaps = np.where((gaps > 0)[:, None] & (is_at_level > 0), gaps[:, None], np.inf).min(0)
    floored_gaps = np.maximum(gaps, np.nan_to_num(min_gaps, posinf=0)[levels])

    def compute_loss(log_offsets: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the negative log posterior and its gradient."""
        kernel = Kernel(log_prior + log_offsets)
        correlation, warp_scales = kernel.level_correlation[levels][:, levels], kernel.warp_scales[levels]
        terms = kernel.compute_recipe_terms(points, points)
        matern, linear, slope = (term[indices][:, indices] * correlation for term in terms)
        per_training, remainder = kernel.compute_residual_terms(indices, levels)
        inverse_factor = _invert_cholesky_factor(matern + linear + per_training + remainder)
        precision, targets = inverse_factor.T @ inverse_factor, -np.log1p(gaps / warp_scales)
        alpha = precision @ targets
        covariance_gradient = (precision - np.outer(alpha, alpha)) / 2
        matern, linear, per_training, slope = (
            covariance_gradient * term for term in (matern, linear, per_training, slope)
        )
        by_level_pair = is_at_level.T @ (matern + linear + per_training) @ is_at_level
        gradient = np.concatenate(
            [
                [matern.sum(), linear.sum(), per_training.sum(), kernel.noise_variance * covariance_gradient.trace()],
                -kernel.level_steps * np.einsum("ab,abs->s", by_level_pair, _IS_STEP_BETWEEN_LEVELS),
                (alpha * gaps / (gaps + warp_scales) + warp_scales / (floored_gaps + warp_scales)) @ is_at_level,
                2 * (slope.sum(1) @ (inputs * inputs) - (slope @ inputs * inputs).sum(0)) / kernel.length_scales**2,
            ]
        )
        loss = targets @ alpha / 2 - np.log(inverse_factor.diagonal()).sum() + np.log(floored_gaps + warp_scales).sum()
        return loss + log_offsets @ log_offsets / 2, gradient + log_offsets

    bounds = [(-MAX_LOG_DEVIATION, MAX_LOG_DEVIATION)] * len(log_prior)
    options = {"maxiter": MAX_FIT_ITERATIONS}
    return Kernel(
        log_prior + minimize(compute_loss, np.zeros(len(log_prior)), jac=True, bounds=bounds, options=options).x
    )


@dataclass(frozen=True)
class Forecast:
    """The posterior of the final score, in warped units."""

    mean: np.ndarray  # [candidates]
    std: np.ndarray  # [candidates]
    update_std: np.ndarray  # [candidates, levels]: of the change in `mean` from observing the score at a level.


class GaussianProcess:
    """The posterior. `is_pending` marks the scores of running segments: they reduce variances and change no mean.

    A candidate is identified by its point and its index in `scores`. Index 0 is the reference.
    """

    def __init__(self, kernel: Kernel, points: np.ndarray, scores: np.ndarray, is_pending: np.ndarray) -> None:
        self.kernel, self.points, self._level_maxima = kernel, points, _get_level_maxima(scores)
        indices, levels = _subsample_scores(scores, MAX_POSTERIOR_SCORES)
        residuals = (self.warp_scores(scores) - self._compute_prior_mean(points))[indices, levels]
        observed_count = len(residuals)
        self._indices, self._levels = indices, levels = np.concatenate([(indices, levels), np.nonzero(is_pending)], 1)
        per_training, remainder = kernel.compute_residual_terms(indices, levels)
        # In a large search, most trainings have no score in the subsample.
        used_indices, self._point_rows = np.unique(indices, return_inverse=True)
        self._used_points, rows = points[used_indices], self._point_rows
        recipe_covariance = kernel.compute_recipe_covariance(self._used_points, self._used_points)[rows][:, rows]
        covariance = recipe_covariance * kernel.level_correlation[levels][:, levels] + per_training + remainder
        self._inverse_factor = _invert_cholesky_factor(covariance)
        whitened = self._inverse_factor[:observed_count, :observed_count] @ residuals
        self._whitened_residuals = np.r_[whitened, np.zeros(len(indices) - observed_count)]

    def warp_scores(self, scores: np.ndarray) -> np.ndarray:
        gaps = self._level_maxima - scores
        return -np.sign(gaps) * np.log1p(np.abs(gaps) / self.kernel.warp_scales)

    def unwarp_final_scores(self, warped: np.ndarray) -> np.ndarray:
        """Return final scores in their own units. Above the best score, gains saturate at the warp scale."""
        return self._level_maxima[FINAL_LEVEL] - self.kernel.warp_scales[FINAL_LEVEL] * np.expm1(-warped)

    def predict_final(self, points: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the standard deviation of the warped final score."""
        cross = self._compute_whitened_covariance(points, indices, np.array([FINAL_LEVEL]))[:, 0]
        variance = self.kernel.compute_curve_covariance(points)[:, FINAL_LEVEL, FINAL_LEVEL] - np.square(cross).sum(1)
        mean = self._compute_prior_mean(points)[:, FINAL_LEVEL] + cross @ self._whitened_residuals
        return mean, np.sqrt(np.maximum(variance, self.kernel.noise_variance))

    def compute_forecast(self, points: np.ndarray, indices: np.ndarray, prefix_scores: np.ndarray) -> Forecast:
        """Also condition each candidate on its `prefix_scores`: those of stored prefixes, which `scores` lacks."""
        cross = self._compute_whitened_covariance(points, indices, np.arange(LEVEL_COUNT))
        mean = self._compute_prior_mean(points) + cross @ self._whitened_residuals
        covariance = self.kernel.compute_curve_covariance(points) - cross @ cross.transpose(0, 2, 1)
        for level, warped in enumerate(self.warp_scores(prefix_scores).T[:FINAL_LEVEL]):
            if (is_observed := ~np.isnan(warped)).any():
                kalman_gain = covariance[is_observed, level] / covariance[is_observed, level, level, None]
                mean[is_observed] += kalman_gain * (warped - mean[:, level])[is_observed, None]
                covariance[is_observed] -= kalman_gain[:, :, None] * covariance[is_observed, level][:, None]
        std = np.sqrt(np.maximum(np.einsum("cll->cl", covariance), self.kernel.noise_variance))
        return Forecast(mean[:, FINAL_LEVEL], std[:, FINAL_LEVEL], np.abs(covariance[:, FINAL_LEVEL]) / std)

    def _compute_prior_mean(self, points: np.ndarray) -> np.ndarray:
        """Return the prior mean [points, levels], which decreases with the squared distance from the reference."""
        distance = 6 * np.square(points - self.points[0]).mean(1)  # Its expectation is 1 for two uniform points.
        kernel = self.kernel
        return -REFERENCE_Z_SCORE * kernel.prior_std * distance[:, None] * kernel.level_correlation[FINAL_LEVEL]

    def _compute_whitened_covariance(self, points: np.ndarray, indices: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Return the whitened covariance [points, levels, observations] with the observed and pending scores."""
        kernel = self.kernel
        recipe_covariance = kernel.compute_recipe_covariance(points, self._used_points)[:, None, self._point_rows]
        cross = recipe_covariance * kernel.level_correlation[levels][:, self._levels]
        cross += (indices[:, None, None] == self._indices) * kernel.training_covariance[levels][:, self._levels]
        cross += LEVEL_MEAN_VARIANCE * (levels[:, None] == self._levels)
        return (cross.reshape(-1, len(self._indices)) @ self._inverse_factor.T).reshape(cross.shape)


def _standardize_points(points: np.ndarray) -> np.ndarray:
    """Centre and scale so that a uniform point of the unit cube has an expected squared norm of 1."""
    return (points - 0.5) * np.sqrt(12 / points.shape[1])


def _invert_cholesky_factor(covariance: np.ndarray) -> np.ndarray:
    return lapack.dtrtri(np.linalg.cholesky(covariance), lower=True)[0]


def _get_level_maxima(scores: np.ndarray) -> np.ndarray:
    return np.fmax.reduce(scores, axis=0, initial=np.nan)


def _estimate_warp_scales(scores: np.ndarray) -> np.ndarray:
    """Return the prior median of each level's warp scale, interpolated for levels with fewer than two gaps."""
    maxima = _get_level_maxima(scores)
    gaps = [column[column > 0] for column in (maxima - scores).T]
    levels = [level for level in range(LEVEL_COUNT) if len(gaps[level]) >= 2]
    if not levels:
        return np.full(LEVEL_COUNT, np.concatenate(gaps).max(initial=0) or 1.0)
    scales = np.interp(range(LEVEL_COUNT), levels, [np.quantile(gaps[level], WARP_GAP_QUANTILE) for level in levels])
    return np.fmax(scales, WARP_GAIN_FRACTION * (np.nanmax(maxima) - maxima))


def _subsample_scores(scores: np.ndarray, max_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and levels of about `max_count` scores at most.

    Half come from the trainings that reached the highest levels, and half from an even sample of the others.
    """
    is_selected = ~np.isnan(scores)
    if is_selected.sum() > max_count:
        order = np.lexsort(np.where(is_selected, -scores, np.inf).T)
        others = order[is_selected[order].sum(1).cumsum() > max_count / 2]
        sample_size = int(len(others) * max_count / 2 / is_selected[others].sum())
        is_selected[np.delete(others, np.linspace(0, len(others) - 1, sample_size).astype(int))] = False
    indices, levels = np.nonzero(is_selected)
    return indices, levels
