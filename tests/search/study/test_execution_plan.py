import random

from hypothesis import given
from hypothesis import strategies as st

from mdfe.device.hardware import Hardware
from mdfe.recipe import Recipe
from mdfe.training.checkpoint import CheckpointType
from mdfe.training.lr_schedule import compute_learning_rates
from search.space.designs import Row
from search.storage.fingerprint_registry import FingerprintRegistry
from search.storage.result_store import ResultStore
from search.study.execution_plan import ExecutionPlan
from search.study.trial import SplitKey
from search.study.trial_factory import TrialFactory

RECIPES = st.builds(
    Recipe,
    epochs=st.integers(1, 14),
    milestones=st.lists(st.integers(1, 12), unique=True, max_size=3).map(sorted),
    warmup_epochs=st.sampled_from([0, 3]),
    lr_decay=st.sampled_from([0.1, 0.5]),
    r=st.sampled_from([4, 8]),
    flip_test=st.booleans(),
)


def simulate_jobs(plan, slot_count, seed, failure_count=0):
    """Advance the jobs by one epoch at a time in random order. Return the trained state keys and the ended trials."""
    generator = random.Random(seed)
    trained_keys, ended_trials, current_epochs = [], [], {}
    while True:
        while len(current_epochs) < slot_count and (job := plan.start_next_job()):
            assert job.start_epoch == 0 or job.state_keys[job.start_epoch] in plan.checkpoints
            current_epochs[job] = job.start_epoch
        if not current_epochs:
            return trained_keys, ended_trials
        job = generator.choice(list(current_epochs))
        if failure_count and generator.random() < 0.1:
            failure_count -= 1
            del current_epochs[job]
            ended_trials.append(plan.release_job(job))
            continue
        if current_epochs[job] < job.recipe.epochs:
            current_epochs[job] += 1
            trained_keys.append(job.state_keys[current_epochs[job]])
        epoch = current_epochs[job]
        if epoch in job.checkpoints:
            plan.on_checkpoint_saved(job.state_keys[epoch], job.checkpoints[epoch])
        for trial in plan.list_waiting_trials_ending_at(job.state_keys[epoch]) if epoch in job.result_recipes else ():
            if trial.scorer_key == job.scorer_key:
                plan.remove_trial(trial)
                ended_trials.append(trial)
        if epoch == job.recipe.epochs:
            del current_epochs[job]
            ended_trials.append(plan.release_job(job))


def create_plan(recipes, data, checkpoints=()):
    plan = ExecutionPlan(dict(checkpoints))
    factory = TrialFactory(FingerprintRegistry(ResultStore("/no/store")), plan, Hardware("cpu", "float32"))
    for recipe in recipes:
        plan.add_trial(factory.create_trial("study", SplitKey("validation"), data, Row("row", {}, recipe), 0))
    return plan


@given(st.lists(RECIPES, min_size=1, max_size=10), st.integers(1, 5), st.integers())
def test_each_distinct_epoch_is_trained_exactly_once(demo, recipes, slot_count, seed):
    distinct_prefixes = {
        (recipe.r, *compute_learning_rates(recipe)[: epoch + 1]) for recipe in recipes for epoch in range(recipe.epochs)
    }
    plan = create_plan(recipes, demo)
    expected_epochs = sum(plan.count_epochs_per_trial().values())
    expected_checkpoints = set(plan.get_future_checkpoints())
    trained_keys, ended_trials = simulate_jobs(plan, slot_count, seed)
    assert len(trained_keys) == len(set(trained_keys)) == len(distinct_prefixes) == expected_epochs
    assert len(ended_trials) == len(recipes)
    assert set(plan.checkpoints) == expected_checkpoints
    assert plan.is_idle


@given(st.lists(RECIPES, min_size=1, max_size=5), st.lists(RECIPES, min_size=1, max_size=5), st.integers())
def test_a_plan_with_stored_checkpoints_trains_the_predicted_epochs(demo, first_recipes, second_recipes, seed):
    first_plan = create_plan(first_recipes, demo)
    simulate_jobs(first_plan, 2, seed)
    plan = create_plan(second_recipes, demo, first_plan.checkpoints)
    expected_epochs = sum(plan.count_epochs_per_trial().values())
    assert len(simulate_jobs(plan, 3, seed)[0]) == expected_epochs


@given(st.lists(RECIPES, min_size=2, max_size=10), st.integers())
def test_trials_blocked_by_a_failed_job_still_end(demo, recipes, seed):
    plan = create_plan(recipes, demo)
    assert len(simulate_jobs(plan, 3, seed, failure_count=3)[1]) == len(recipes)
    assert plan.is_idle


def test_the_longest_trial_starts_first_and_blocks_its_forks(demo):
    plan = create_plan([Recipe(epochs=70), Recipe(epochs=120, milestones=(20, 50))], demo)
    job = plan.start_next_job()
    assert (job.recipe.epochs, sorted(job.checkpoints), plan.start_next_job()) == (120, [10, 20, 50, 120], None)
    plan.on_checkpoint_saved(job.state_keys[10], CheckpointType.FORK)
    assert plan.start_next_job().start_epoch == 10
