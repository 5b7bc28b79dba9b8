"""`validation_fraction`, and `--score-on` with several datasets, from the options to the reports."""

import csv
import shlex
import shutil
from pathlib import Path

import pytest

from mdfe.errors import InputError
from reports.analysis.ranking import analyze_study
from reports.rendering.methodology import describe_methodology
from tests.support import lookalikes
from tests.support.commands import write_file
from tests.support.driver import plan_run, train_in_process

SPACE = "base: {epochs: 1, warmup_epochs: 0}\nvary: {r: [4, 8]}\n"


def list_scored_identities(study):
    return {entry.identity for entry in study.data.retrieval.images}


def test_validation_fraction_sets_the_split_keys_and_record_of_its_own_study():
    fractions = {"absent": "", "default": "validation_fraction: 0.15", "large": "validation_fraction: 0.4"}
    paths = [write_file(f"{name}.yaml", SPACE + line) for name, line in fractions.items()]
    absent, default, large = plan_run(*paths).controller.studies.values()
    assert [study.data.identity_count for study in (absent, default, large)] == [136, 136, 96]
    assert list_scored_identities(default) < list_scored_identities(large)
    assert [trial.key for trial in absent.trials] == [trial.key for trial in default.trials]
    assert set(large.trials[0].state_keys).isdisjoint(default.trials[0].state_keys)
    analysis = analyze_study(large.create_record())
    assert "(validation_fraction 0.4)" in describe_methodology(analysis)["Split"]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("validation_fraction: 30", "validation_fraction: 30 .* less than 1"),
        ("validation_fraction: 0", "validation_fraction: 0 .* greater than 0"),
        ("validation_fraction: 0.999", "validation_fraction: 0.999 holds out all 160"),
        ("validation_fraction: 0.99", "a batch needs 8 identities .* has 2; lower batch_size or validation_fraction"),
        ("validation_fraction: 0.3\nsplit: test", "validation_fraction: `split: test` holds out no"),
    ],
)
def test_unusable_validation_fraction_is_refused(lines, message):
    with pytest.raises(InputError, match=message):
        plan_run(write_file("a.yaml", SPACE + lines))


def test_score_on_refuses_datasets_of_one_name():
    lookalikes.write_manifest(Path("a/crops"))
    shutil.copytree("a", "b")
    with pytest.raises(InputError, match=r"a/crops and .*b/crops are both called 'crops'"):
        plan_run(write_file("a.yaml", SPACE), "--score-on", "a/crops", "b/crops")


@pytest.mark.slow
def test_score_on_several_datasets_gives_one_table(command):
    lookalikes.write_manifest(Path("own"))
    lookalikes.write_vehicleid(Path("other"))
    arguments = write_file("a.yaml", SPACE + "validation_fraction: 0.3"), "--score-on", "own", "other", "own"
    assert train_in_process(*arguments)["epochs_trained"] == 2
    document, _ = command("search.run", *arguments)
    directory = Path(document["cross_dataset_reports"]["a"]).parent
    lines = csv.DictReader((directory / "table.csv").read_text().splitlines())
    expected = {(trial["study"], trial["row"]): trial["mAP"] for trial in document["trials"] if trial["study"] != "a"}
    assert len(expected) == 4
    actual = {(f"a on {line['dataset']}", line["configuration"]): float(line["mAP"]) for line in lines}
    assert actual == pytest.approx(expected, abs=1e-4)
    assert (
        r"\multicolumn{4}{c}{own, test} & \multicolumn{4}{c}{VehicleID, test}" in (directory / "table.tex").read_text()
    )

    repeat_command = plan_run(*arguments).study.create_record().provenance.repeat_command
    assert list(plan_run(*shlex.split(repeat_command)[3:]).controller.studies) == ["a", "a on own", "a on VehicleID"]
