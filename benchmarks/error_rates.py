"""The error rates of the product's statistics on simulated tables. Exits with 1 if a rate exceeds its limit."""

import argparse
import sys
from collections import defaultdict

import numpy as np

from benchmarks.simulated_tables import CASES, NoiseModel, create_square_design
from reports.analysis.confidence_intervals import ScoreTable
from reports.schema import DEFAULT_MAX_SEEDS, DEFAULT_TOLERANCE

DESIGN = create_square_design(outside_reference=True)


def get_max_error_rate(case: str, error_type: str) -> float:
    """Return the highest acceptable rate of `error_type` in `case`, over 2,000 tables."""
    if error_type == "false equal":
        return 0.05
    return 0.08 if case == "one unstable row" and not error_type.startswith("best excluded") else 0.06


def has_significant_row(table: ScoreTable) -> bool:
    return bool(table.compare_with_control(0).is_significant().any())


def has_significant_effect(table: ScoreTable) -> bool:
    return any(intervals.is_significant().any() for intervals in DESIGN.estimate_effects(table).values())


def simulate_errors(noise: NoiseModel, random: np.random.Generator) -> dict[str, bool]:
    """Sample one table of each shape, and return whether each type of error occurred."""
    ten_rows, five_rows, two_rows = (noise.sample_scores(random, np.zeros(n), DEFAULT_MAX_SEEDS) for n in (10, 5, 2))
    errors = {}
    for scores, seed_count in (two_rows, 3), (five_rows, 3), (five_rows, 5), (ten_rows, 3):
        table = scores.to_score_table(seed_count)
        errors[f"{table.row_count}×{seed_count}"] = has_significant_row(table)
    errors["effects"] = has_significant_effect(table)
    errors["interaction"] = bool(DESIGN.find_interactions(table))
    # The worst case for the candidate set is a true best with a negligible lead: the first row, or the last.
    is_candidate = table.find_rows_not_worse_than_leader(int(ten_rows.score_sums[:, :3].sum((1, 2)).argmax()))
    errors["best excluded, first"], errors["best excluded, last"] = not is_candidate[0], not is_candidate[-1]
    errors["auto 2"] = any(map(has_significant_row, two_rows.simulate_interim_analyses(DEFAULT_MAX_SEEDS)))
    interim_tables = list(ten_rows.simulate_interim_analyses(DEFAULT_MAX_SEEDS, DESIGN))
    errors["auto 10"] = any(map(has_significant_row, interim_tables))
    errors["auto effects"] = any(map(has_significant_effect, interim_tables))
    leader_index = int(np.insert(interim_tables[-1].compare_with_control(0).mean, 0, 0).argmax())
    errors["best excluded, auto"] = not interim_tables[-1].find_rows_not_worse_than_leader(leader_index)[-1]
    # The worst case for `equal` is a true difference of exactly the tolerance.
    scores = noise.sample_scores(random, np.array([0, DEFAULT_TOLERANCE, -DEFAULT_TOLERANCE]), DEFAULT_MAX_SEEDS)
    errors["false equal"] = any(
        table.compare_with_control(0).is_equivalent().any()
        for table in scores.simulate_interim_analyses(DEFAULT_MAX_SEEDS)
    )
    return errors


def simulate_error_rates(noise: NoiseModel, table_count: int, seed: int = 1) -> dict[str, float]:
    """Return the fraction of tables with each type of error."""
    random = np.random.default_rng(seed)
    error_counts: dict[str, int] = defaultdict(int)
    for _ in range(table_count):
        for error_type, has_occurred in simulate_errors(noise, random).items():
            error_counts[error_type] += has_occurred
    return {error_type: count / table_count for error_type, count in error_counts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=int, default=2000, help="tables per case")
    table_count, violations = parser.parse_args().tables, []
    for case, noise in CASES.items():
        rates = simulate_error_rates(noise, table_count)
        print(f"{case}:", "; ".join(f"{name} {rate:.1%}" for name, rate in rates.items()), flush=True)
        violations += [f"{case}: {name}" for name, rate in rates.items() if rate > get_max_error_rate(case, name)]
    if violations:
        sys.exit(f"Error rates above their limit: {'; '.join(violations)}")


if __name__ == "__main__":
    main()
