import contextlib
import math
import random
from pathlib import Path

import pytest
import torch

from mdfe.errors import InputError
from mdfe.io.tensor_file import deserialize_tensors
from mdfe.training.session import DivergenceError
from reports.analysis.ranking import analyze_study
from reports.rendering.recipe_export import build_exported_recipe
from reports.schema import TrialState
from search.execution.model_costs import estimate_checkpoint_bytes
from search.execution.planning import print_and_summarize_plan
from search.storage.garbage_collection import classify_checkpoints
from tests.support.commands import write_file
from tests.support.driver import SimulatedKill, plan_run
from tests.support.open_search import (
    LR_AND_MILESTONE_RANGES,
    LR_RANGE,
    SINGLE_FINALIST,
    compute_score_with_lr_optimum,
    run_search,
    summarize_trials,
    write_space,
)
from tests.support.source_edits import apply_source_edits


def get_budget_tracker(run):
    return run.study.scheduler.state.budget_tracker


def list_stored_state_keys():
    return {path.stem for path in Path("runs/store/checkpoints").iterdir()}


def test_the_reference_finishes_other_trials_pause_and_the_optimum_is_found():
    run = run_search(write_space("trials: 10"))
    assert (run.trials[0].row.name, run.trials[0].outcome.status) == ("reference", TrialState.FINISHED)
    assert len({trial.key for trial in run.trials}) == len(run.trials) > 10
    assert {trial.outcome.status for trial in run.trials} == {TrialState.FINISHED, TrialState.PAUSED}
    record = run.study.create_record()
    assert 6e-4 < analyze_study(record).winner.row.recipe["lr"] < 1.6e-3
    assert 6e-4 < max(record.expected["lr"], key=lambda point: point.middle).value < 2e-3
    assert record.progress[-1][0] <= run.controller.epochs_trained == get_budget_tracker(run).usage.epochs


def test_every_kind_of_dimension_is_searched_inside_its_bounds():
    vary = f"{LR_AND_MILESTONE_RANGES}, r: {{low: 2, high: 16}}, pooling: [avg, gem], epochs: [26, 30, 40]"
    vary += ", beta: [0, 0.001]"
    recipes = [trial.recipe for trial in run_search(write_space("trials: 8", vary)).trials[1:]]
    assert all(2 <= item.r <= 16 and item.epochs in (26, 30, 40) and 5 <= item.milestones[0] <= 12 for item in recipes)
    assert all(len({getattr(item, key) for item in recipes}) > 1 for key in ("lr", "r", "milestones", "epochs"))


def test_a_resumed_trial_reaches_the_weights_of_an_uninterrupted_training():
    settings = ["--set=epochs=10", "--set=milestones=[4,7]", "--set=warmup_epochs=1", "--set=steps_per_epoch=1"]
    run = plan_run(write_space("trials: 3", LR_RANGE), *settings).run_jobs()
    entries = run.study.scheduler.state.entries
    trial = max(
        (item for item in run.trials if item.outcome.status == TrialState.FINISHED), key=lambda item: len(entries[item])
    )
    assert len(entries[trial]) > 1
    session = run.create_reference_session(trial)
    while session.epoch < 10:
        session.train_epoch()
    stored = deserialize_tensors(Path(f"runs/store/checkpoints/{trial.state_keys[-1]}.end").read_bytes())[0]
    assert all(torch.equal(tensor, stored[name]) for name, tensor in session.trainer.get_state().items())


def test_curves_that_cross_at_the_decay_keep_their_winner():
    def compute_crossing_score(recipe, epoch):
        log_rate = math.log10(recipe.lr) + 5
        return 58 - 5 * log_rate if epoch <= 10 else 60 + 2 * log_rate

    run = run_search(
        write_space("trials: 5", "lr: [1e-5, 2e-5, 5e-5, 1e-4, 3.5e-4, 1e-3]"), curve=compute_crossing_score
    )
    assert analyze_study(run.study.create_record()).winner.row.recipe["lr"] == 1e-3


def test_a_stored_run_with_another_late_schedule_costs_only_what_is_new():
    run = run_search(write_space("trials: 3", "milestones: [[10, 20], [10, 22], [10, 24], [10, 26], [10, 28]]"))
    assert [trial.outcome.status for trial in run.trials] == [TrialState.FINISHED] * 5
    assert run.controller.epochs_trained <= 30 + 4 * 10


