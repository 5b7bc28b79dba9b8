"""Limits the disk space of a Bayesian search's intermediate checkpoints."""

from mdfe.training.checkpoint import CheckpointType
from reports.schema import TrialState
from search.schedulers.base import SchedulerContext
from search.schedulers.bayesian.search_state import SearchState
from search.study.trial import Trial

MAX_PAUSED_BYTES = 10 * 10**9  # Per search: about 30 checkpoints of the paper's network.
# Typical values: the trials paused per full-training equivalent, and the fraction of epochs in finished trials.
PAUSED_TRIALS_PER_TRAINING = 5
FINISHED_EPOCH_FRACTION = 0.5


def select_evictable_checkpoints(state: SearchState, context: SchedulerContext) -> set[str]:
    """Return superseded pause checkpoints and, above `MAX_PAUSED_BYTES`, those of the least promising paused trials."""
    plan = context.plan
    written_keys: set[str] = set()
    retained_keys: set[str] = set()
    paused_keys: dict[Trial, set[str]] = {}
    for trial, entries in state.entries.items():
        if trial.confirms:
            continue
        end_epochs = [entry.ended for entry in entries if entry.ended and entry.charged_epochs]
        decay_epochs = trial.recipe.decay_epochs if trial.saves_decay_checkpoints else ()
        decay_keys = {trial.state_keys[epoch] for epoch in decay_epochs} & plan.checkpoints.keys()
        if end_epochs:
            written_keys |= decay_keys | {trial.state_keys[epoch] for epoch in end_epochs}
        if trial.outcome.status is TrialState.FINISHED:
            retained_keys |= decay_keys
        elif trial.outcome.status is not TrialState.DIVERGED:
            keys = decay_keys.union([key for key in trial.target_state_keys if key in plan.checkpoints][-1:])
            if trial.outcome.status is TrialState.PAUSED:
                paused_keys[trial] = keys
            else:
                retained_keys |= keys
    retained_keys |= _select_retained_paused_keys(state, paused_keys, context)
    return {
        key
        for key in written_keys - retained_keys
        if plan.checkpoints.get(key) == CheckpointType.FORK
        and not plan.is_checkpoint_needed(key)
        and not plan.has_result(key)
    }


def _select_retained_paused_keys(
    state: SearchState, paused_keys: dict[Trial, set[str]], context: SchedulerContext
) -> set[str]:
    """The most promising trial keeps its checkpoints even if they exceed the limit."""
    sizes = {trial: len(keys) * context.estimate_checkpoint_bytes(trial.recipe) for trial, keys in paused_keys.items()}
    trials = list(paused_keys)
    if sum(sizes.values()) > MAX_PAUSED_BYTES:
        trials = [trial for trial in map(state.pool.get_trial, state.policy.rank_paused_candidates()) if trial in sizes]
    retained_keys: set[str] = set()
    total_bytes = 0
    for rank, trial in enumerate(trials):
        total_bytes += sizes[trial]
        if rank and total_bytes > MAX_PAUSED_BYTES:
            break
        retained_keys |= paused_keys[trial]
    return retained_keys


def estimate_retained_bytes(state: SearchState, context: SchedulerContext, epoch_count: int) -> int:
    """Return the approximate size of the checkpoints that remain from `epoch_count` more epochs of searching."""
    recipe = state.reference.recipe
    training_bytes = epoch_count / recipe.epochs * context.estimate_checkpoint_bytes(recipe)
    checkpoints_per_training = 1 + (len(recipe.decay_epochs) if state.pool.varies_schedule else 0)
    paused_bytes = min(MAX_PAUSED_BYTES, PAUSED_TRIALS_PER_TRAINING * training_bytes)
    return round(paused_bytes + FINISHED_EPOCH_FRACTION * checkpoints_per_training * training_bytes)
