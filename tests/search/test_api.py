"""`run_study` without training. tests/integration/test_run.py trains with it."""

import io
from pathlib import Path

import numpy as np
import pytest
from rich.console import Console

import search
from mdfe.cli import console
from mdfe.errors import InputError
from search.execution.request import create_request, parse_options
from tests.support.commands import write_file


def test_a_dict_plans_the_same_trials_as_its_file():
    space = {
        "name": "é",
        "base": {"milestones": (2, 4), "lr": 1e-5},
        "vary": {"r": np.array([4, 8])},
        "seeds": range(2),
    }
    path = write_file("file.yaml", "base: {milestones: [2, 4], lr: 1e-5}\nvary: {r: [4, 8]}\nseeds: 2")
    trials = search.run_study([space, path], set={"epochs": np.int64(6)}, dry_run=True)
    keys = trials.groupby("study").key.apply(list)
    assert keys["é"] == keys["file"]
    assert (len(keys["é"]), trials.attrs["epochs_to_train"]) == (4, 24)
    assert not Path("study.yaml").exists()


def test_an_input_error_is_raised_with_its_whole_message():
    with pytest.raises(InputError, match=r"^study.yaml: design: .*error: grid"):
        search.run_study({"design": "error: grid"})


@pytest.mark.parametrize(("value", "message"), [({1, 2}, "is a set"), ([float("nan")], "nan")])
def test_a_value_that_a_space_file_cannot_hold_is_rejected(value, message):
    with pytest.raises(InputError, match=message):
        search.run_study({"vary": {"lr": value}})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seeds": "many"}, "seeds='many'"),
        ({"seeds": 0}, "--seeds 0"),
        ({"data": ""}, "data=''.*empty"),
        ({"gpus_per_trial": "all"}, "gpus_per_trial='all'"),
        ({"space": []}, "at least one"),
    ],
)
def test_invalid_options_are_rejected_with_their_value(options, message):
    with pytest.raises(InputError, match=message):
        create_request(parse_options({"space": ["nla"]} | options))


def test_a_dict_resolves_paths_in_the_working_directory_and_is_recorded_as_a_file():
    write_file("my_parts.py", "")
    text = '{"parts": "my_parts.py"}'
    ((space, _),) = create_request(parse_options({"space": [{"text": text}]})).spaces
    assert Path(space.parts.path) == Path("my_parts.py").resolve()
    assert (space.name, space.provenance.space.name, space.provenance.space.text) == ("study", "study.yaml", text)


@pytest.mark.parametrize(
    ("is_tty", "variables", "expected"),
    [(True, {}, True), (False, {"FORCE_COLOR": "1"}, False), (True, {"JPY_PARENT_PID": "1"}, False)],
    ids=["terminal", "run_study in a notebook", "shell command in a notebook"],
)
def test_live_displays_are_drawn_only_on_a_terminal(monkeypatch, is_tty, variables, expected):
    monkeypatch.delenv("JPY_PARENT_PID", raising=False)
    for name, value in ({"TERM": "xterm"} | variables).items():
        monkeypatch.setenv(name, value)
    stream = io.StringIO()
    monkeypatch.setattr(stream, "isatty", lambda: is_tty)
    monkeypatch.setattr(console, "console", Console(file=stream))
    assert console.can_redraw() == expected
