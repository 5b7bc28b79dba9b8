"""A study's parts source, space file, command and versions are unaffected by later edits."""

import base64
import json
import shlex
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch

import mdfe
from mdfe.errors import InputError
from mdfe.fingerprint.versions import get_software_versions
from mdfe.inference.embedder import generate_probe_images
from mdfe.io.recipe_file import read_recipe
from mdfe.recipe import Recipe
from mdfe.training import final, session
from mdfe.training.final import FinalTrainingPaths, train_final_model
from reports.analysis.ranking import analyze_study
from reports.rendering.html import render_report
from reports.rendering.methodology import describe_training_versions, list_differing_versions
from reports.rendering.recipe_export import build_exported_recipe, write_recipe
from reports.tracking.final_runs import find_code_edits
from search.execution.model_export import export_model
from search.execution.request import create_request
from search.run import create_parser
from search.storage.studied_parts import get_parts_file_used_by_study
from tests.support.commands import ROOT, get_trial_scores, run_command, run_json_command, write_file
from tests.support.driver import plan_run

PARTS = """
from torch import nn
class Block(nn.Module):  # </pre><script>é & "quotes"
    def __init__(self, channels):
        super().__init__()
    def forward(self, x):
        return x + (x - 1).relu()
"""
SPACE = """parts: ../library/blocks.py
base: {epochs: 1, steps_per_epoch: 2, attention: none}
rows: {own: {attention: Block}}
"""
TINY = {"pretrained": False, "width": 0.125, "image_size": 32, "padding": 2}


class ReportParser(HTMLParser):
    """Extracts the downloads of a report page, and the text of each `pre` element."""

    def __init__(self, page):
        super().__init__()
        self.downloads, self.blocks, self._block_id = {}, {}, None
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self._block_id = attributes.get("id", len(self.blocks)) if tag == "pre" else None
        if "download" in attributes:
            self.downloads[attributes["download"]] = base64.b64decode(attributes["href"].partition(",")[2])

    def handle_endtag(self, tag):
        self._block_id = None

    def handle_data(self, data):
        if self._block_id is not None:
            self.blocks[self._block_id] = data


@pytest.fixture
def space():
    write_file("library/blocks.py", PARTS)
    return write_file("spaces/own.yaml", SPACE)


def replace_in_parts_file(old, new):
    write_file("library/blocks.py", PARTS.replace(old, new))


def export_custom_part_model(finished_run, directory):
    analysis = analyze_study(finished_run.study.create_record())
    summary = next(summary for summary in analysis.ranking if summary.row.name == "own")
    return export_model(analysis.study, summary, None, finished_run.controller.store, Path(directory))


def test_an_export_trains_the_studied_source_and_an_edit_of_it_is_recorded(space, demo, cache, monkeypatch):
    monkeypatch.setattr(final, "validate_components_in_subprocess", lambda recipes, data: None)  # It is slow.
    analysis = analyze_study(plan_run(space).run_jobs().study.create_record())
    row = analysis.study.rows[1]
    replace_in_parts_file("relu", "tanh")
    for _ in range(2):  # An unedited export is replaced.
        parts = get_parts_file_used_by_study(analysis.study, row, Path("runs"), None)
        write_recipe(Path("best.yaml"), build_exported_recipe(analysis, "experiment", "own"), parts)

    def train_export(directory):
        values, provenance = read_recipe(Path("best.yaml"))
        return train_final_model(
            Recipe(**values | TINY), demo, FinalTrainingPaths(cache, Path(directory), "absent"), provenance
        )

    studied = train_export("studied")
    assert (studied["parts_file"], Path("studied/blocks.py").read_text()) == ("blocks.py", PARTS)
    assert "edited" not in studied["provenance"]
    assert find_code_edits(row, studied) == {}
    assert find_code_edits(replace(row, components={}), studied) == {"parts": ("studied file", "unverified file")}

    (snapshot,) = Path().glob("blocks-*.py")
    snapshot.write_text(PARTS.replace("relu", "tanh"))
    edited = train_export("edited")
    assert (edited["provenance"]["edited"], edited["provenance"]["winner"]) == (["attention Block"], False)
    assert "scores" not in edited["provenance"]
    assert list(find_code_edits(row, edited)) == ["attention Block (hash)"]
    with pytest.raises(InputError, match=r"is an edited copy of blocks\.py"):
        write_recipe(Path("best.yaml"), build_exported_recipe(analysis, "experiment", "own"), parts)
    with pytest.raises(InputError, match="the code of Block differs"):  # As 0.2.0 recorded it.
        get_parts_file_used_by_study(replace(analysis.study, provenance=None), row, Path("runs"), None)


