"""What an open search proposes: samplers, conditional spaces, enqueued recipes, coverage and duplicates."""

import contextlib
import itertools
import math
import random

import optuna
import pytest

from mdfe.errors import InputError
from reports.schema import TrialState
from tests.support.driver import SimulatedKill, plan_run
from tests.support.open_search import LR_RANGE, run_search, summarize_trials, write_space

CONDITIONAL_RANGES = (
    "optimizer: {sgd: {lr: {low: 1e-3, high: 1e-1, log: true}}, adam: {lr: {low: 1e-4, high: 1e-3, log: true}}}, "
    "erasing: {low: 0.2, high: 0.8, step: 0.1}, "
    "size: {small: {image_size: 32, padding: 2}, large: {image_size: 48, padding: 4}}"
)
SAMPLER_CLASSES = {"tpe": "TPESampler", "qmc": "QMCSampler", "random": "RandomSampler", "gp": "GPSampler"}


def compute_optimizer_score(recipe, epoch):
    """SGD is better than Adam, but only with a rate 30 times that of the reference."""
    best_rate, best_score = (1e-2, 62) if recipe.optimizer == "sgd" else (3.5e-4, 55)
    return (best_score - 8 * abs(math.log10(recipe.lr / best_rate))) * epoch / recipe.epochs


def compute_width_score(recipe, epoch):
    return (60 + 5 * math.log2(recipe.width) - 8 * abs(math.log10(recipe.lr) + 3)) * epoch / recipe.epochs


@pytest.mark.parametrize("seed", range(3))
def test_every_choice_is_tried_among_the_first_trials(seed):
    vary = "lr: {low: 1e-4, high: 1e-1, log: true}, optimizer: [sgd, adam, adamw], r: [2, 4, 8, 16]"
    run = run_search(write_space("trials: 3", vary), f"--set=seed={seed}", curve=compute_optimizer_score)
    recipes = [trial.recipe for trial in run.trials[:6]]
    assert {recipe.optimizer for recipe in recipes} == {"sgd", "adam", "adamw"}
    assert {recipe.r for recipe in recipes} == {2, 4, 8, 16}


def test_a_choice_counts_as_tried_only_where_it_has_an_effect():
    run = run_search(write_space("trials: 3", f"{LR_RANGE}, attention: [none, nla], r: [2, 4, 8]"))
    assert {trial.recipe.r for trial in run.trials[:4] if trial.recipe.attention == "nla"} == {2, 4, 8}


def test_recipes_that_the_surrogate_cannot_distinguish_are_skipped():
    def compute_score(recipe, epoch):
        return 20 - 10 * math.log10(recipe.lr)  # Best at the lower bound, to which many proposals are clipped.

    run = run_search(write_space("trials: 10", "lr: {low: 1e-4, high: 1e-2, log: true}"), curve=compute_score)
    rates = sorted(trial.recipe.lr for trial in run.trials)
    assert rates[0] < 1.1e-4
    assert min(higher / lower for lower, higher in itertools.pairwise(rates)) > 1.05


def test_a_conditional_search_stays_in_each_branch_and_finds_the_better_one():
    run = run_search(write_space("trials: 8", CONDITIONAL_RANGES), curve=compute_optimizer_score)
    recipes = [trial.recipe for trial in run.trials[1:]]
    assert all(
        1e-3 <= recipe.lr <= 1e-1 if recipe.optimizer == "sgd" else 1e-4 <= recipe.lr <= 1e-3 for recipe in recipes
    )
    assert {recipe.erasing for recipe in recipes} <= {0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8}
    assert {(recipe.image_size, recipe.padding) for recipe in recipes} == {(32, 2), (48, 4)}
    finished = [trial for trial in run.trials if trial.outcome.status is TrialState.FINISHED]
    assert max(trial.outcome.scores["mAP"] for trial in finished) > 59
    predictions = run.study.create_record().expected
    assert set(predictions) == {"optimizer", "lr (optimizer=sgd)", "lr (optimizer=adam)", "erasing", "size"}


def test_enqueued_recipes_start_first_and_omitted_keys_have_the_references_values():
    enqueue = "enqueue: [{optimizer: sgd, lr: 0.012345}, {size: large}]\n"
    run = run_search(write_space("trials: 3", CONDITIONAL_RANGES, extra_lines=enqueue), curve=compute_optimizer_score)
    values = [(trial.recipe.optimizer, trial.recipe.lr, trial.recipe.image_size) for trial in run.trials[:3]]
    assert values == [("adam", 3.5e-4, 32), ("sgd", 0.012345, 32), ("adam", 3.5e-4, 48)]


def test_an_open_search_refuses_recipes_without_epochs():
    with pytest.raises(InputError, match="epochs"):
        plan_run(write_space(vary="epochs: [0, 30]"))


@pytest.mark.parametrize("sampler", [None, "tpe", "qmc", "random", pytest.param("gp", marks=pytest.mark.slow)])
def test_the_selected_sampler_proposes_the_recipes(sampler, monkeypatch):
    sampler_names, ask = set(), optuna.Study.ask

    def record_sampler(study, *arguments):
        sampler_names.add(type(study.sampler).__name__)
        return ask(study, *arguments)

    monkeypatch.setattr(optuna.Study, "ask", record_sampler)
    run_search(write_space("trials: 3", LR_RANGE, extra_lines=f"sampler: {sampler}\n" if sampler else ""))
    # QMC also replaces proposals that are all duplicates.
    expected = {SAMPLER_CLASSES[sampler]} if sampler else {"TPESampler", "QMCSampler"}
    assert expected <= sampler_names <= expected | {"QMCSampler"}


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [None, *SAMPLER_CLASSES])
@pytest.mark.parametrize(
    ("vary", "objective", "curve"),
    [
        (CONDITIONAL_RANGES, "mAP", compute_optimizer_score),
        (f"{LR_RANGE}, width: [0.0625, 0.125, 0.25]", "[mAP, flops]", compute_width_score),
    ],
    ids=["conditional", "two objectives"],
)
def test_a_search_killed_at_random_points_equals_an_uninterrupted_one(sampler, vary, objective, curve):
    extra_lines = f"objective: {objective}\n" + (f"sampler: {sampler}\n" if sampler else "")
    path, generator, kill_count = write_space("trials: 4", vary, extra_lines=extra_lines), random.Random(0), 0
    uninterrupted = run_search(path, "--output", "uninterrupted", curve=curve)
    while (resumed := plan_run(path, curve=curve)).controller.has_work:
        with contextlib.suppress(SimulatedKill):
            resumed.run_jobs(kill_after=generator.randint(3, 9))
        kill_count += 1
    assert kill_count > 2
    assert len(uninterrupted.trials) > 5  # Model-based samplers propose at random until then.
    assert summarize_trials(resumed) == summarize_trials(uninterrupted)
