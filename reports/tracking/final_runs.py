"""Final trainings in MLflow: logged to the experiment of their source study, with `test_` metrics."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mdfe.fingerprint.equivalence import find_edited_components
from reports.schema import METRICS, RowRecord, TrialState, format_value
from reports.storage.record_writer import find_unused_name
from reports.storage.study_records import StoredStudy, diff_recipes
from reports.tracking import runs as run_tags
from reports.tracking.client import TrackingClient
from reports.tracking.experiments import (
    FINALS_TAG,
    TrackedExperiment,
    create_experiment,
    find_linked_experiment,
    list_experiments,
)
from reports.tracking.runs import FINAL_ROW, ExperimentRunStore
from reports.tracking.views import FINALS_VIEW_TAG, build_finals_view

_MAX_RUN_NAME_LENGTH = 200


@dataclass(frozen=True)
class FinalRun:
    experiment_name: str
    run_id: str
    row_name: str | None  # The study's row that the recipe was compared with.
    edits: dict[str, tuple[Any, Any]]  # The row's value and the trained one, by recipe key.


def belongs_to_study_experiment(training: Mapping[str, Any]) -> bool:
    """Return whether `training` has a source study. Demo and real results never share an experiment."""
    return "experiment" in training["provenance"] and training["provenance"].get("demo") == training["demo"]


def log_final_training(
    tracking: TrackingClient,
    study: StoredStudy | None,
    training: Mapping[str, Any],
    effective_recipe: Mapping[str, Any],
    paths: list[Path],
) -> FinalRun:
    """Log `training`, the content of history.json, once. `study` is the one that its recipe was exported from."""
    provenance = training["provenance"]
    row = next((row for row in (study.record.rows if study else ()) if row.name == provenance.get("row")), None)
    edits = (
        _find_recipe_edits(row, training["recipe"], effective_recipe) | find_code_edits(row, training) if row else {}
    )
    experiment = (study and find_linked_experiment(tracking, study)) or _find_or_create_final_trainings_experiment(
        tracking, training["dataset"]
    )
    runs, key = ExperimentRunStore(tracking, experiment.id), f"{FINAL_ROW}-{training['key']}"
    run = runs.get_run(key)
    # A metric cannot be removed, so a run that has test scores under validation names stays out of the ranking.
    is_ranked = not run or run.metric_names.isdisjoint(METRICS)
    if run and not is_ranked:
        run.epoch = 0
    tags = {
        run_tags.ROW_TAG: FINAL_ROW,
        run_tags.CURRENT_TAG: format_value(is_ranked),
        run_tags.EDITED_TAG: format_edits(edits) if row else "unknown" if provenance else "",
        "dataset": training["dataset"],
        "split": "test",
        "from_row": str(provenance.get("row", "")),
    }
    history = [epoch | {"scores": _add_test_prefix(epoch.get("scores") or {})} for epoch in training["history"]]
    untrained_scores = {} if history else _add_test_prefix(get_final_scores(training))
    if not run or run.tags.get(run_tags.STATUS_TAG) != TrialState.FINISHED:
        label = "recipe" if not row else f"edited ({format_edits(edits)})" if edits else row.name
        running_tags = tags | {run_tags.STATUS_TAG: TrialState.RUNNING.value}
        name = f"{FINAL_ROW}: {label}"[:_MAX_RUN_NAME_LENGTH]
        run = runs.log_run(key, name, effective_recipe, running_tags, history, untrained_scores)
        runs.flush()
        for path in paths:
            tracking.client.log_artifact(run.id, str(path))
    runs.log_run(key, "", effective_recipe, tags | {run_tags.STATUS_TAG: TrialState.FINISHED.value}, history, {})
    runs.flush()
    experiment.set_tags({FINALS_VIEW_TAG: build_finals_view()})
    return FinalRun(experiment.name, run.id, row.name if row else None, edits)


def get_final_scores(training: Mapping[str, Any]) -> dict[str, float]:
    """Return the last epoch's test scores; an empty dict if the dataset has no test split."""
    last_scores = training["history"][-1].get("scores") if training["history"] else None
    return last_scores or {name: training[name] for name in METRICS if training.get(name) is not None}


def format_edits(edits: Mapping[str, tuple[Any, Any]]) -> str:
    return "; ".join(f"{key}: {format_value(old)} to {format_value(new)}" for key, (old, new) in edits.items())


def find_code_edits(row: RowRecord, training: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Without component hashes on both sides, a parts file cannot be shown to be the studied one."""
    if row.components and (trained_components := training.get("components")):
        edited = find_edited_components(row.components, trained_components)
        return {f"{name} (hash)": (old[:8], new[:8]) for name, (old, new) in edited.items()}
    parts_record = training["recipe"].get("parts")
    return {"parts": ("studied file", "unverified file")} if parts_record and parts_record["uses"] else {}


def _find_recipe_edits(
    row: RowRecord, values: Mapping[str, Any], effective_values: Mapping[str, Any]
) -> dict[str, tuple[Any, Any]]:
    """Count only keys that have an effect in one of the two recipes. `row.recipe` has the demo's overlay."""
    edits = diff_recipes(row.export | row.recipe | {"seed": row.export["seed"]}, {**values, **effective_values})
    return {key: pair for key, pair in edits.items() if key in effective_values or key in row.recipe}


def _find_or_create_final_trainings_experiment(tracking: TrackingClient, dataset: str) -> TrackedExperiment:
    experiments, name = list_experiments(tracking), f"final trainings ({dataset})"
    for experiment in experiments:
        if experiment.is_active and (experiment.tags.get(FINALS_TAG) == dataset or experiment.name == name):
            experiment.set_tags({FINALS_TAG: dataset})
            return experiment
    name = find_unused_name(name, {experiment.name for experiment in experiments})
    return create_experiment(tracking, name, {FINALS_TAG: dataset})


def _add_test_prefix(scores: Mapping[str, float]) -> dict[str, float]:
    return {f"{run_tags.TEST_METRIC_PREFIX}{name}": score for name, score in scores.items()}
