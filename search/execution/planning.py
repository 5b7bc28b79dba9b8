"""Builds the plan of a request, and describes it as text and as JSON. It needs neither Ray nor a device."""

import contextlib
from pathlib import Path
from typing import Any

from mdfe.cli.console import print_message
from mdfe.cli.formatting import format_count, format_duration, format_size
from mdfe.components.isolated_validation import restore_environment
from mdfe.datasets.split_data import SplitData
from mdfe.device.hardware import Hardware
from mdfe.device.resources import map_in_threads
from mdfe.errors import InputError, prefix_errors
from mdfe.recipe import Recipe
from mdfe.training.checkpoint import WeightsFile
from mdfe.training.checkpoint_store import resolve_store_location
from reports.schema import METRICS
from search.execution import preflight
from search.execution.cache_miss_reasons import explain_cache_misses
from search.execution.controller import Controller
from search.execution.request import RunRequest
from search.execution.study_factory import StudyFactory
from search.execution.trial_manager import TrialManager
from search.space.designs import Row
from search.storage.fingerprint_registry import FingerprintRegistry
from search.storage.result_store import READER_THREAD_COUNT, ResultStore
from search.storage.search_log import SearchLog
from search.study import cost_estimates
from search.study.execution_plan import ExecutionPlan
from search.study.study import Study
from search.study.trial import SplitKey, Trial
from search.study.trial_factory import TrialFactory

MAX_LISTED_TRIALS = 60


def plan_studies(
    request: RunRequest, splits: dict[SplitKey, SplitData], store: ResultStore, hardware: Hardware
) -> Controller:
    """Plan all studies of `request` for `hardware`. This writes nothing to `store`."""
    registry = FingerprintRegistry(store)
    plan = _create_plan_from_store(store, verify_models=request.restore is not None or bool(request.score_on))
    trial_factory = TrialFactory(registry, plan, hardware)
    if request.keep_results:
        _detect_changed_components(request, splits, store, trial_factory)
        registry.declare_equivalences(registry.find_code_changes(trial_factory.changed_components))
    studies = _create_studies(request, splits, store, trial_factory)
    device_share = (request.gpus_per_trial or 1) if hardware.device == "cuda" else 1
    manager = TrialManager(studies, store, registry, trial_factory, device_share=device_share, restore=request.restore)
    manager.start_schedulers()
    for study in studies:
        preflight.check_backbones(study)
        preflight.check_weights_files(study)
    return Controller(manager)


def _create_plan_from_store(store: ResultStore, *, verify_models: bool) -> ExecutionPlan:
    """With `verify_models`, a corrupt final checkpoint counts as missing. Otherwise a worker detects it on loading."""
    plan = ExecutionPlan(store.states.list_types(), store.list_result_keys(), store.list_divergence_keys())
    models = [item for item in plan.checkpoints.items() if plan.has_result(item[0])] if verify_models else []
    intact_flags = map_in_threads(lambda item: store.states.is_intact(*item), models, READER_THREAD_COUNT)
    for (state_key, _), is_intact in zip(models, intact_flags, strict=True):
        if not is_intact:
            del plan.checkpoints[state_key]
    return plan


def _detect_changed_components(
    request: RunRequest, splits: dict[SplitKey, SplitData], store: ResultStore, trial_factory: TrialFactory
) -> None:
    """Fill `trial_factory.changed_components` from the rows and the logged recipes, before any scheduler starts."""
    for space, rows in request.spaces:
        data = splits[split := SplitKey.from_space(space)]
        with prefix_errors(f"{space.path}: "):
            for row in rows:
                for seed in space.seeds:
                    trial_factory.create_trial(space.name, split, data, row, seed)
        if space.design == "optimize":
            for entry in SearchLog(store, space.name, data.train_key, data.scored_key).entries:
                with contextlib.suppress(InputError):  # The log may name a part or a weights file that is gone.
                    recipe = Recipe(**entry.recipe | {"parts": rows[0].recipe.parts_file})
                    trial_factory.create_trial(space.name, split, data, Row("", {}, recipe), recipe.seed)


def _create_studies(
    request: RunRequest, splits: dict[SplitKey, SplitData], store: ResultStore, trial_factory: TrialFactory
) -> list[Study]:
    factory = StudyFactory(store, trial_factory)
    studies = [
        factory.create_study(space, rows, SplitKey.from_space(space), splits[SplitKey.from_space(space)])
        for space, rows in request.spaces
    ]
    return studies + [
        factory.create_cross_dataset_study(study, split, data)
        for study in studies
        for split, data in splits.items()
        if split.is_cross_dataset and split.training_split == study.split
    ]


def get_stored_hardware(request: RunRequest, store: ResultStore) -> Hardware | None:
    """Return the hardware of the store's last training, unless `request` asks for another device type."""
    hardware = store.get_hardware()
    if hardware and request.gpus_per_trial is not None and (hardware.device == "cuda") != bool(request.gpus_per_trial):
        return None
    return hardware


@restore_environment()
def fetch_all_weights(controller: Controller) -> dict[str, WeightsFile]:
    """Download the initial weights that the plan needs, and return them by name."""
    weights: dict[str, WeightsFile] = {}
    for study in controller.studies.values():
        for recipe in study.scheduler.list_required_recipes():
            with prefix_errors(f"{study.space.path}: "):
                study.hardware.require_precision(recipe.precision)
                if recipe.needs_weights_file and (name := study.trial_factory.get_weights_name(recipe)) not in weights:
                    weights[name] = WeightsFile(name, _fetch_weights(recipe))
    return weights


