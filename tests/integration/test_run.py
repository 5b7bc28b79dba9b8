"""`search.run` from end to end, on real Ray and real MLflow."""

import contextlib
import json
import os
import random
import re
import shutil
import signal
import statistics
import subprocess
import time
from pathlib import Path

import psutil
import pytest

import search
from mdfe.io.recipe_file import read_recipe
from mdfe.recipe import RECIPE_FIELDS
from reports.schema import METRICS
from tests.support.commands import (
    ROOT,
    filter_running,
    get_trial_scores,
    list_mlflow_runs,
    require_programs,
    run_command,
    run_json_command,
    start_command,
    wait_for_exit,
    wait_until,
    write_file,
)
from tests.support.driver import train_in_process
from tests.support.private_network import create_private_network
from tests.support.reference_data import require_reference_data
from tests.support.source_edits import add_documented_attention_block

SPACE = (
    "name: small\nbase: {epochs: 6, warmup_epochs: 1}\nvary: {milestones: [[2], [4]], lr: [3.5e-4, 3e-3]}\nseeds: 3\n"
)
PAPER_TABLES = sorted(ROOT.glob("spaces/paper/table[3-8].yaml"))
require_strace = require_programs("unshare", "nsenter", "ip", "strace", root=True)


@pytest.fixture(scope="module")
def completed_study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("done")
    space = write_file(directory / "small.yaml", SPACE)
    return space, directory / "runs", run_json_command("search.run", space, cwd=directory)


def assert_recorded_in_mlflow(result, workspace="runs"):
    """Assert that MLflow has exactly one finished run for each trial of `result`, with the same scores."""
    runs = list_mlflow_runs(workspace)
    assert {(run.info.status, run.data.tags["status"]) for run in runs} == {("FINISHED", "finished")}
    recorded = [(run.data.tags["key"], *(run.data.metrics[metric] for metric in METRICS)) for run in runs]
    assert sorted(recorded) == sorted((trial["key"], *map(trial.get, METRICS)) for trial in result["trials"])


def assert_equals_reference(result, reference):
    """Assert that `result` and MLflow have the scores of `reference`, which is the result of another run."""
    assert result is not reference
    assert get_trial_scores(result) == get_trial_scores(reference)
    assert_recorded_in_mlflow(reference)


def test_every_trial_is_in_mlflow_with_its_recipe_losses_and_scores(completed_study):
    from reports.tracking.client import TrackingClient

    _, workspace, result = completed_study
    assert (result["epochs_planned"], result["epochs_trained"]) == (90, 66)
    assert "demo" in Path(result["report"]).read_text()
    assert {path.suffix for path in Path(result["report"]).parent.iterdir()} == {
        ".html",
        ".md",
        ".csv",
        ".tex",
        ".pdf",
        ".png",
    }
    assert_recorded_in_mlflow(result, workspace)
    runs, client = (
        {run.data.tags["key"]: run for run in list_mlflow_runs(workspace)},
        TrackingClient(workspace, None).client,
    )
    for trial in result["trials"]:
        run = runs[trial["key"]]
        assert run.info.run_name == f"{trial['row']}, seed {trial['seed']}"
        assert (float(run.data.params["lr"]), run.data.tags["dataset"]) == (trial["recipe"]["lr"], "demo")
        assert [run.data.metrics[name] for name in ("mAP", "mPSO", "Rank1")] == [
            trial[name] for name in ("mAP", "mPSO", "Rank1")
        ]
        assert sorted(point.step for point in client.get_metric_history(run.info.run_id, "loss_ce")) == list(
            range(1, 7)
        )


