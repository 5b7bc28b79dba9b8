"""Export of a study's row as a recipe file."""

import codecs
import io
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from mdfe.cli.formatting import format_count
from mdfe.components.plugins import PartsFile, write_parts_snapshot
from mdfe.errors import InputError, format_suggestion
from mdfe.fingerprint.digests import hash_values
from mdfe.io.atomic_write import write_atomically
from mdfe.io.yaml_file import read_yaml
from reports.analysis.config_summary import ConfigSummary
from reports.analysis.ranking import StudyAnalysis
from reports.analysis.recommendation import recommend_within_cost_limits
from reports.rendering.summary_text import format_headline
from reports.schema import METRICS, PROTOCOL

MAX_SUGGESTED_ROWS = 200


def build_exported_recipe(
    analysis: StudyAnalysis, experiment: str, row: str | None = None, limits: Mapping[str, float] | None = None
) -> dict[str, Any]:
    """Return all recipe keys of a row, followed by `provenance`.

    The row is the one named `row`; else the best one whose costs are within `limits`; else the recommended one.
    """
    study = analysis.study
    if row is not None:
        summary = _find_row(analysis, row)
        reason = analysis.recommendation.reason if summary is analysis.winner else "It was named with --row."
    else:
        summary, reason = _get_recommended_row(analysis), analysis.recommendation.reason
        if limits:
            summary, reason = _find_row_within_limits(analysis, limits)
    provenance = {
        "study": study.name,
        "experiment": experiment,
        "row": summary.row.name,
        "winner": summary is analysis.winner,
        "status": summary.status.value,
        "demo": study.is_demo,
        "dataset": study.scored_dataset,
        "data": study.data,
        "split": study.split,
        "protocol": PROTOCOL,
        "objective": study.objective,
        "seeds": [trial.seed for trial in summary.trials],
        "scores": {metric: round(mean, 2) for metric in METRICS if (mean := summary.compute_mean(metric)) is not None},
        "code": summary.trials[0].code,
        "components": summary.row.components,
        "answer": format_headline(analysis),
        "reason": reason,
        "checksum": _compute_checksum(summary.row.export),
    }
    return summary.row.export | {"provenance": provenance}


def _find_row(analysis: StudyAnalysis, name: str) -> ConfigSummary:
    summaries_by_name = {summary.row.name: summary for summary in analysis.ranking}
    if name not in summaries_by_name:
        suggestion = format_suggestion(name, list(summaries_by_name)[:MAX_SUGGESTED_ROWS])
        raise InputError(f"--row {name}: {analysis.study.name} has no such row; {suggestion}")
    return summaries_by_name[name]


def _find_row_within_limits(analysis: StudyAnalysis, limits: Mapping[str, float]) -> tuple[ConfigSummary, str]:
    study = analysis.study
    if study.selection:
        raise InputError(
            f"{study.name} has test scores, and selecting by them biases the score upwards; "
            f"apply the cost limit to {study.selection.study or 'the study that it scores'}"
        )
    recommendation = recommend_within_cost_limits(analysis, limits)
    if recommendation.summary is None:
        raise InputError(f"{study.name}: {recommendation.reason}")
    return recommendation.summary, recommendation.reason


def _get_recommended_row(analysis: StudyAnalysis) -> ConfigSummary:
    name = analysis.study.name
    if analysis.winner:
        return analysis.winner
    if not analysis.study.complete:
        cause, action = f"{name} is not finished", "finish it, or "
    elif analysis.failed_trial_count:
        cause, action = f"{format_count(analysis.failed_trial_count, 'trial')} of {name} failed", "run it again, or "
    elif analysis.best:
        cause, action = f"no finished row of {name} satisfies its constraints", ""
    elif analysis.compared_rows:
        cause, action = f"no row of {name} was compared with the reference", "raise its budget, or "
    else:
        cause, action = f"no row of {name} finished on all its seeds", ""
    raise InputError(f"{cause}, so there is no recommendation; {action}name a --row")


def explain_exported_row_selection(analysis: StudyAnalysis, row_name: str) -> str:
    """Return the recommendation's reason, and the `--row` of the highest mean unless that is `row_name`."""
    lines = [analysis.recommendation.reason]
    if winner := analysis.winner:
        lines = [f"Recommended: '{winner.row.name}'. {lines[0]}"]
    # With `selection`, the means are test scores, and a row must not be selected by them.
    if analysis.feasible_rows and not analysis.study.selection:
        highest_name = analysis.find_row_with_highest_mean(analysis.feasible_rows).row.name
        if highest_name != row_name:
            separator = "=" if highest_name.startswith("-") else " "  # Else argparse parses the name as an option.
            option = f"--row{separator}{shlex.quote(highest_name)}"
            lines.append(f"For the row with the highest mean {analysis.study.objective}, pass {option}")
    return "\n".join(lines)


def write_recipe(path: Path, recipe: dict[str, Any], parts: PartsFile | None = None) -> None:
    """Write `recipe` to `path`. An unmodified export is overwritten; any other existing file raises `InputError`.

    A copy of `parts` is written to its directory and named in `recipe`, so edits to the original do not affect it.
    """
    if path.exists() and not _is_unmodified_export(path):
        raise InputError(f"{path} exists and is not an unedited export; remove it, or pass another --to")
    if parts:
        recipe["parts"] = str(write_parts_snapshot(parts, path.parent, keep_name=False))
        recipe["provenance"]["checksum"] = _compute_checksum(recipe)
    write_atomically(path, _serialize_recipe(recipe))


def _compute_checksum(recipe: dict[str, Any]) -> str:
    return hash_values({key: value for key, value in recipe.items() if key != "provenance"})[:12]


def _serialize_recipe(recipe: dict[str, Any]) -> bytes:
    writer = YAML(typ="safe", pure=True)
    writer.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    # No line wrapping: ruamel.yaml would wrap inside a key of a flow mapping, which it then cannot parse.
    writer.default_flow_style, writer.width = None, sys.maxsize
    writer.dump(recipe, buffer := io.BytesIO())
    return buffer.getvalue()


def _is_unmodified_export(path: Path) -> bool:
    """The checksum detects edited values. Serialising them again detects other edits, such as comments."""
    try:
        document = read_yaml(path)
        if document["provenance"]["checksum"] != _compute_checksum(document):
            return False
    except InputError, KeyError, TypeError:
        return False
    # Whitespace is ignored: editors and git change line endings, and earlier releases wrapped lines.
    return path.read_bytes().removeprefix(codecs.BOM_UTF8).split() == _serialize_recipe(document).split()
