"""Critical values that control the family-wise error rate over several comparisons and interim analyses.

scipy evaluates Dunnett's distribution only by Monte Carlo integration, which is slow and would make verdicts
non-deterministic, so it is integrated on a grid here.

References:
    Dunnett (1955). A multiple comparison procedure for comparing several treatments with a control. JASA 50.
    Pocock (1977). Group sequential methods in the design and analysis of clinical trials. Biometrika 64.
    Armitage, McPherson and Rowe (1969). Repeated significance tests on accumulating data. JRSS A 132.
"""

import functools

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtr

from reports.schema import MIN_VERDICT_SEEDS

# The log quantile is nearly linear in 1 / degrees of freedom, so it is computed at these points and interpolated.
_DEGREES_OF_FREEDOM_GRID = np.array([1000, 60, 30, 20, 14, 10, 8, 6, 5, 4, 3.5, 3, 2.5, 2.25, 2])
# Pocock's boundary assumes a known variance. A variance that is pooled over few rows changes between analyses, which
# inflates the error rate. Reducing alpha by this fraction over the comparison count compensates in simulation.
_ALPHA_RESERVE = 0.3


def compute_dunnett_quantile(comparison_count: int, degrees_of_freedom: np.ndarray, alpha: float) -> np.ndarray:
    """Return q with P(max |t| > q) = `alpha`, for `comparison_count` t statistics against one control."""
    log_quantiles = _tabulate_dunnett_log_quantiles(comparison_count, alpha)
    return np.exp(np.interp(1 / degrees_of_freedom, 1 / _DEGREES_OF_FREEDOM_GRID, log_quantiles))


@functools.cache
def _tabulate_dunnett_log_quantiles(comparison_count: int, alpha: float) -> np.ndarray:
    # Conditional on the control's error the comparisons are independent, so a known variance needs one integral.
    control_errors, bounds = np.linspace(-8, 8, 129), np.linspace(0, 8, 1601)
    half_widths = np.sqrt(2) * bounds[:, None]
    coverage = ndtr(control_errors + half_widths) - ndtr(control_errors - half_widths)
    exceedance = np.average(1 - coverage**comparison_count, axis=1, weights=np.exp(-(control_errors**2) / 2))

    def solve_dunnett_quantile(degrees_of_freedom: float) -> float:
        # The second integral is over log(estimated standard error / true standard error).
        log_ratios = np.linspace(-16, 5, 421) / np.sqrt(degrees_of_freedom)
        ratios = np.exp(log_ratios)
        density = np.exp(degrees_of_freedom * (log_ratios - np.expm1(2 * log_ratios) / 2))
        return brentq(
            lambda quantile: np.average(np.interp(quantile * ratios, bounds, exceedance), weights=density) - alpha,
            0.1,
            1e5,
        )

    return np.log([solve_dunnett_quantile(degrees_of_freedom) for degrees_of_freedom in _DEGREES_OF_FREEDOM_GRID])


@functools.cache
def compute_pocock_alpha(alpha: float, comparison_count: int, max_seeds: int | None) -> float:
    """Return the level per analysis that spends `alpha` over the analyses at `MIN_VERDICT_SEEDS` to `max_seeds`."""
    if not max_seeds or max_seeds <= MIN_VERDICT_SEEDS:
        return alpha
    boundary = brentq(
        lambda boundary: _compute_boundary_crossing_probability(boundary, max_seeds) - alpha / comparison_count,
        0.5,
        8,
        xtol=1e-4,
    )
    return float(2 * ndtr(-boundary) * comparison_count * (1 - _ALPHA_RESERVE / comparison_count))


def _compute_boundary_crossing_probability(boundary: float, max_seeds: int) -> float:
    """Return the probability that the running mean's |z| exceeds `boundary` at any analysis (Armitage's recursion)."""
    edges = np.linspace(-boundary, boundary, 201)
    centres, mass = (edges[1:] + edges[:-1]) / 2, np.diff(ndtr(edges))
    probability = 2 * ndtr(-boundary)
    for seed_count in range(MIN_VERDICT_SEEDS, max_seeds):
        transition_cdf = ndtr(edges * np.sqrt(seed_count + 1) - centres[:, None] * np.sqrt(seed_count))
        probability += 2 * mass @ transition_cdf[:, 0]
        mass = mass @ np.diff(transition_cdf)
    return float(probability)
