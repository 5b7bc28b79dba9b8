"""Workspaces of earlier releases open whole, train nothing again, and give the old scores."""

import csv
import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

from mdfe.device.hardware import Hardware
from mdfe.fingerprint.equivalence import FIRST_RELEASE, CodeEquivalence, to_first_release_fingerprint
from mdfe.fingerprint.keys import compute_fingerprint, compute_recipe_key
from mdfe.fingerprint.releases import load_releases
from mdfe.recipe import Recipe
from search.execution.cache_miss_reasons import explain_cache_misses
from search.storage.migrations import InitialWeightsAudit
from search.storage.result_store import STORE_FORMAT, ResultStore
from search.storage.search_log import read_all_logs
from tests.support.commands import list_mlflow_runs, require_programs, run_command, run_json_command, write_file
from tests.support.driver import plan_run, train_in_process
from tests.support.old_workspaces import FIXTURE_DIRECTORY, RELEASES, WIDTH_SETTING, extract_workspace

pytestmark = pytest.mark.slow


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture
def expected(release):
    """The outputs of the release's commands. Its project is in the working directory, so it has been moved."""
    return extract_workspace(release)


def list_grid_trials(document):
    return [trial for trial in document["trials"] if trial["study"] == "grid"]


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def assert_outputs_match_release_scores(run_json, expected, output_directory):
    """Check status, the report and both exports against the grid as the release scored it."""
    trials = list_grid_trials(expected["run"])
    means = {
        trial["row"]: np.mean([other["mAP"] for other in trials if other["row"] == trial["row"]]) for trial in trials
    }
    grid_status, open_status = run_json("search.status", "grid", "open")["studies"]
    assert {entry["row"]: entry["score"] for entry in grid_status["ranking"]} == pytest.approx(means)
    assert (grid_status["state"], grid_status["epochs"], open_status["state"]) == ("finished", 24, "stopped")
    page = Path(run_json("reports", "grid")["report"])
    table = csv.DictReader(page.with_name("table.csv").read_text().splitlines())
    assert {row["configuration"]: float(row["mAP"]) for row in table} == pytest.approx(means, abs=0.01)
    assert page.with_name("curves.png").is_file()
    provenance = expected["export"]["provenance"]  # Of the highest mean, which may not be the recommended row.
    recipe = run_json("search.export", "grid", "--row", provenance["row"], "--to", f"{output_directory}.yaml")
    assert recipe["recipe"].items() >= expected["export"]["recipe"].items()
    assert recipe["provenance"]["scores"] == provenance["scores"]
    model = run_json("search.export", "grid", "--row", trials[0]["row"], "--model", output_directory)
    assert (model["seed"], model["mAP"]) == (trials[0]["seed"], trials[0]["mAP"])
    return page


def test_status_reports_and_exports_give_the_old_scores_also_without_mlflow(expected, command):
    """The first call migrates a workspace of an earlier format."""
    assert_outputs_match_release_scores(lambda *arguments: command(*arguments)[0], expected, "first")
    assert json.loads(Path("runs/store/format.json").read_bytes())["format"] == STORE_FORMAT
    assert command("search.record", "final")[0].items() >= expected["record"].items()
    Path("runs/mlflow.db").unlink()
    shutil.rmtree("runs/mlflow-artifacts")
    assert_outputs_match_release_scores(lambda *arguments: command(*arguments)[0], expected, "second")
    assert Path("first/model.safetensors").read_bytes() == Path("second/model.safetensors").read_bytes()
    assert not Path("runs/mlflow.db").exists()

    train_in_process("grid.yaml", WIDTH_SETTING)
    document, _ = command("search.run", "grid.yaml", WIDTH_SETTING)
    runs = {run.data.tags["key"]: run for run in list_mlflow_runs()}
    assert {key: (run.data.metrics["mAP"], run.data.metrics["epoch"]) for key, run in runs.items()} == {
        trial["key"]: (trial["mAP"], 4) for trial in document["trials"]
    }
    assert len(list(Path("runs/mlflow-artifacts").rglob("report/index.html"))) == 1


@require_programs("unshare", root=True)
@pytest.mark.parametrize(("release", "is_migrated"), [("0.1.0", False), ("0.2.0", True)])
def test_a_read_only_workspace_gives_status_reports_and_exports(expected, command, is_migrated):
    if is_migrated:
        command("search.status")
    prefix = ["unshare", "--mount", "sh", "-c", 'mount --bind -o ro runs runs && exec "$@"', "sh"]
    files, environment = read_files("runs"), {"TMPDIR": str(write_file("temporary/file", "").parent)}
    page = assert_outputs_match_release_scores(
        lambda *arguments: run_json_command(*arguments, prefix=prefix, env=environment), expected, "model"
    )
    assert (page.is_relative_to(environment["TMPDIR"]), read_files("runs")) == (True, files)


