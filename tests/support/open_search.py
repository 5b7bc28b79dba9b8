"""Open searches on synthetic score curves, through the real plan, store and worker."""

import math

from tests.support.commands import write_file
from tests.support.driver import plan_run

LR_RANGE = "lr: {low: 1e-5, high: 1e-2, log: true}"
LR_AND_MILESTONE_RANGES = f"{LR_RANGE}, milestones: [{{low: 5, high: 12}}, {{low: 15, high: 25}}]"
SINGLE_FINALIST = "{top: 1, seeds: 3}"


def write_space(budget="trials: 6", vary=LR_AND_MILESTONE_RANGES, confirm="{top: 0}", extra_lines=""):
    text = f"design: optimize\nbase: {{epochs: 30, milestones: [10, 20]}}\nvary: {{{vary}}}\nbudget: {{{budget}}}\n"
    return write_file("open.yaml", text + extra_lines + (f"confirm: {confirm}" if confirm else ""))


def compute_score_with_lr_optimum(recipe, epoch):
    """The best `lr` is 1e-3."""
    return 60 - 8 * abs(math.log10(recipe.lr) + 3) + 4 * sum(epoch > decay for decay in recipe.decay_epochs)


def run_search(*arguments, slots=1, curve=compute_score_with_lr_optimum):
    return plan_run(*arguments, curve=curve).run_jobs(slots)


def summarize_trials(run):
    return [(trial.row.name, trial.recipe.seed, trial.outcome.status, trial.outcome.epoch) for trial in run.trials]
