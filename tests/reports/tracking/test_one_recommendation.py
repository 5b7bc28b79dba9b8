"""Terminal, JSON, report, MLflow and both exports name the same row."""

import csv
import html
import re
from argparse import Namespace
from pathlib import Path
from unittest.mock import Mock

import pytest

from mdfe.errors import InputError
from mdfe.io.yaml_file import read_yaml
from reports.__main__ import regenerate_reports_and_comparisons
from reports.analysis.config_summary import ConfigSummary
from reports.analysis.ranking import analyze_study
from reports.rendering import json_output
from search.export import export_study
from search.status import show_status
from tests.support.recording import record_study
from tests.support.study_records import compute_expected_recommendation, generate_study

STUDY_COUNT = 16
RECOMMENDED_ROW = r'<tr class="recommended">\s*<t[dh][^>]*>(.*?)<'


class ModelRequested(Exception):
    """Ends `search.export --model` once it has selected a row: generated studies have no checkpoints."""


def create_arguments(**values):
    defaults = {
        "output": Path("runs"),
        "tracking_uri": None,
        "storage": None,
        **dict.fromkeys(("columns", "caption", "latex_caption", "label", "max_parameters", "max_flops")),
    }
    return Namespace(**defaults | {"row": None, "model": None, "seed": None, "to": Path("best.yaml")} | values)


def parse_recommended_rows_from_advice(text):
    if "Keep the reference." in text:
        return ["base"]
    return re.findall(r"Use “(.*?)”\. ", text)


def run_exports_and_list_rows(study_name, export_model):
    """Return the rows that the recipe export and the model export select; two empty lists if both refuse."""
    try:
        export_study(create_arguments(study=study_name))
    except InputError:
        with pytest.raises(InputError, match="name a --row"):
            export_study(create_arguments(study=study_name, model=Path("model")))
        return [], []
    with pytest.raises(ModelRequested):
        export_study(create_arguments(study=study_name, model=Path("model")))
    provenance = read_yaml(Path("best.yaml"))["provenance"]
    model_rows = [argument.row.name for argument in export_model.call_args.args if isinstance(argument, ConfigSummary)]
    return [provenance["row"]] * provenance["winner"], model_rows


def test_every_output_names_the_same_row(tracking, monkeypatch, capsys):
    monkeypatch.setattr("reports.rendering.figures.generate_plots", lambda analysis, curve: [])
    monkeypatch.setattr("search.execution.model_export.export_model", export_model := Mock(side_effect=ModelRequested))
    rules, statuses, has_tie = set(), set(), False
    for seed in range(STUDY_COUNT):
        record = generate_study(seed)
        experiment_id = record_study(tracking, record).experiment_id
        verdicts = {
            entry["row"]: entry["verdict"] for entry in json_output.build_comparisons_json(analyze_study(record))
        }
        rule, expected = compute_expected_recommendation(record, verdicts)
        capsys.readouterr()
        report_json, _ = regenerate_reports_and_comparisons(create_arguments(study=[record.name]))
        terminal_text, page = capsys.readouterr().out, Path(report_json["report"])
        status_json, _ = show_status(create_arguments(study=[record.name]))
        table = csv.DictReader(page.with_name("table.csv").read_text().splitlines())
        tagged_runs = tracking.client.search_runs([experiment_id], "tags.winner = 'true'")
        outputs = {
            "terminal": parse_recommended_rows_from_advice(terminal_text),
            "reports --json": [entry["row"] for entry in report_json["recommendations"] if entry["row"]],
            "status --json": [entry["row"] for entry in status_json["recommendations"] if entry["row"]],
            "page advice": parse_recommended_rows_from_advice(
                html.unescape(re.search("What to do:.*", page.read_text())[0])
            ),
            "page table": [html.unescape(name) for name in re.findall(RECOMMENDED_ROW, page.read_text())],
            "table.csv": [line["configuration"].removeprefix("'") for line in table if line["recommended"] == "True"],
            "MLflow": list({run.data.tags["row"] for run in tagged_runs}),
        }
        outputs["recipe export"], outputs["model export"] = run_exports_and_list_rows(record.name, export_model)
        assert outputs == {name: [expected] if expected else [] for name in outputs}, seed
        rules.add(rule)
        statuses |= {trial.outcome.status for row_record in record.rows for trial in row_record.trials}
        has_tie |= any(row_record.name.startswith("tie") for row_record in record.rows)
    assert (len(rules), statuses, has_tie) == (5, {"finished", "failed", "diverged", "pruned"}, True)