def test_nothing_trains_again_and_the_interrupted_search_resumes(release, expected, command):
    old_entries, old_run_ids = (
        read_all_logs(ResultStore("runs/store"))[0],
        {run.info.run_id for run in list_mlflow_runs()},
    )
    files = read_files("runs/store")
    assert command("search.run", "grid.yaml", WIDTH_SETTING, "--dry-run")[0]["epochs_to_train"] == 0
    assert read_files("runs/store") == files
    command("search.clean")

    grid = train_in_process("grid.yaml", WIDTH_SETTING)
    assert grid["epochs_trained"] == 0
    old_trials, key_length = list_grid_trials(expected["run"]), 32 if release == FIRST_RELEASE else None
    assert [trial["key"][:key_length] for trial in grid["trials"]] == [
        trial["key"][:key_length] for trial in old_trials
    ]
    if release != FIRST_RELEASE:  # Its demo had fewer validation images, so it is scored again.
        assert [trial["mAP"] for trial in grid["trials"]] == [trial["mAP"] for trial in old_trials]
        assert read_files("runs/store/results").items() <= files.items()

    search = train_in_process("open.yaml", WIDTH_SETTING)
    old_states = list(dict.fromkeys(entry.final_state_key for entry in old_entries))
    assert [trial["key"][:32] for trial in search["trials"]][: len(old_states)] == old_states
    spent_epochs = sum(entry.charged_epochs for entry in old_entries if entry.ended)
    all_epochs = sum(entry.charged_epochs for log in read_all_logs(ResultStore("runs/store")) for entry in log)
    assert 0 < search["epochs_trained"] <= all_epochs - spent_epochs <= 12 * 24 - spent_epochs

    document, _ = command("search.run", "grid.yaml", "open.yaml", WIDTH_SETTING)
    assert (document["epochs_trained"], len(document["reports"])) == (0, 2)
    assert old_run_ids <= {run.info.run_id for run in list_mlflow_runs()}
    assert (
        len({run.info.experiment_id for run in list_mlflow_runs()})
        == len({trial["study"] for trial in expected["run"]["trials"]}) + 1
    )
    assert command("search.export", "open", "--to=open-best.yaml")[0]["provenance"]["experiment"] == "open (demo)"


def test_the_final_model_gives_the_same_vectors_and_is_not_trained_again(expected, command, capsys):
    runpy.run_path(str(FIXTURE_DIRECTORY / "print_vectors.py"))
    np.testing.assert_allclose(json.loads(capsys.readouterr().out), expected["vectors"], atol=1e-5)
    document, messages = command("mdfe.train", "best.yaml", "--output=final", WIDTH_SETTING)
    assert "Resuming after epoch 4" in messages
    assert document["key"][:32] == expected["train"]["key"][:32]


def test_only_the_row_of_an_own_part_trains_again_unless_its_results_are_kept(command):
    """The changelog names it: the key now holds the whole parts file."""
    expected = [trial for trial in extract_workspace("0.2.0")["run"]["trials"] if trial["study"] == "gate"]
    model, _ = command("search.export", "gate", "--row=gate", "--model=model")
    assert model["mAP"] == expected[1]["mAP"]
    assert command("search.run", "gate.yaml", WIDTH_SETTING, "--dry-run")[0]["epochs_to_train"] == 2
    document, _ = command("search.run", "gate.yaml", WIDTH_SETTING, "--keep-results")
    assert (document["epochs_trained"], [trial["mAP"] for trial in document["trials"]]) == (
        0,
        [trial["mAP"] for trial in expected],
    )
    model, _ = command("search.export", "gate", "--row=gate", "--model=with-parts")
    assert Path(model["parts"]).read_text() == Path("parts.py").read_text()


def test_the_row_of_an_own_part_does_not_train_again_after_the_third_release(command):
    extract_workspace("0.3.0")
    assert command("search.run", "gate.yaml", WIDTH_SETTING, "--dry-run")[0]["epochs_to_train"] == 0


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_migration_that_is_killed_at_random_points_gives_the_same_store(expected):
    output = run_command("tests.programs.kill_migration", 15).stdout
    unbroken, *killed = map(json.loads, output.splitlines())
    (titles,) = unbroken["visible_titles"]
    assert {"grid (demo)", "open (demo)"} <= set(titles)
    assert len(killed) == 15 <= sum(result["kill_count"] for result in killed)
    for result in killed:
        assert (result["files"], result["visible_titles"]) == (unbroken["files"], [titles] * 3)


def test_the_keys_of_the_first_release_are_rebuilt():
    """Its weights equal those of 0.2.0, by that commit's own test."""
    equivalent_components = set()
    for values, expected_key in extract_workspace(FIRST_RELEASE)["keys"]:
        fingerprint = compute_fingerprint(Recipe(**values), "data", Hardware("cpu", "float32"))
        old_fingerprint = to_first_release_fingerprint(fingerprint)
        assert old_fingerprint.key == expected_key, values
        if not CodeEquivalence().find_changed_components(fingerprint, old_fingerprint):
            equivalent_components.update(fingerprint.code)
    assert equivalent_components == load_releases()[FIRST_RELEASE]["units"].keys()


def test_what_the_first_release_trained_from_random_weights_under_imagenets_key_is_found(command):
    """The fixture has no checkpoint to verify, so both trials that may have lacked their weights are trained again."""
    trials = extract_workspace(FIRST_RELEASE)["pairs"]["trials"]
    trials = {(trial["recipe"]["backbone"], trial["recipe"]["pretrained"]): trial for trial in trials}
    assert trials["mobilenet_v2", True]["mAP"] == trials["mobilenet_v2", False]["mAP"]
    assert "failed" in command("search.export", "pairs", "--output=pairs", code=2)[1]
    write_file("grid.yaml", "\n".join(Path("pairs.yaml").read_text().splitlines()[1:3]))
    run = plan_run("grid.yaml", "pairs.yaml", "--set=width=1", "--output=pairs", curve=lambda recipe, epoch: 50)
    assert "random weights" in " ".join(explain_cache_misses(run.controller))
    store, untrusted_pairs = run.controller.store, set()
    for pair, trial in trials.items():
        recipe = Recipe(**trial["recipe"])
        fingerprint_key = store.find_state_keys(recipe, trial["key"][:32])[0]
        if InitialWeightsAudit(store).is_untrusted(compute_recipe_key(recipe), fingerprint_key):
            untrusted_pairs.add(pair)
            assert fingerprint_key not in {planned.fingerprint.key for planned in run.trials}
    assert untrusted_pairs == {("mobilenet_v2", True), ("resnet50", True)}