def test_a_rerun_in_a_moved_workspace_trains_nothing_adds_no_run_and_imports_neither_ray_nor_torch(completed_study):
    space, workspace, first = completed_study
    shutil.copytree(workspace, "runs")
    for module in ("ray", "torch"):
        write_file(f"{module}.py", "raise SystemExit('imported')")
    rerun = run_json_command("search.run", space)
    assert rerun["epochs_trained"] == 0
    assert_equals_reference(rerun, first)
    dry_run = run_json_command("search.run", space, "--seeds", 4, "--dry-run")
    assert (dry_run["epochs_to_train"], dry_run["gpu_hours"] > 0, dry_run["disk_bytes"] > 0) == (22, True, True)


def test_the_recommended_row_is_exported_trained_evaluated_and_recorded(completed_study, command):
    _, workspace, result = completed_study
    shutil.copytree(workspace, "runs")
    (recommendation,) = result["recommendations"]
    winner = next(trial for trial in result["trials"] if trial["row"] == recommendation["row"])
    assert {run.data.tags["row"] for run in list_mlflow_runs() if run.data.tags.get("winner")} == {winner["row"]}
    assert command("search.export", "small", "--model", "model")[0]["row"] == winner["row"]
    assert command("search.export", "small")[0]["recommendations"] == [recommendation]
    values, provenance = read_recipe(Path("best.yaml"))
    assert (values.keys(), provenance["demo"], provenance["row"]) == (RECIPE_FIELDS.keys(), True, winner["row"])
    assert (values["image_size"], values["width"], values["pretrained"]) == (256, 1, True)
    trained = command("mdfe.train", "best.yaml")[0]
    assert trained["recipe"] == winner["recipe"]
    assert command("mdfe.evaluate", trained["model"])[0]["mAP"] == trained["mAP"]
    for _ in range(2):
        assert command("search.record", Path(trained["model"]).parent)[0]["experiment"] == "small (demo)"
    (final,) = [run for run in list_mlflow_runs() if run.data.tags["row"] == "final"]
    assert (final.info.status, final.data.metrics["test_mAP"]) == ("FINISHED", trained["mAP"])


