"""Error rates on simulated tables. `python -m benchmarks.error_rates` samples 2,000 per case."""

import numpy as np
import pytest
from scipy.stats import binom

from benchmarks.error_rates import get_max_error_rate, simulate_error_rates
from benchmarks.simulated_tables import CASES
from reports.analysis.confidence_intervals import FAMILY_ALPHA

TABLE_COUNT = 300


@pytest.mark.slow
def test_error_rates_are_within_their_limits():
    """Pooled over 2,400 tables, the limits apply unchanged. A single case is allowed its sampling error."""
    rates = {case: simulate_error_rates(noise, TABLE_COUNT, seed) for seed, (case, noise) in enumerate(CASES.items())}
    case_limit = binom.ppf(0.999, TABLE_COUNT, FAMILY_ALPHA) / TABLE_COUNT
    for error_type in rates["plain"]:
        assert np.mean([rates[case][error_type] for case in CASES]) <= get_max_error_rate("plain", error_type), (
            error_type
        )
        assert [case for case in CASES if rates[case][error_type] > case_limit] == [], error_type
    # Intervals that never give a verdict would pass all of the above.
    assert [case for case in CASES if rates[case]["10×3"] <= 0.01] == []


def test_short_simulation_has_low_error_rates():
    assert 0 < max(simulate_error_rates(CASES["plain"], 100).values()) <= 0.1
