"""Explains why stored work is not reused, and what that costs."""

from collections import Counter

from mdfe.cli.formatting import format_count
from search.execution.controller import Controller
from search.execution.trial_manager import TrialManager
from search.study.trial import Trial

MAX_LISTED_NAMES = 12


def explain_cache_misses(controller: Controller) -> list[str]:
    """Return one line for each reason to train or score a stored recipe again."""
    manager = controller.trial_manager
    code_changes = manager.registry.find_code_changes(manager.trial_factory.changed_components)
    changed_names = sorted({name for change in code_changes for name in change.changed or [change.unit]})
    code_reason = f"the training code changed ({format_names(changed_names)})" if code_changes else ""
    trial_counts: Counter[str] = Counter()
    epoch_counts: Counter[str] = Counter()
    for trial, epoch_count in manager.plan.count_epochs_per_trial().items():
        if reason := _find_miss_reason(manager, trial, code_reason):
            trial_counts[reason] += 1
            epoch_counts[reason] += epoch_count
    lines = []
    for reason, trial_count in trial_counts.items():
        epoch_count = epoch_counts[reason]
        cost = f"trained again, for {format_count(epoch_count, 'epoch')}" if epoch_count else "scored again"
        lines.append(f"{format_count(trial_count, 'trial is', 'trials are')} {cost}: {reason}.")
    has_open_search = any(study.space.design == "optimize" for study in manager.studies.values())
    if code_changes and (code_reason in trial_counts or has_open_search):
        if code_reason not in trial_counts:
            lines.append(f"Stored trials are not used: {code_reason}.")
        lines.append("If that edit cannot change any weight, --keep-results keeps them.")
    return lines


def _find_miss_reason(manager: TrialManager, trial: Trial, code_reason: str) -> str | None:
    """Return why `trial` has no reusable result; None if it is new, or resumes stored work."""
    plan, planned = manager.plan, trial.planned_fingerprint
    if manager.should_retrain_deleted_model(trial):
        return (
            "--restore recreates their models. The stored scores are kept, although GPU training is not deterministic"
        )
    if trial.split.is_cross_dataset:
        return "--score-on requests it"
    if plan.has_result(trial.state_keys[-1]):
        suffix = "" if trial.state_keys[-1] in plan.checkpoints else ", and the model was deleted"
        return f"the scoring code, the scored images or the protocol changed{suffix}"
    if plan.get_start_epoch(trial) or trial.fingerprint is not planned:
        return None
    if planned.key in manager.trial_factory.untrusted_keys:
        return "an open search of version 0.1.0 may have started them from random weights"
    differences = [
        planned.describe_changes_since(stored) for stored in manager.registry.list_other_fingerprints(planned)
    ]
    if not differences:
        return None
    fewest_differences = min(differences, key=len)
    return "; ".join(fewest_differences) or code_reason


def format_names(names: list[str]) -> str:
    suffix = f" and {len(names) - MAX_LISTED_NAMES} more" if len(names) > MAX_LISTED_NAMES else ""
    return ", ".join(names[:MAX_LISTED_NAMES]) + suffix