@pytest.mark.slow
def test_run_study_runs_an_open_search_given_as_a_dict_and_prints_no_live_frames_in_a_notebook(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")  # As ipykernel does.
    space = {
        "design": "optimize",
        "vary": {"lr": {"low": 1e-5, "high": 1e-2, "log": True}},
        "budget": {"trials": 10},
        "confirm": {"top": 1},
    }
    options = {"set": {"epochs": 9, "milestones": [3], "warmup_epochs": 1}, "max_concurrent": 1}
    trials = search.run_study(space, **options)
    output = capsys.readouterr().err
    assert re.search(r"\[\d+/\d+ epochs.*\] study: ", output)
    assert not re.search(r"\x1b\[(2K|\d*A)| running", output)
    assert (trials.confirms.sum(), set(trials.status)) == (6, {"finished", "pruned"})
    assert trials.attrs["epochs_trained"] <= 90
    assert set(trials.verdict.dropna()) == {"reference", trials.attrs["comparisons"][0]["verdict"]}
    assert len(list_mlflow_runs()) == len(trials)
    rerun = search.run_study(write_file("study.yaml", json.dumps(space)), **options)
    assert rerun.attrs["epochs_trained"] == 0
    assert rerun.equals(trials)


@pytest.mark.slow
def test_a_new_block_trains_and_failed_trials_are_retried_but_diverged_ones_are_not():
    add_documented_attention_block()
    block = Path("mdfe/models/cbam.py")
    statement = "    return cbam.SpatialAttn"
    failure = "    import os\n    if 'FAIL' in os.environ:\n        raise MemoryError('out of memory')\n"
    write_file(block, block.read_text().replace(statement, failure + statement))
    rows = "fails: {attention: sam}, diverges: {lr: 1e30}, se 4: {attention: se, r: 4}, se 8: {attention: se}"
    space = write_file("a.yaml", f"base: {{epochs: 2}}\nrows: {{{rows}}}")
    first = run_command("search.run", space, "--json", "--max-concurrent=1", code=1, env={"FAIL": "1"})
    statuses = [trial["status"] for trial in json.loads(first.stdout)["trials"]]
    assert statuses == ["finished", "failed", "diverged", "finished", "finished"]
    assert "fails, seed 0: MemoryError: out of memory" in first.stderr
    assert len(re.findall(r"se \d, seed 0: mAP", first.stderr)) == 2

    process = start_command("search.run", space, "--json")
    wait_until(Path("runs/.scratch/code/search").exists)  # Before this, a child may be `uname`, run by an import.
    wait_until(lambda: psutil.Process(process.pid).children())
    write_file(block, "an edit during the run must not reach the workers")
    rerun = json.loads(wait_for_exit(process).stdout)
    assert (rerun["epochs_trained"], rerun["trials"][1]["status"], len(list_mlflow_runs())) == (2, "finished", 5)


@pytest.mark.slow
def test_a_run_locks_its_workspace_and_ctrl_c_leaves_no_process(completed_study, command):
    space, _, expected = completed_study
    process = start_command("search.run", space, "--max-concurrent=1", start_new_session=True)
    wait_until(lambda: list(Path().glob("runs/store/results/*.json")))
    os.kill(process.pid, signal.SIGSTOP)
    assert "is busy" in run_command("search.run", space, code=2).stderr
    children = psutil.Process(process.pid).children(recursive=True)
    os.kill(process.pid, signal.SIGCONT)
    os.killpg(process.pid, signal.SIGINT)
    wait_for_exit(process, 130)
    assert len(children) > 3
    assert not filter_running(children)
    assert train_in_process(space)["epochs_trained"] > 0
    assert_equals_reference(command("search.run", space)[0], expected)


@pytest.mark.slow
def test_sigkill_at_random_times_changes_no_score(completed_study):
    space, workspace, short_result = completed_study
    arguments, generator = (space, "--seeds", 8), random.Random(0)
    shutil.copytree(workspace, "uninterrupted")
    expected = train_in_process(*arguments, "--output", "uninterrupted")
    for during_training in (False, True) * 4:  # Otherwise in planning, or in Ray's or MLflow's start.
        stored = set(Path().glob("runs/store/checkpoints/*"))
        process = start_command("search.run", *arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        if during_training:
            wait_until(lambda stored=stored: set(Path().glob("runs/store/checkpoints/*")) - stored)
        time.sleep(generator.uniform(0, 0.5 if during_training else 7))
        orphans = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        assert process.wait() == -signal.SIGKILL
        wait_until(lambda orphans=orphans: not filter_running(orphans), 30)
    assert_equals_reference(run_json_command("search.run", *arguments), expected)
    assert get_trial_scores(short_result).items() <= get_trial_scores(expected).items()


@pytest.mark.slow
@require_programs("unshare", "nsenter", "ip", root=True)
def test_a_full_disk_stops_the_run_and_loses_nothing(completed_study, tmp_path, command):
    space, _, expected = completed_study
    with create_private_network() as network:
        disk = tmp_path / "disk"
        disk.mkdir()
        network.run_shell(f"mount -t tmpfs -o size=400m tmpfs {disk}")
        process = start_command(
            "search.run", space, "--storage", disk, "--max-concurrent=1", prefix=network.get_command_prefix()
        )
        wait_until(lambda: network.run_shell(f"ls {disk}/results", check=False).stdout)
        network.run_shell(f"cat /dev/zero > {disk}/filler", check=False)
        assert "disk is full" in wait_for_exit(process, 1).stderr
        assert (
            "are free"
            in run_command("search.run", space, "--storage", disk, prefix=network.get_command_prefix(), code=2).stderr
        )
        network.run_shell(f"rm {disk}/filler && cp -rT {disk} runs/store")
    assert 0 < train_in_process(space)["epochs_trained"] < expected["epochs_trained"]
    assert_equals_reference(command("search.run", space)[0], expected)


@pytest.fixture(scope="module")
def traced_tables(tmp_path_factory):
    """Runs the paper's tables under strace, with 2 epochs for rows that set none. Returns the directory and result."""
    directory = tmp_path_factory.mktemp("tables")
    (directory / "home").mkdir()
    strace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-e",
        "trace=bind,connect,sendto,sendmsg,sendmmsg",
        "-s",
        "0",
        "-o",
        "trace",
    ]
    arguments = *PAPER_TABLES, "--set=epochs=2", "--set=steps_per_epoch=1"
    with contextlib.chdir(directory), create_private_network() as network:
        prefix, env = [*network.get_command_prefix(), *strace], {"HOME": str(directory / "home")}
        result = run_json_command("search.run", *arguments, prefix=prefix, env=env)
        network.run_shell("grep -l -i -e python -e ray /proc/[0-9]*/comm > leftover-processes", check=False)
    return directory, result


@pytest.mark.slow
@require_strace
def test_the_papers_tables_run_to_the_end(traced_tables):
    directory, result = traced_tables
    assert (result["epochs_trained"], len(result["reports"]), len(list_mlflow_runs(directory / "runs"))) == (274, 6, 28)
    assert {trial["status"] for trial in result["trials"]} == {"finished"}
    full_length = train_in_process(*PAPER_TABLES, curve=lambda recipe, epoch: 50.0)
    assert (full_length["epochs_trained"], len(full_length["trials"])) == (1770, 27)


@pytest.mark.slow
@require_strace
def test_a_local_run_stays_on_loopback_and_leaves_no_process(traced_tables):
    directory, _ = traced_tables
    assert (directory / "leftover-processes").read_text() == ""
    calls = [line for line in (directory / "trace").read_text().splitlines() if "AF_INET" in line]
    addresses = {re.search(r'inet_(?:addr|pton)\((?:AF_INET6, )?"([^"]+)"', line)[1] for line in calls}
    assert "127.0.0.1" in addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}, "\n".join(
        line for line in calls if "127.0.0.1" not in line
    )
    assert not list((directory / "home").glob("*ray*"))


