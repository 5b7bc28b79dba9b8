"""A study in the form that `reports` keeps and reads."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from mdfe.fingerprint.digests import hash_values
from mdfe.fingerprint.equivalence import compute_parts_file_key, get_component_hashes
from mdfe.recipe import RECIPE_FIELDS
from reports.schema import ParameterRange, RowRecord, RowSelection, StudyRecord, TrialRecord, format_value
from search.space.distributions import Choices, Conditional, MilestoneRanges, is_range
from search.space.parameters import list_parameters
from search.space.rows import (
    Row,
    build_exported_recipe,
    encode_row_as_params,
    find_branch,
    format_choice,
    get_active_dimensions,
    get_effective_and_disabled_values,
    list_keys_fixed_by_branches,
)
from search.space.schema import Space
from search.study.provenance import add_weights_and_device_to_provenance
from search.study.study import Study
from search.study.trial import Trial

LOG_AXIS_RATIO = 8  # Numeric choices whose extremes differ by this factor get a logarithmic axis.


def build_study_record(study: Study) -> StudyRecord:
    space, data, complete = study.space, study.data, study.is_complete
    trials = list(study.trials)
    varied_keys = list_varied_keys(space, trials)
    rows: dict[str, RowRecord] = {}
    seen: set[str] = set()
    for trial in trials:
        row, outcome = trial.row, trial.outcome
        if row.name not in rows:
            rows[row.name] = RowRecord(
                name=row.name,
                settings=build_row_settings(space, row, varied_keys),
                conditions=get_row_conditions(space, row),
                recipe=row.recipe.get_effective_values(),
                export=build_exported_recipe(space, row),
                published=space.published.get(row.name, {}),
                trials=[],
                place=row.position,
                components=get_component_hashes(trial.recipe, trial.planned_fingerprint),
            )
        before = len(seen)
        seen.update(trial.state_keys[1 : outcome.epoch + 1])
        rows[row.name].trials.append(
            TrialRecord(
                key=trial.key,
                seed=trial.recipe.seed,
                outcome=outcome,
                code=hash_values(trial.fingerprint.code)[:8],
                precision=trial.fingerprint.precision,
                confirms=trial.confirms,
                own_epochs=len(seen) - before,
                parts_key=compute_parts_file_key(trial.recipe, trial.fingerprint),
            )
        )
    query, gallery = data.retrieval.draws[0]
    counts = {"images": len(data.labels), "identities": data.identity_count}
    diagnostics, training_dataset = study.scheduler.get_diagnostics(), (study.source or study).data.dataset
    return StudyRecord(
        name=space.name,
        design=space.design,
        objective=space.objective,
        split=space.split,
        validation_fraction=space.validation_fraction,
        dataset=training_dataset.name,
        layout=training_dataset.layout,
        evaluation_dataset=data.dataset.name if study.source else None,
        selection=_build_row_selection(study.source) if study.source else None,
        progress=diagnostics.completion_costs,
        expected=diagnostics.predictions,
        data=data.train_key,
        population=study.population_hash,
        counts=counts | {"queries": len(query), "gallery": len(gallery)},
        device=study.hardware.device,
        reference=study.reference.name,
        citation=space.citation,
        rows=list(rows.values()),
        axes=_get_parameter_ranges(space),
        choices=_list_choices(space),
        bundles=_collect_bundle_fixed_values(space),
        cost_objective=space.cost_objective,
        constraints=space.constraints,
        complete=complete,
        scored=data.scored_key,
        settings={key: format_value(value) for key, value in space.settings.items()},
        notes=study.list_caveats(),
        tolerance=space.tolerance,
        most_seeds=space.confirm.max_seeds if space.design == "optimize" else space.max_seeds,
        table=space.table,
        provenance=space.provenance
        and add_weights_and_device_to_provenance(space.provenance, trials, study.hardware.device),
    )


def _build_row_selection(source: Study) -> RowSelection:
    """Return the recommendation of `source`, which its cross-dataset studies keep."""
    from reports.analysis.ranking import analyze_study  # SciPy is slow to import.

    analysis = analyze_study(record := build_study_record(source))
    return RowSelection(
        study=record.name,
        split=record.split,
        dataset=record.dataset,
        row=(analysis.winner or analysis.reference).row.name,
        reason=analysis.recommendation.reason,
        scores={summary.row.name: summary.compute_mean(record.objective) or 0 for summary in analysis.compared_rows},
    )


def list_varied_keys(space: Space, trials: Sequence[Trial]) -> list[str]:
    return list(dict.fromkeys(itertools.chain(space.vary, *(trial.row.changes for trial in trials))))


def build_row_settings(space: Space, row: Row, varied_keys: list[str]) -> dict[str, Any]:
    """Return the row's value for each varied key that has an effect: a number, or the label of a choice."""
    values, dimensions = get_effective_and_disabled_values(row.recipe), get_active_dimensions(space, row)
    implied_keys = list_keys_fixed_by_branches(space, row)
    settings: dict[str, Any] = {}
    for key in varied_keys:
        dimension = dimensions.get(key)
        if isinstance(space.vary.get(key), Conditional) and (match := find_branch(space, row, key)):
            settings[key] = match[0]
        elif key not in values or key in implied_keys:
            continue
        elif isinstance(dimension, MilestoneRanges):
            epochs = values[key][: len(dimension.ranges)]
            settings |= {f"{key} {number}": epoch for number, epoch in enumerate(epochs, 1)}
        else:
            settings[key] = values[key] if type(values[key]) in (int, float) else format_choice(dimension, values[key])
    return settings


def get_row_conditions(space: Space, row: Row) -> dict[str, str]:
    """Return the parent key of each of the row's settings that a conditional choice varies."""
    params = encode_row_as_params(space, row)
    return {
        parameter.unqualified_name: parameter.condition[0]
        for parameter in list_parameters(space.vary)
        if parameter.condition and parameter.is_active(params)
    }


def _get_parameter_ranges(space: Space) -> dict[str, ParameterRange]:
    ranges = {}
    for parameter in list_parameters(space.vary):
        dimension = parameter.dimension
        if is_range(dimension):
            low, high, log = dimension.low, dimension.high, dimension.log
        elif dimension.is_numeric and len(dimension.values) > 1:
            low, high = min(dimension.values.values()), max(dimension.values.values())
            log = 0 < LOG_AXIS_RATIO * low <= high
        else:
            continue
        recipe_field = RECIPE_FIELDS.get(parameter.key)
        minimum, maximum, *_ = recipe_field.metadata.get("range", (1, math.inf)) if recipe_field else (0, math.inf)
        ranges[parameter.name] = ParameterRange(
            low=low,
            high=high,
            log=log,
            continuous=is_range(dimension),
            open_below=low > minimum,
            open_above=high < maximum,
        )
    return ranges


def _list_choices(space: Space) -> dict[str, list[Any]]:
    return {
        parameter.name: [value if type(value) in (int, float) else label for label, value in dimension.values.items()]
        for parameter in list_parameters(space.vary)
        if isinstance(dimension := parameter.dimension, Choices)
    }


def _collect_bundle_fixed_values(space: Space) -> dict[str, dict[str, dict[str, Any]]]:
    return {
        key: {
            label: {name: value for name, value in branch.fixed.items() if name != key}
            for label, branch in dimension.branches.items()
        }
        for key, dimension in space.vary.items()
        if isinstance(dimension, Conditional)
    }
