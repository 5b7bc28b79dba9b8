"""Which trials count when rows are compared, and which rows another seed could settle.

These follow the rules of `reports.analysis`, but read the trials directly, without building a study record.
"""

from collections import defaultdict
from collections.abc import Sequence

from reports.schema import TrialState
from search.space.rows import Row, build_exported_recipe
from search.space.schema import Space
from search.study.trial import Trial


def group_ranked_trials_by_row(trials: Sequence[Trial]) -> dict[str, list[Trial]]:
    """Return the trials by row name, in the space's order. If there are confirmation trials, only those count."""
    groups = defaultdict(list)
    for trial in sorted([trial for trial in trials if trial.confirms] or trials, key=lambda trial: trial.row.position):
        groups[trial.row.name].append(trial)
    return groups


def group_trials_of_finished_rows(trials: Sequence[Trial]) -> dict[str, list[Trial]]:
    """Return the contending trials of the rows that finished on all their seeds."""
    return {
        name: group
        for name, group in group_ranked_trials_by_row(trials).items()
        if all(trial.outcome.status is TrialState.FINISHED for trial in group)
    }


def has_failed_trial(trials: Sequence[Trial]) -> bool:
    return any(trial.outcome.status is TrialState.FAILED for trial in trials)


def select_unsettled_rows(space: Space, reference: Row, trials: Sequence[Trial], max_seeds: int) -> list[str]:
    """Return the names of the rows that get one more seed. Call it when all `trials` have ended."""
    from reports.analysis.seed_allocation import RowScores, select_rows_for_next_seed  # SciPy is slow to import.
    from search.study.record_builder import build_row_settings, get_row_conditions, list_varied_keys

    if has_failed_trial(trials):
        return []
    rows, varied_keys = [], list_varied_keys(space, trials)
    for name, group in group_trials_of_finished_rows(trials).items():
        row, outcomes = group[0].row, {trial.recipe.seed: trial.outcome for trial in group}
        settings, conditions = build_row_settings(space, row, varied_keys), get_row_conditions(space, row)
        export = build_exported_recipe(space, row)
        rows.append(RowScores.from_outcomes(name, outcomes, space.objective, settings, export, conditions))
    return select_rows_for_next_seed(
        rows, reference.name, tolerance=space.tolerance, max_seeds=max_seeds, factorial=space.design == "grid"
    )
