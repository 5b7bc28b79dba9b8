"""`reports` and `search.export` on recorded studies."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from reports.storage.report_files import Report
from tests.support.recording import save_study
from tests.support.study_records import create_row, create_study, create_two_objective_search


def save_single_row_study(name, mean, scored="images"):
    return save_study(create_study([create_row("base", mean, np.random.default_rng(mean))], name=name, scored=scored))


@pytest.fixture
def without_figures(monkeypatch):
    monkeypatch.setattr("reports.rendering.figures.generate_plots", lambda analysis, get_curve: [])


def test_reports_compares_the_studies_with_the_same_images_and_writes_every_report(command, without_figures):
    for values in ("a", 70), ("b", 75), ("c", 80, "other images"):
        save_single_row_study(*values)
    document, output = command("reports", "a", "b", "c", "a (crops)")
    (entry,) = document["comparisons"]
    assert (entry["study"], entry["against"], entry["verdict"]) == ("b", "a (crops)", "better")
    interval = f"{entry['low']:+.2f} to {entry['high']:+.2f}"
    assert interval in output
    assert interval in Path(entry["report"]).read_text()
    assert Path(entry["report"]).with_name("differences.pdf").exists()
    assert list(document["not_compared"]) == ["c (crops)"]
    assert all(Path(document["reports"][name]).exists() for name in "abc")


def test_table_options_apply_to_the_next_run_until_they_are_cleared(command, without_figures):
    save_single_row_study("a", 70)
    document, _ = command("reports", "a", "--columns=Rank1", r"--latex-caption=$\beta$", "--label=tab:own")
    (table_path := Path(document["report"]).with_name("table.tex")).unlink()
    Report(save_single_row_study("a", 71), reuse=True).write_to_workspace(Path("runs").resolve())
    latex = table_path.read_text()
    assert [text in latex for text in (r"Configuration & Rank1 \\", r"\caption{$\beta$.", "{tab:own}")] == [True] * 3
    command("reports", "a", "--latex-caption=")
    assert [text in table_path.read_text() for text in (r"\beta", "{tab:own}")] == [False, True]


def test_export_takes_a_cost_limit(command):
    save_study(replace(create_two_objective_search(), name="a"))
    for limit, expected in ("2G", "medium"), ("1.9e9", "small"), ("8000m", "large"):
        document, output = command("search.export", "a", "--max-flops", limit, "--max-parameters", "24M")
        assert document["provenance"]["row"] == expected
        assert document["provenance"]["reason"] in output
    for arguments, message in (
        (["--max-flops=4.1"], "the cheapest has 1,000,000,000 FLOPs"),
        (["--max-flops=2G", "--row=small"], "cannot be combined"),
        *(([f"--max-parameters={text}"], "expected a count") for text in ("", "M", "nan", "inf", "-1", "12,5M")),
    ):
        assert message in command("search.export", "a", *arguments, code=2)[1]
