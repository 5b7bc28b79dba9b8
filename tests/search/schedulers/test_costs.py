"""`constraints`, and a cost as the second objective."""

import math

import numpy as np
import pytest

from mdfe.errors import InputError
from reports.schema import TrialState
from search.execution.planning import print_and_summarize_plan
from search.schedulers.bayesian.acquisition import HypervolumeImprovement
from tests.support.commands import write_file
from tests.support.driver import plan_run
from tests.support.open_search import LR_RANGE, run_search, write_space

WIDTHS = "width: [0.0625, 0.125, 0.25]"
PARAMETER_LIMIT = "constraints: {parameters: 1e6}\n"  # The widths have about 0.1, 0.4 and 1.6 million.


def compute_score(recipe, epoch):
    return (70 + 5 * math.log2(recipe.width) - 8 * abs(math.log10(recipe.lr) + 3)) * epoch / recipe.epochs


def test_a_grid_omits_the_rows_that_break_a_constraint_and_the_plan_counts_them(capsys):
    run = plan_run(write_file("grid.yaml", f"vary: {{{WIDTHS}, r: [4, 8]}}\n{PARAMETER_LIMIT}"), curve=compute_score)
    assert sorted(trial.recipe.width for trial in run.trials) == [0.0625, 0.0625, 0.125, 0.125]
    assert print_and_summarize_plan(run.request, run.controller)["recipes_excluded"] == 2
    assert "2 of 6 recipes break a constraint" in "".join(capsys.readouterr())


def test_an_open_search_never_trains_a_recipe_that_breaks_a_constraint(capsys):
    run = plan_run(write_space("trials: 3", f"{LR_RANGE}, {WIDTHS}", extra_lines=PARAMETER_LIMIT), curve=compute_score)
    assert 18 <= print_and_summarize_plan(run.request, run.controller)["recipes_excluded"] <= 24
    assert "sampled recipes break a constraint" in "".join(capsys.readouterr())
    assert {trial.recipe.width for trial in run.run_jobs().trials} == {0.0625, 0.125}


def test_a_constraint_that_is_added_later_excludes_the_trials_that_break_it():
    first = run_search(write_space("trials: 3", f"{LR_RANGE}, {WIDTHS}"), curve=compute_score)
    assert 0.25 in {trial.recipe.width for trial in first.trials}
    second = run_search(
        write_space("trials: 4", f"{LR_RANGE}, {WIDTHS}", extra_lines=PARAMETER_LIMIT), curve=compute_score
    )
    assert {trial.recipe.width for trial in second.trials} == {0.0625, 0.125}
    assert 0 < second.controller.epochs_trained <= 120 - first.controller.epochs_trained


@pytest.mark.parametrize(
    ("line", "prefix"), [("reference: {width: 0.25}", "reference"), ("enqueue: [{width: 0.25}]", "enqueue, entry 1")]
)
def test_an_explicit_recipe_that_breaks_a_constraint_is_refused(line, prefix):
    with pytest.raises(InputError, match=f"{prefix}: .* parameters, above the limit of 1,000,000"):
        plan_run(write_space(vary=WIDTHS, extra_lines=f"{PARAMETER_LIMIT}{line}\n"))


def test_two_objectives_pause_trials_and_confirm_the_best_recipe_of_each_cost():
    path = write_space("trials: 12", f"{LR_RANGE}, {WIDTHS}", "{top: 3, seeds: 1}", "objective: [mAP, flops]\n")
    trials = run_search(path, curve=compute_score).trials
    finalists = [trial.recipe for trial in trials if trial.confirms and trial.row.name != "reference"]
    assert sorted(recipe.width for recipe in finalists) == [0.0625, 0.125, 0.25]
    for trial in trials:
        if trial.outcome.status is TrialState.FINISHED:
            (finalist,) = (recipe for recipe in finalists if recipe.width == trial.recipe.width)
            assert compute_score(finalist, 30) >= trial.outcome.scores["mAP"]
    assert sum(trial.outcome.status is TrialState.PAUSED for trial in trials) >= 3


def test_expected_hypervolume_improvement_matches_a_monte_carlo_estimate():
    improvement = HypervolumeImprovement(edges=np.array([0, 2, 6, 10.0]), thresholds=np.array([-2, -1, 0.0]))
    unwarped = -np.exp(-np.random.default_rng(0).normal(-0.8, 0.7, 200_000))
    # A cost of 3 competes with the second threshold up to a cost of 6, and with the third from there.
    areas = 3 * np.maximum(unwarped + math.e, 0) + 4 * np.maximum(unwarped + 1, 0)
    actual = improvement.compute_expectation(np.array([-0.8]), np.array([0.7]), np.array([3.0]))
    assert actual == pytest.approx([areas.mean() / 10], rel=0.01)
