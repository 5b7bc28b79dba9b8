import contextlib
from collections import Counter

import pytest

from mdfe.errors import InputError
from search.execution.planning import print_and_summarize_plan
from tests.support.commands import write_file
from tests.support.driver import SimulatedKill, plan_run

SPACE = "base: {epochs: 2}\nrows: {clear: {r: 2}, close: {r: 4}}\nseeds: {auto: 6}\n"
EXPECTED_SEED_COUNTS = {"reference": 6, "clear": 3, "close": 6}


def compute_noisy_score(recipe, epoch):
    return 60 + {2: 40, 4: 1.5, 8: 0}[recipe.r] + (-1) ** recipe.seed * {2: 0.1, 4: 1, 8: 0}[recipe.r]


def count_seeds_by_row(run):
    return Counter(trial.row.name for trial in run.trials)


def test_only_the_reference_and_unsettled_rows_get_more_seeds():
    run = plan_run(write_file("a.yaml", SPACE), curve=compute_noisy_score)
    estimate = print_and_summarize_plan(run.request, run.controller)
    assert (estimate["epochs_to_train_least"], estimate["epochs_to_train"]) == (18, 36)
    assert count_seeds_by_row(run.run_jobs(2)) == EXPECTED_SEED_COUNTS
    rerun = plan_run("a.yaml")
    assert (rerun.controller.has_work, rerun.study.is_complete) == (False, True)
    assert count_seeds_by_row(rerun) == EXPECTED_SEED_COUNTS


def test_an_interrupted_study_resumes_with_the_same_seeds():
    path = write_file("a.yaml", SPACE)
    while (run := plan_run(path, curve=compute_noisy_score)).controller.has_work:
        with contextlib.suppress(SimulatedKill):
            run.run_jobs(kill_after=2)
    assert count_seeds_by_row(run) == EXPECTED_SEED_COUNTS


@pytest.mark.parametrize("budget", ["trials: 12", "epochs: 24", "gpu_hours: 0.24"])
def test_the_budget_is_never_exceeded(budget):
    run = plan_run(write_file("a.yaml", f"{SPACE}budget: {{{budget}}}"), curve=compute_noisy_score).run_jobs()
    assert run.controller.epochs_trained == 22
    assert "budget is spent" in run.study.scheduler.list_notes()[-1]


def test_a_budget_below_the_initial_seeds_is_refused():
    with pytest.raises(InputError, match="first 3 seeds alone take 18 epochs"):
        plan_run(write_file("a.yaml", f"{SPACE}budget: {{epochs: 17}}"))
