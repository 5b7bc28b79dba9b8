import contextlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from mdfe.errors import InputError
from mdfe.io.yaml_file import read_yaml
from reports.analysis.ranking import analyze_study
from reports.rendering.recipe_export import build_exported_recipe, write_recipe
from reports.schema import RowSelection
from tests.support.commands import write_file
from tests.support.study_records import (
    SPECIAL_CHARACTER_NAMES,
    create_row,
    create_study,
    create_two_objective_search,
    replace_flops,
)


def test_export_uses_the_mean_and_refuses_unfinished_studies_and_edited_files():
    random = np.random.default_rng(0)
    outlier_row = create_row("outlier", 69, random)
    outlier_row.trials[0] = create_row("", 73, random).trials[0]
    study = create_study([create_row("steady", 71, random), outlier_row])
    recipe = build_exported_recipe(analyze_study(study), "experiment")
    assert recipe["provenance"]["row"] == "steady"
    unfinished = analyze_study(replace(study, complete=False))
    with pytest.raises(InputError, match="not finished"):
        build_exported_recipe(unfinished, "experiment")
    assert not build_exported_recipe(unfinished, "experiment", "outlier")["provenance"]["winner"]
    for _ in range(2):
        write_recipe(Path("best.yaml"), recipe)
    write_file("best.yaml", Path("best.yaml").read_text().replace("r: 8", "r: 4"))
    with pytest.raises(InputError, match="not an unedited export"):
        write_recipe(Path("best.yaml"), recipe)


@pytest.mark.parametrize(
    ("status", "design", "message"),
    [("failed", "grid", "1 trial of made_up failed"), (None, "optimize", "compared with the reference")],
)
def test_without_a_recommendation_only_a_named_row_is_exported(status, design, message):
    random = np.random.default_rng(0)
    rows = [create_row("a", 70, random), *([create_row("b", 90, random, status=status)] if status else [])]
    analysis = analyze_study(create_study(rows, design=design))
    with pytest.raises(InputError, match=message):
        build_exported_recipe(analysis, "experiment")
    assert not build_exported_recipe(analysis, "experiment", "a")["provenance"]["winner"]


@pytest.mark.parametrize(
    ("edit", "is_protected"),
    [
        (lambda text: "# Sent to the reviewers\n" + text, True),
        (lambda text: text.replace("r: 8\n", "r: 8 # Try 4\n"), True),
        (lambda text: text + "#\n", True),
        (lambda text: "\ufeff" + text.replace("\n", "\r\n"), False),
        (lambda text: text, False),
    ],
)
@pytest.mark.parametrize("name", [*SPECIAL_CHARACTER_NAMES, "010", "1e-4", "no", "a # b " * 30])
def test_comments_count_as_edits_and_line_endings_do_not(name, edit, is_protected):
    study = create_study([create_row(name, 70, np.random.default_rng(0), beta=5e-5)], name=name)
    recipe, path = build_exported_recipe(analyze_study(study), "experiment"), Path("best.yaml")
    write_recipe(path, recipe)
    written = path.read_bytes()
    path.write_bytes(edited := edit(written.decode()).encode())
    with pytest.raises(InputError, match="not an unedited export") if is_protected else contextlib.nullcontext():
        write_recipe(path, recipe)
    assert path.read_bytes() == (edited if is_protected else written)


def test_export_with_spaces_in_provenance_keys_round_trips():
    recipe = build_exported_recipe(
        analyze_study(create_study([create_row("a", 70, np.random.default_rng(0))])), "experiment"
    )
    for length in range(1, 60):  # Moves the keys across the column at which a writer would wrap the line.
        recipe["provenance"]["components"] = {f"identity loss number {index}": "f" * length for index in range(8)}
        write_recipe(path := Path(f"{length}.yaml"), recipe)
        assert read_yaml(path)["provenance"]["components"] == recipe["provenance"]["components"]


def create_study_with_varied_flops(**changes):
    random = np.random.default_rng(0)
    rows = {"base": (70, 400), "large": (80, 800), "medium": (75, 600), "small": (65, 200), "tiny": (60, 100)}
    rows["unknown cost"] = (78, 0)
    return create_study([replace_flops(create_row(k, mean, random), x) for k, (mean, x) in rows.items()], **changes)


@pytest.mark.parametrize(("limit", "expected"), [(800, "large"), (799, "medium"), (599, "base"), (399, "small")])
def test_cost_limit_selects_the_best_row_within_it(limit, expected):
    recipe = build_exported_recipe(
        analyze_study(create_study_with_varied_flops()), "experiment", limits={"flops": limit}
    )
    provenance = recipe["provenance"]
    assert (provenance["row"], provenance["winner"]) == (expected, expected == "large")
    assert f"at most {limit} FLOPs" in provenance["reason"]


def test_cost_limit_can_select_an_unconfirmed_row_and_says_so():
    recipe = build_exported_recipe(analyze_study(create_two_objective_search()), "experiment", limits={"flops": 5e9})
    assert recipe["provenance"]["row"] == "medium"
    assert "not confirmed" in recipe["provenance"]["reason"]


@pytest.mark.parametrize(
    ("changes", "limits", "message"),
    [
        ({}, {"flops": 99}, "at most 99 FLOPs; the cheapest has 100 FLOPs"),
        ({}, {"parameters": 1e6}, "the cheapest has 24,000,000 parameters"),
        ({"complete": False}, {"flops": 800}, "not finished"),
        ({"constraints": {"parameters": 1}}, None, "satisfies its constraints"),
        ({"selection": RowSelection(split="validation", dataset="d", row="base", scores={})}, {"flops": 800}, "biases"),
    ],
)
def test_export_without_an_eligible_row_names_the_cause(changes, limits, message):
    with pytest.raises(InputError, match=message):
        build_exported_recipe(analyze_study(create_study_with_varied_flops(**changes)), "experiment", limits=limits)