def test_a_model_that_is_exported_after_keep_results_opens_with_both_sources(space):
    plan_run(space).run_jobs()
    replace_in_parts_file("(x - 1).relu()", "(x - 1).clamp(min=0)")
    rerun = plan_run(space, "--keep-results").run_jobs()
    assert rerun.controller.epochs_trained == 0
    model = export_custom_part_model(rerun, "model")
    assert (model.parts_path, model.parts_path.read_text()) == (Path("model/blocks.py").resolve(), PARTS)
    with pytest.raises(InputError, match="--parts FILE"):
        mdfe.load("model")
    images = generate_probe_images(2, 32)
    np.testing.assert_array_equal(
        *(mdfe.load("model", parts=path).embed(images) for path in (model.parts_path, "library/blocks.py"))
    )
    replace_in_parts_file("relu", "tanh")
    with pytest.raises(InputError, match="differs"):
        mdfe.load("model", parts="library/blocks.py")


def test_each_epoch_records_the_versions_that_trained_it(monkeypatch):
    installed = get_software_versions()
    assert list(installed) == ["mdfe-search", "Python", "torch", "torchvision", "timm", "Pillow", "numpy"]
    assert (installed["torch"], installed["numpy"]) == (torch.__version__, np.__version__)
    plan_run(write_file("a.yaml", "base: {epochs: 1, steps_per_epoch: 1}")).run_jobs()
    monkeypatch.setattr(session, "get_software_versions", lambda: installed | {"timm": "99"})
    analysis = analyze_study(plan_run("a.yaml", "--set=epochs=3").run_jobs().study.create_record())
    first, second = describe_training_versions(analysis)
    assert f"timm {installed['timm']}, " in first
    assert "timm 99, " in second
    assert [line.partition(": ")[2] for line in (first, second)] == [
        f"epochs {span} of 1 trial" for span in ("1 to 1", "2 to 3")
    ]
    assert list_differing_versions([analysis.trials[0].outcome]) == [f"timm {installed['timm']}", "timm 99"]


def test_the_report_holds_the_files_and_a_command_that_plans_the_same_keys(space, monkeypatch):
    space.write_text(SPACE, "utf-16", newline="\r\n")
    original = plan_run(
        space, "--set", "lr=0.01", "--seeds=2", "--output=elsewhere", curve=lambda recipe, epoch: 50
    ).run_jobs()
    (stored_command,) = Path("elsewhere/store/commands").iterdir()
    assert json.loads(stored_command.read_bytes())["parts"] == {"name": "blocks.py", "text": PARTS}
    monkeypatch.setattr("reports.rendering.figures.generate_plots", lambda *arguments: [])  # Slow, and not under test.
    report = ReportParser(render_report(analyze_study(original.study.create_record()), None, "")["index.html"].decode())
    assert "\n" + PARTS in report.blocks.values()

    monkeypatch.chdir(write_file("empty/own.yaml", "").parent)
    for name, content in report.downloads.items():
        Path(name).write_bytes(content)
    repeated = plan_run(*shlex.split(report.blocks["repeat-command"])[3:], curve=lambda recipe, epoch: 0)
    assert [trial.key for trial in repeated.trials] == [trial.key for trial in original.trials]
    assert len(repeated.controller.plan.waiting) == 4


def test_the_recorded_command_has_no_credentials(space):
    arguments = create_parser().parse_args([str(space), "--tracking-uri", "https://user:secret@example.org", "--json"])
    provenance = create_request(arguments).spaces[0][0].provenance
    assert shlex.split(provenance.command)[3:] == [
        str(space),
        "--output=runs",
        "--tracking-uri=https://***@example.org",
    ]
    assert "example.org" not in provenance.repeat_command


@pytest.mark.parametrize("module", ["search", "mdfe.train"])
def test_version_prints_the_version(module):
    assert run_command(module, "--version").stdout == f"mdfe-search {mdfe.__version__}\n"


@pytest.mark.slow
def test_a_study_whose_part_patches_torch_and_reads_the_model_caches_repeats_from_its_report(space, monkeypatch):
    """One worker runs the rows in order, so the row `after` follows the patch."""
    write_file("home/.cache/torch/hub/scale", "2")
    write_file("home/.cache/huggingface/hub/scale", "3")
    prelude = (ROOT / "tests/mdfe/components/samples/patching_prelude.txt").read_text()
    write_file("library/blocks.py", prelude + PARTS.replace("x + ", "SCALE * x + "))
    space.write_text(SPACE.replace("}}", "}, after: {lr: 0.001}}"))
    environment = {"HOME": str(Path("home").resolve())}
    for name in ("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    original = run_json_command("search.run", space, "--max-concurrent=1", env=environment)
    unpatched = (
        plan_run(write_file("clean.yaml", SPACE.split("\n")[1]), "--set=lr=0.001", "--output=clean")
        .run_jobs()
        .trials[0]
    )
    assert get_trial_scores(original)["after", 0][0] == unpatched.outcome.scores["mAP"]

    report = ReportParser(Path(original["report"]).read_text())
    monkeypatch.chdir(write_file("empty/own.yaml", "").parent)
    for name, content in report.downloads.items():
        Path(name).write_bytes(content)
    repeated = run_json_command(*shlex.split(report.blocks["repeat-command"])[2:], env=environment)
    assert (repeated["epochs_trained"], get_trial_scores(repeated)) == (3, get_trial_scores(original))
