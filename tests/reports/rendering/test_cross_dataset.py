"""The table of `--score-on A B`."""

import csv
import io
import subprocess

import numpy as np
import pytest

from reports.analysis.ranking import analyze_study
from reports.rendering import cross_dataset, tables
from reports.schema import RowSelection, parse_table_options
from tests.support.commands import require_programs, write_file
from tests.support.study_records import create_row, create_study

MEANS_BY_DATASET = {"north": {"base": 60, "a": 70, "b": 50}, "<b>50%_&</b>": {"base": 30, "a": 20, "b": 40}}
SELECTION = RowSelection(
    split="validation", dataset="crops", row="a", scores={"base": 80, "a": 85, "b": 75}, study="made_up"
)


def create_cross_dataset_analyses(**changes):
    random = np.random.default_rng(0)
    return [
        analyze_study(
            create_study(
                [create_row(name, mean, random, confirms=bool(changes.get("design"))) for name, mean in means.items()],
                name=f"made_up on {dataset}",
                split="test",
                evaluation_dataset=dataset,
                selection=SELECTION,
                notes=["Shared note.", *["Own note."] * (dataset == "north")],
                **changes,
            )
        )
        for dataset, means in MEANS_BY_DATASET.items()
    ]


@pytest.mark.parametrize("changes", [{}, {"design": "optimize"}], ids=["rows in space order", "rows sorted by score"])
def test_each_column_group_equals_the_table_of_its_dataset(changes):
    analyses = create_cross_dataset_analyses(**changes)
    table = cross_dataset.build_cross_dataset_table(analyses)
    assert table.group_spans == [("", 1), ("crops, validation", 1), ("north, test", 4), ("<b>50%_&</b>, test", 4)]
    assert {cells[0]: cells[1] for cells in table.rows} == {"base": "80.00", "a": "85.00", "b": "75.00"}
    for start, analysis in zip((2, 6), analyses, strict=True):
        expected = tables.build_results_table(analysis, ["mAP", "Rank1", "difference", "verdict"])
        assert table.header[start : start + 4] == expected.header[-4:]
        assert {cells[0]: cells[start : start + 4] for cells in table.rows} == {
            cells[0]: cells[-4:] for cells in expected.rows
        }
    assert {(table.rows[row][0], column) for row, column in table.bold_cells} == {
        ("a", 2),
        ("a", 3),
        ("b", 6),
        ("b", 7),
    }


def test_table_options_select_the_columns_of_each_group():
    analyses = create_cross_dataset_analyses(table=parse_table_options("Rank5,flops", "Transfer", "tab:transfer"))
    table = cross_dataset.build_cross_dataset_table(analyses)
    assert (table.header, table.label) == (["Configuration", "mAP", "Rank5", "Rank5"], "tab:transfer")
    assert table.caption.startswith("Transfer. Trained on crops")


def test_report_files_name_and_escape_each_dataset(capsys):
    analyses = create_cross_dataset_analyses()
    files = {name: content.decode() for name, content in cross_dataset.render_cross_dataset_report(analyses).items()}
    assert '<th colspan="4">&lt;b&gt;50%_&amp;&lt;/b&gt;, test</th>' in files["index.html"]
    assert "<li>Shared note.</li><li>north: Own note.</li>" in files["index.html"]
    assert "“a” is recommended. It was selected on the validation split of crops." in files["index.html"]
    assert "| mAP (north, test) |" in files["table.md"]
    assert r"\cmidrule(lr){2-2}\cmidrule(lr){3-6}\cmidrule(lr){7-10}" in files["table.tex"]
    lines = csv.DictReader(io.StringIO(files["table.csv"]))
    assert {(line["dataset"], line["configuration"]): float(line["mAP"]) for line in lines} == pytest.approx(
        {(dataset, name): mean for dataset, means in MEANS_BY_DATASET.items() for name, mean in means.items()}, abs=1
    )
    cross_dataset.print_cross_dataset_table(analyses)
    _, groups, headings, *_ = "".join(capsys.readouterr()).strip().splitlines()
    assert groups.split()[::2] == ["crops,", "north,", "north,", "<b>50%_&</b>,", "<b>50%_&</b>,"]
    assert headings.split() == ["Configuration", "mAP", "mAP", "Verdict", "mAP", "Verdict"]


@pytest.mark.slow
@require_programs("pdflatex")
def test_latex_with_column_groups_compiles():
    write_file(
        "table.tex", cross_dataset.render_cross_dataset_report(create_cross_dataset_analyses())["table.tex"].decode()
    )
    write_file("paper.tex", r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}")
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    assert subprocess.run(command, stdin=subprocess.DEVNULL, check=False).returncode == 0
