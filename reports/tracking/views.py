"""Saved views of MLflow's run table, which by default shows no score and no parameter.

There is no API for them. The tag, its JSON and the link are those of the UI's own "Share" button; a browser test
checks them.
"""

import json
from collections.abc import Mapping

from reports.schema import METRICS, StudyRecord
from reports.tracking.runs import (
    CONFIRMATION_TAG,
    CURRENT_TAG,
    EDITED_TAG,
    FINAL_ROW,
    ROW_TAG,
    STATUS_TAG,
    TEST_METRIC_PREFIX,
    VERDICT_TAG,
    WINNER_TAG,
    format_bundle_tags,
)

_TAG_PREFIX = "mlflow.sharedViewState."
RANKED_VIEW_TAG, FINALS_VIEW_TAG = f"{_TAG_PREFIX}ranked", f"{_TAG_PREFIX}finals"
_TEST_COLUMNS = [f"metrics.`{TEST_METRIC_PREFIX}{metric}`" for metric in METRICS]


def build_ranked_view(study: StudyRecord) -> str:
    """Show the study's runs, the best first. Until it is complete, include those that have not finished."""
    recipes = [row.recipe for row in study.rows]
    keys = dict.fromkeys(key for recipe in recipes for key in recipe)
    varied_keys = [key for key in keys if any(recipe.get(key) != recipes[0].get(key) for recipe in recipes)]
    # At 1,280 px only three columns fit next to the run's name.
    columns = [f"tags.`{WINNER_TAG if study.complete else STATUS_TAG}`", f"metrics.`{study.objective}`"]
    columns += [f"tags.`{CONFIRMATION_TAG}`"] * (study.design == "optimize") + [f"tags.`{VERDICT_TAG}`"]
    columns += [f"metrics.`{metric}`" for metric in METRICS]
    columns += _TEST_COLUMNS + ["metrics.`epoch`"] * (not study.complete)
    columns += [f"params.`{key}`" for key in (*varied_keys, "seed")]
    columns += [f"tags.`{tag}`" for row in study.rows for tag in format_bundle_tags(row)]
    search_filter = f"tags.`{CURRENT_TAG}` = 'true'" + f" and tags.{STATUS_TAG} = 'finished'" * study.complete
    return _serialize_view(list(dict.fromkeys(columns)), search_filter, f"metrics.`{study.objective}`")


def build_finals_view() -> str:
    """Show the final trainings alone. In the ranked view they come last, which in a large study is many pages down."""
    columns = [*_TEST_COLUMNS, "tags.`dataset`", f"tags.`{EDITED_TAG}`"]
    return _serialize_view(
        columns, f"tags.`{ROW_TAG}` = '{FINAL_ROW}' and tags.split = 'test'", "attributes.start_time"
    )


def format_view_link(experiment_id: str, tags: Mapping[str, str], view_tag: str) -> str:
    """Link to the view, or to the plain table if a user has deleted the view."""
    view_parameter = f"viewStateShareKey={view_tag.removeprefix(_TAG_PREFIX)}&" if view_tag in tags else ""
    return f"#/experiments/{experiment_id}/runs?{view_parameter}workflowType=machine_learning"


def _serialize_view(columns: list[str], search_filter: str, sort_key: str) -> str:
    view = {"selectedColumns": columns, "searchFilter": search_filter, "orderByKey": sort_key, "orderByAsc": False}
    return json.dumps(view | {"columnOrder": columns})