def test_the_search_survives_failures_and_divergences_and_retries_only_failures():
    def compute_score(recipe, epoch):
        if recipe.r == 2:
            raise DivergenceError("not finite")
        if recipe.r == 4:
            raise RuntimeError("out of memory")
        return 50

    path = write_space("trials: 6", "r: [2, 4, 8, 16]")
    first = {trial.recipe.r: trial.outcome.status for trial in run_search(path, curve=compute_score).trials}
    assert first == {2: TrialState.DIVERGED, 4: TrialState.FAILED, 8: TrialState.FINISHED, 16: TrialState.FINISHED}
    rerun = {trial.recipe.r: trial.outcome.status for trial in run_search(path).trials}
    assert rerun == first | {4: TrialState.FINISHED}


@pytest.mark.parametrize("budget", ["trials: 11", "epochs: 330", "gpu_hours: 3.3"])
def test_the_same_seed_gives_the_same_search_however_often_it_is_killed(budget):
    path, generator = write_space(budget, confirm=SINGLE_FINALIST), random.Random(0)
    uninterrupted = run_search(path, "--output", "uninterrupted")
    assert 300 <= uninterrupted.controller.epochs_trained <= 330
    assert sum(trial.confirms for trial in uninterrupted.trials) == 6
    kill_count = 0
    while (rerun := plan_run(path, curve=compute_score_with_lr_optimum)).controller.has_work:
        with contextlib.suppress(SimulatedKill):
            rerun.run_jobs(kill_after=generator.randint(2, 7))
        kill_count += 1
    assert kill_count > 3
    assert summarize_trials(rerun) == summarize_trials(uninterrupted)
    assert get_budget_tracker(rerun).usage.epochs == uninterrupted.controller.epochs_trained


def test_eight_slots_are_kept_busy_and_the_budget_is_never_exceeded():
    running, totals = [], []

    def record_load(run, job):
        running.append(len(run.controller.plan.running))
        totals.append(run.controller.count_max_total_epochs())

    run = plan_run(
        write_space("epochs: 600", LR_RANGE, "{top: 2, seeds: 2}"), curve=compute_score_with_lr_optimum
    ).run_jobs(8, on_job=record_load)
    assert 540 < run.controller.epochs_trained <= max(totals) <= 600
    assert running[:24] == [*range(1, 9)] * 3  # Here all eight end at once.


def test_idle_slots_at_the_end_of_the_search_confirm_the_rows_that_are_certain_finalists():
    finalists_started_early = set()

    def record_early_finalist(run, job):
        running = run.controller.plan.running
        if running[job].confirms and not all(trial.confirms for trial in running.values()):
            finalists_started_early.add(running[job].row.name)

    run = plan_run(write_space("trials: 11", LR_RANGE, "{top: 3, seeds: 1}"), curve=compute_score_with_lr_optimum)
    run.run_jobs(4, on_job=record_early_finalist)
    finished = [trial for trial in run.trials[1:] if trial.outcome.status is TrialState.FINISHED and not trial.confirms]
    top_names = {trial.row.name for trial in sorted(finished, key=lambda trial: -trial.outcome.scores["mAP"])[:3]}
    assert {trial.row.name for trial in run.trials if trial.confirms} == top_names | {"reference"}
    assert finalists_started_early > {"reference"}


@pytest.mark.parametrize("slots", [2, 8])
def test_schedule_variants_neither_wait_for_each_other_nor_pay_twice_for_shared_epochs(slots):
    waiting = []
    run = plan_run(write_space("trials: 12"), curve=compute_score_with_lr_optimum)
    run.run_jobs(slots, on_job=lambda run, job: waiting.extend(run.controller.plan.waiting))
    assert get_budget_tracker(run).usage.epochs == run.controller.epochs_trained
    assert not waiting


def test_a_small_space_is_exhausted_and_then_the_search_ends():
    run = run_search(write_space("trials: 99", "r: [2, 4, 8], attention: [none, nla]"), slots=2)
    assert [trial.outcome.status for trial in run.trials] == [TrialState.FINISHED] * 4
    assert run.study.is_complete
    assert "No recipe is left" in run.study.scheduler.list_notes()[0]


def test_a_larger_budget_resumes_paused_trials_from_their_checkpoints():
    vary = "r: [2, 4, 8, 16, 32]"
    first = run_search(write_space("trials: 3", vary))
    assert TrialState.PAUSED in {trial.outcome.status for trial in first.trials}
    extended = run_search(write_space("trials: 5", vary))
    assert {trial.outcome.status for trial in extended.trials} == {TrialState.FINISHED}
    assert first.controller.epochs_trained + extended.controller.epochs_trained == 5 * 30


