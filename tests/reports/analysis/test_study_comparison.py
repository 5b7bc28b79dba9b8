"""Paired comparisons between studies."""

from dataclasses import replace

import numpy as np
import pytest

from reports.analysis.ranking import analyze_study
from reports.analysis.study_comparison import compare_studies
from reports.rendering.comparison import build_study_comparison_json, list_comparison_findings, list_comparison_notes
from reports.schema import TrialState
from tests.support.study_records import (
    create_confirmed_search,
    create_row,
    create_row_with_worse_late_seeds,
    create_study,
)


def compare_records(**studies):
    return compare_studies({name: analyze_study(study) for name, study in studies.items()})


def test_recommended_rows_get_the_interval_that_they_would_have_in_one_table():
    random = np.random.default_rng(0)
    poor_row, first_row, second_row = (create_row(k, x, random) for k, x in (("poor", 60), ("x", 70), ("y", 73)))
    reordered_row = replace(second_row, trials=second_row.trials[::-1])
    (comparison,), exclusion_reasons = compare_records(
        a=create_study([poor_row, first_row], scored="images"), b=create_study([reordered_row], scored="images")
    )
    (entry,) = build_study_comparison_json(comparison)
    expected = analyze_study(create_study([first_row, second_row])).table_rows[1].difference
    assert (entry["low"], entry["high"]) == pytest.approx(expected.interval)
    assert [entry[key] for key in ("experiment", "row", "against", "against_row")] == ["b", "y", "a", "x"]
    assert list_comparison_findings(comparison)[0].startswith("“b: y” is significantly better than “a: x”")
    assert exclusion_reasons == {}


def test_equal_seeds_are_paired_before_the_others():
    control, other = (create_row_with_worse_late_seeds("row", mean, 6) for mean in (70, 72))
    other = replace(other, trials=[other.trials[index] for index in (3, 0, 2)])
    control = replace(control, trials=[control.trials[index] for index in (0, 1, 3)])
    (comparison,), _ = compare_records(a=create_study([control], scored="i"), b=create_study([other], scored="i"))
    (entry,) = build_study_comparison_json(comparison)
    assert (entry["low"], entry["high"], entry["seeds"]) == pytest.approx((2, 2, 3), abs=0.1)


def test_open_search_is_represented_by_its_confirmation_seeds():
    grid = create_study([create_row("base", 65, np.random.default_rng(0), 4)], scored="images")
    search = replace(create_confirmed_search(), scored="images")
    (comparison,), _ = compare_records(grid=grid, search=search)
    (entry,) = build_study_comparison_json(comparison)
    assert (entry["difference"], entry["seeds"], entry["verdict"]) == (pytest.approx(6, abs=0.5), 3, "better")
    assert any("different seeds" in note for note in list_comparison_notes(comparison))


def test_studies_without_common_images_or_finished_rows_are_excluded_with_the_reason():
    random = np.random.default_rng(0)
    rows = [create_row("base", 70, random, 1)]
    (comparison,), exclusion_reasons = compare_records(
        other=create_study(rows, scored="other images"),
        a=create_study(rows, scored="images"),
        b=create_study(rows, scored="images", complete=False),
        legacy=create_study(rows),
        diverged=create_study([create_row("base", 70, random, status=TrialState.DIVERGED)], scored="images"),
    )
    assert [study.name for study in comparison.studies] == ["a", "b"]
    assert "needs 3 seeds" in list_comparison_findings(comparison)[0]
    assert "b has no recommendation" in list_comparison_notes(comparison)[1]
    expected = {"other": "scored on its images", "legacy": "does not identify", "diverged": "finished on all"}
    assert {name: text for name, text in expected.items() if text in exclusion_reasons[name]} == expected