def _fetch_weights(recipe: Recipe) -> Path:
    from mdfe.models.weights import describe_initial_weights, resolve_weights_path

    if not isinstance(recipe.pretrained, str):
        return resolve_weights_path(recipe)
    if description := describe_initial_weights(Path(recipe.pretrained), recipe):
        print_message(description)
    return Path(recipe.pretrained)


def plan_dry_run(request: RunRequest) -> dict[str, Any]:
    """Print the plan with its trials, and return the JSON document of `--dry-run`."""
    store = ResultStore(resolve_store_location(request.workspace, request.storage))
    # Without stored hardware the store has no results for this device type, so the precision does not matter.
    hardware = get_stored_hardware(request, store) or Hardware("cuda" if request.gpus_per_trial else "cpu", "float32")
    controller = plan_studies(request, request.load_splits(), store, hardware)
    epoch_counts, trials = controller.plan.count_epochs_per_trial(), controller.trials
    for trial in trials[:MAX_LISTED_TRIALS]:
        if trial in epoch_counts:
            print_message(f"  {trial.name}: {epoch_counts[trial]} of {trial.recipe.epochs} epochs to train")
        else:
            print_message(f"  {trial.name}: {trial.outcome.status.display_name}")
    if len(trials) > MAX_LISTED_TRIALS:
        print_message(f"  and {len(trials) - MAX_LISTED_TRIALS:,} more; --json lists all")
    return print_and_summarize_plan(request, controller) | {"report": None, "trials": build_trials_json(controller)}


def print_and_summarize_plan(request: RunRequest, controller: Controller) -> dict[str, Any]:
    """Print the size and the cost of the plan, and return the same figures as JSON fields."""
    studies, plan = list(controller.studies.values()), controller.plan
    epochs_by_timing_key = cost_estimates.count_epochs_to_train(studies, plan)
    epochs_to_train = epochs_by_timing_key.total()
    future_epochs = controller.trial_manager.count_future_epochs()
    planned_epochs = count_planned_epochs(controller) + future_epochs
    stored_epochs = sum(
        trial.target_epoch if trial.has_ended else plan.get_start_epoch(trial)
        for trial in _list_trials_except_cross_dataset(controller)
    )
    disk_bytes = cost_estimates.estimate_store_bytes(controller.studies, plan)
    disk_bytes += preflight.estimate_cache_bytes(studies, request.cache_directory)
    hours = cost_estimates.estimate_hours(epochs_by_timing_key, controller.store.get_timings())

    names = ", ".join(space.name for space, _ in request.spaces)
    dataset = "the demo (generated vehicles, a tiny network)" if request.is_demo else studies[0].data.dataset.name
    trial_count = format_count(len(controller.trials), "trial")
    print_message(f"{names} on {dataset}: {trial_count}{' so far' if future_epochs else ''}")
    optional_seed_epochs = sum(study.scheduler.count_future_epochs() for study in studies if study.space.max_seeds)
    if optional_seed_epochs:
        bound = f"{epochs_to_train - optional_seed_epochs:,} to "
    else:
        bound = "at most " if future_epochs else ""
    print_message(
        f"Epochs: {planned_epochs:,} planned, {stored_epochs:,} stored, "
        f"{planned_epochs - stored_epochs - epochs_to_train:,} shared between trials, "
        f"{bound}{epochs_to_train:,} to train"
    )
    if epochs_to_train:
        unit = "GPU time" if studies[0].hardware.device == "cuda" else "training"
        time_cost = f"{format_duration(3600 * hours)} of {unit} in all" if hours else "no time is measured yet"
        print_message(f"Cost: about {format_size(disk_bytes)} of disk; {time_cost}")
    summaries = {study.space.name: summary for study in studies if (summary := study.scheduler.constraint_summary)}
    for name, summary in summaries.items():
        recipes = f"{summary.excluded_count:,} of {summary.recipe_count:,}{' sampled' * summary.is_sample} recipes"
        print_message(f"{name}: {recipes} break a constraint, and are not trained")
    for line in explain_cache_misses(controller):
        print_message(line)
    return {
        "epochs_planned": planned_epochs,
        "epochs_stored": stored_epochs,
        "epochs_to_train": epochs_to_train,
        "epochs_to_train_least": epochs_to_train - future_epochs,
        "disk_bytes": disk_bytes,
        "gpu_hours": hours,
        "recipes_excluded": sum(summary.excluded_count for summary in summaries.values()),
    }


def count_planned_epochs(controller: Controller) -> int:
    """Return the sum of the trials' `target_epoch`, which in an open search may be below the recipe's epochs."""
    return sum(trial.target_epoch for trial in _list_trials_except_cross_dataset(controller))


def _list_trials_except_cross_dataset(controller: Controller) -> list[Trial]:
    """Exclude the trials of `--score-on`, which only evaluate the models of other trials."""
    return [trial for trial in controller.trials if not trial.split.is_cross_dataset]


def build_trials_json(controller: Controller) -> list[dict[str, Any]]:
    """Return the JSON field `trials`."""
    return [
        {
            "study": trial.study,
            "row": trial.row.name,
            "recipe": trial.recipe.to_dict(),
            "seed": trial.recipe.seed,
            "confirms": trial.confirms,
            "status": trial.outcome.status.value,
            "epoch": trial.outcome.epoch,
            **{metric: trial.outcome.scores.get(metric) for metric in METRICS},
            "cause": trial.outcome.cause or None,
            "key": str(trial.key),
        }
        for trial in controller.trials
    ]