@pytest.mark.parametrize(("confirm", "before", "after"), [(SINGLE_FINALIST, 9, 12), (None, 8, 12), (None, 12, 18)])
def test_a_raised_budget_goes_mostly_to_the_search_phase(confirm, before, after):
    def count_search_epochs(run):
        return sum(entry.charged_epochs for entry in get_budget_tracker(run).entries if not entry.confirms)

    first = run_search(write_space(f"trials: {before}", LR_RANGE, confirm))
    extended = run_search(write_space(f"trials: {after}", LR_RANGE, confirm))
    assert count_search_epochs(extended) - count_search_epochs(first) >= 0.4 * 30 * (after - before)
    assert get_budget_tracker(extended).usage.epochs <= 30 * after


def test_narrowing_a_range_does_not_recommend_an_uncompared_reference():
    run_search(write_space("trials: 9", "lr: {low: 5e-4, high: 1e-2, log: true}", SINGLE_FINALIST))
    narrowed = run_search(write_space("trials: 9", "lr: {low: 1e-5, high: 2e-5, log: true}", SINGLE_FINALIST))
    assert narrowed.controller.epochs_trained < 30
    with pytest.raises(InputError, match="compared with the reference"):
        build_exported_recipe(analyze_study(narrowed.study.create_record()), "experiment")


@pytest.mark.parametrize(("confirm", "options"), [(SINGLE_FINALIST, ["--seeds", 5]), ("{top: 1, seeds: 5}", [])])
def test_added_seeds_never_exceed_the_budget_and_are_trained_first_when_it_is_raised(confirm, options):
    first = run_search(write_space("trials: 9", LR_RANGE, SINGLE_FINALIST))
    exhausted = run_search(write_space("trials: 9", LR_RANGE, confirm), *options)
    assert exhausted.controller.epochs_trained == 0
    assert "need 120 more epochs (4 trials)" in exhausted.study.scheduler.list_notes()[-1]
    raised = run_search(write_space("trials: 13", LR_RANGE, confirm), *options)
    assert sum(trial.confirms for trial in raised.trials) == 10
    assert first.controller.epochs_trained + raised.controller.epochs_trained <= 13 * 30


def test_confirmation_adds_seeds_while_they_can_settle_it():
    def compute_noisy_score(recipe, epoch):
        return 60 + (recipe.r == 4) * (1.5 + (-1) ** recipe.seed)

    run = run_search(write_space("trials: 30", "r: [4, 8]", "{top: 1, seeds: {auto: 5}}"), curve=compute_noisy_score)
    assert sum(trial.confirms for trial in run.trials) in (8, 10)


@pytest.mark.parametrize("kill_after", [5, 11, 16])
def test_cleaning_keeps_the_checkpoints_that_an_interrupted_search_resumes_from(kill_after):
    path = write_space("trials: 5", LR_RANGE)
    for workspace in ("runs", "cleaned"):
        with pytest.raises(SimulatedKill):
            (run := plan_run(path, "--output", workspace, curve=compute_score_with_lr_optimum)).run_jobs(
                kill_after=kill_after
            )
    for group, files in classify_checkpoints(run.controller.store).items():
        for file in files if group.is_disposable else ():
            file.delete()
    uncleaned, cleaned = run_search(path), run_search(path, "--output", "cleaned")
    assert (summarize_trials(cleaned), cleaned.controller.epochs_trained) == (
        summarize_trials(uncleaned),
        uncleaned.controller.epochs_trained,
    )


def test_paused_checkpoints_have_a_size_limit_and_the_least_promising_are_evicted_first(monkeypatch):
    run = plan_run(write_space("trials: 6", LR_RANGE), curve=compute_score_with_lr_optimum)
    size = estimate_checkpoint_bytes(run.trials[0].recipe, run.study.data.identity_count)
    monkeypatch.setattr("search.schedulers.bayesian.checkpoint_eviction.MAX_PAUSED_BYTES", 3 * size)
    assert print_and_summarize_plan(run.request, run.controller)["disk_bytes"] > 6 * size
    paused = [trial for trial in run.run_jobs().trials if trial.outcome.status == TrialState.PAUSED]
    retained = [trial for trial in paused if trial.state_keys[trial.outcome.epoch] in list_stored_state_keys()]
    assert len(paused) > 3 >= len(retained) > 0
    assert len(list_stored_state_keys()) == len(retained) + len(run.trials) - len(paused)
    assert min(paused, key=lambda trial: compute_score_with_lr_optimum(trial.recipe, 0)) not in retained