@pytest.mark.slow
def test_the_readme_study_reports_progress_and_gives_verdicts(command):
    """At full length, since the width of the intervals and the range of the scores depend on the schedule."""

    def get_status():
        (status,) = command("search.status")[0]["studies"]
        return status if status["seconds_left"] else None

    process = start_command("tests.programs.early_report", ROOT / "spaces" / "nla.yaml", "--json")
    page = wait_until(lambda: next(Path().glob("runs/reports/*/index.html"), None))
    wait_until(lambda: "Remaining in this run" in page.read_text())
    status = wait_until(get_status)
    assert (status["state"], status["seconds_left"] > 0, len(status["ranking"])) == ("under way", True, 10)
    assert status["epochs"] + status["epochs_left"] == pytest.approx(2700, abs=90)
    wait_until(lambda: any(run.info.status == "RUNNING" and "loss" in run.data.metrics for run in list_mlflow_runs()))
    result = json.loads(wait_for_exit(process).stdout)
    assert command("search.status", "nla")[0]["studies"][0]["state"] == "finished"
    assert "Remaining in this run" not in page.read_text()
    assert len(result["comparisons"]) == 9
    assert {entry["key"] for entry in result["effects"]} >= {"placement", "r"}
    assert statistics.median(entry["high"] - entry["difference"] for entry in result["comparisons"]) <= 3
    assert len(result["trials"]) == 30
    assert_recorded_in_mlflow(result)
    assert all(10 < trial["mAP"] < 90 for trial in result["trials"])


@pytest.mark.slow
def test_imagenet_weights_score_well_on_real_photographs():
    settings = [f"--set={setting}" for setting in ("image_size=64", "padding=3", "epochs=3", "warmup_epochs=1")]
    result = run_json_command(
        "search.run",
        write_file("a.yaml", "split: test"),
        "--data",
        require_reference_data("data/two-cameras"),
        *settings,
    )
    assert not result["demo"]
    assert result["trials"][0]["mAP"] > 55