def test_stored_results_inside_the_space_warm_start_it_without_charge():
    grid = "base: {epochs: 30, milestones: [10, 20]}\nvary: {lr: [1e-4, 1e-3, 0.5], r: [4, 8]}"
    run_search(write_file("grid.yaml", grid))
    warm = plan_run(write_space("trials: 2"), curve=compute_score_with_lr_optimum)
    assert sorted(trial.recipe.lr for trial in warm.trials if trial.has_ended) == [1e-4, 3.5e-4, 1e-3]
    assert 30 < warm.run_jobs().controller.epochs_trained <= 60


def test_an_outlier_on_the_search_seed_is_not_recommended():
    def compute_seed_dependent_score(recipe, epoch):
        return {2: 62, 4: 60 + 9 * (recipe.seed == 0), 8: 59}[recipe.r] if epoch == 30 else 60

    run = run_search(
        write_space("trials: 12", "r: [2, 4, 8]", "{top: 2, seeds: 3}"), curve=compute_seed_dependent_score
    )
    assert len(run.trials) == 12
    assert analyze_study(run.study.create_record()).winner.row.name == "r=2"


def test_the_default_confirmation_shrinks_but_an_explicit_one_must_fit():
    with pytest.raises(InputError, match="leaves nothing to search with"):
        plan_run(write_space("trials: 12", confirm="{top: 3}"))
    assert sum(trial.confirms for trial in run_search(write_space("trials: 12", confirm=None)).trials) == 6


def test_a_pause_belongs_to_one_study_and_its_checkpoint_to_all():
    paused = next(trial for trial in run_search(write_space()).trials if trial.outcome.status == TrialState.PAUSED)
    row = f"base: {{epochs: 30, lr: {paused.recipe.lr}, milestones: {list(paused.recipe.milestones)}}}"
    run = run_search(write_file("row.yaml", row))
    assert (run.trials[0].key, run.trials[0].outcome.status) == (paused.key, TrialState.FINISHED)
    assert run.controller.epochs_trained <= 30 - paused.outcome.epoch


@pytest.fixture
def edited_trainer():
    with apply_source_edits(("training/transforms.py", "FLIP_PROBABILITY = 0.5", "FLIP_PROBABILITY = 0.4")):
        yield


@pytest.mark.parametrize("change", ["objective", "scorer", "trainer"])
def test_a_spent_budget_stays_spent(change, monkeypatch, request):
    first = run_search(write_space("trials: 4", LR_RANGE))
    if change == "scorer":
        monkeypatch.setattr("mdfe.fingerprint.keys.hash_scoring_code", lambda rerank: "edited")
    if change == "trainer":
        request.getfixturevalue("edited_trainer")
    rerun = run_search(write_space("trials: 4", LR_RANGE, extra_lines="objective: Rank1\n" * (change == "objective")))
    assert rerun.controller.epochs_trained == 0
    assert get_budget_tracker(rerun).usage == get_budget_tracker(first).usage
    assert rerun.study.is_complete == (change != "trainer")
    assert summarize_trials(rerun) == (
        summarize_trials(first) if change != "trainer" else [("reference", 0, TrialState.PLANNED, 0)]
    )


def test_score_on_follows_in_the_same_run_with_the_confirmed_rows():
    run = run_search(write_space("trials: 9", LR_RANGE, SINGLE_FINALIST), "--score-on", "demo")
    scored = analyze_study(run.controller.studies["open on demo"].create_record())
    assert [trial.outcome.status for trial in scored.trials] == [TrialState.FINISHED] * 6
    assert scored.winner.row.name == analyze_study(run.study.create_record()).winner.row.name
    assert run.controller.epochs_trained <= 270


def test_a_search_over_a_parts_option_resumes_beside_results_that_lack_it():
    run_search(write_file("plain.yaml", "base: {epochs: 30, milestones: [10, 20]}"))
    write_file(
        "parts.py", "from torch import nn\nclass Gate(nn.Identity):\n    def __init__(self, channels, *, ratio=4): ..."
    )
    path = write_space("trials: 3", f"{LR_RANGE}, attention.ratio: [2, 4, 8]", extra_lines="parts: parts.py\n")
    first, rerun = (run_search(path, "--set=attention=Gate") for _ in range(2))
    assert (first.controller.epochs_trained > 60, rerun.controller.epochs_trained) == (True, 0)
    assert summarize_trials(rerun) == summarize_trials(first)
    assert sum(map(len, classify_checkpoints(rerun.controller.store).values())) == len(list_stored_state_keys())


def test_planning_alone_stores_nothing():
    assert plan_run(write_space()).controller.has_work
    assert {path.name for path in Path("runs/store").iterdir()} == {"format.json", "hardware.json"}
