"""Spaces and recipes in other tools' syntax, and as Windows and spreadsheets save them."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from mdfe.errors import InputError
from mdfe.io.recipe_file import parse_settings, read_recipe
from search.space.schema import load_space
from tests.support.commands import write_file

LINEAR_RANGE, LOG_RANGE = "{low: 1e-05, high: 0.01}", "{low: 1e-05, high: 0.01, log: true}"
ERASING_VALUES = "[0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8]"


def parse_vary_entry(entry):
    return load_space(write_file("space.yaml", f"design: optimize\nbudget: {{trials: 5}}\nvary:\n  {entry}")).vary


@pytest.mark.parametrize(
    ("key", "foreign", "expected"),
    [
        ("lr", "{lower: 1e-5, upper: 1e-2}", LINEAR_RANGE),
        ("lr", "{Min: 1e-5, MAX: 1e-2}", LINEAR_RANGE),
        ("lr", "{from: '1e-5', to: '1e-2'}", LINEAR_RANGE),
        ("lr", "{lower_bound: 1e-5, upper_bound: 1e-2, log: false}", LINEAR_RANGE),
        ("lr", "{low: 1e-5, high: 1e-2, default: 1e-3}", LINEAR_RANGE),
        ("lr", "{low: 1e-5, high: 1e-2, anything_else: 1e-3}", LINEAR_RANGE),
        ("lr", "{lr_min: 1e-5, lr_max: 1e-2}", LINEAR_RANGE),
        ("lr", "{low: 1e-5, upper: 1e-2}", LINEAR_RANGE),
        ("lr", "{parameterType: double, feasibleSpace: {min: '1e-5', max: '1e-2'}}", LINEAR_RANGE),
        ("lr", "{lower: 1e-5, upper: 1e-2, log: true}", LOG_RANGE),
        ("lr", "{type: float, low: 1e-5, high: 1e-2, log: true}", LOG_RANGE),
        ("lr", "{distribution: log_uniform_values, min: 1e-5, max: 1e-2}", LOG_RANGE),
        ("lr", "{min_value: 1e-5, max_value: 1e-2, sampling: log}", LOG_RANGE),
        ("lr", "{type: range, bounds: [1e-5, 1e-2], log_scale: true}", LOG_RANGE),
        ("lr", "{_type: loguniform, _value: [1e-5, 1e-2]}", LOG_RANGE),
        ("lr", "{loguniform: [1e-5, 1e-2]}", LOG_RANGE),
        ("lr", "{type: log, base: 10, minval: -5, maxval: -2}", LOG_RANGE),
        ("lr", "{minval: 1e-4, maxval: 1e-2, count: 3}", "[0.0001, 0.00505, 0.01]"),
        ("lr", "{low: 1e-4, high: 1e-2, log: true, num: 3}", "[0.0001, 0.001, 0.01]"),
        ("lr", "{logspace: [-4, -2, 3]}", "[0.0001, 0.001, 0.01]"),
        ("lr", "{values: [1e-3, 1e-4]}", "[0.001, 0.0001]"),
        ("erasing", "{low: 0.2, high: 0.8, q: 0.1}", ERASING_VALUES),
        ("erasing", "{start: 0.2, stop: 0.8, step-size: 0.1}", ERASING_VALUES),
        ("erasing", "{quniform: [0.2, 0.8, 0.1]}", ERASING_VALUES),
        ("lr", "{minLr: 1e-5, maxLr: 1e-2}", LINEAR_RANGE),
        ("lr", "{kind: loguniform, value: {low: 1e-5, high: 1e-2}}", LOG_RANGE),
        ("lr", "{kind: uniform, value: '1e-5:1e-2'}", LINEAR_RANGE),
        ("epochs", "{type: int, minval: 20, maxval: 60, count: 4}", "[20, 33, 47, 60]"),
        ("image_size", "{discrete_values: [32, 64]}", "[32, 64]"),
        ("image_size", "{one_of: [32, 64]}", "[32, 64]"),
        ("r", "{lo: 2, hi: 16}", "{low: 2, high: 16}"),
        ("image_size", "{values: [32, 64]}", "[32, 64]"),
        ("image_size", "{grid_search: [32, 64]}", "[32, 64]"),
        ("image_size", "{range: [32, 64]}", "{low: 32, high: 64}"),
        ("milestones", "{choices: [[10], [20, 40]]}", "[[10], [20, 40]]"),
        ("pooling", "{type: categorical, vals: [avg, gem]}", "[avg, gem]"),
        ("flip_test", "{value: true}", "[true]"),
        ("identity_loss.scale", "{minimum: 16, maximum: 64}", "{low: 16, high: 64}"),
    ],
)
def test_another_tools_range_is_refused_with_a_spelling_that_loads(key, foreign, expected):
    with pytest.raises(InputError, match=re.escape(f"vary.{key}: ") + ".*" + re.escape(f"write {key}: {expected}")):
        parse_vary_entry(f"{key}: {foreign}")
    assert key in parse_vary_entry(f"{key}: {expected}")


@pytest.mark.parametrize(
    "entry",
    [
        "erasing: {mu: 0.5, sigma: 0.1}",
        "erasing: {max: 0.5}",
        "erasing: {center: 0.5, radius: 0.2}",
        "erasing: {min: 0.8, max: 0.2}",
        "lr: {type: log, minval: -5, maxval: 5000}",
        "milestones: [{min: 10, max: 20}, {min: 30, max: 40}]",
    ],
)
def test_a_range_without_an_equivalent_is_refused_too(entry):
    with pytest.raises(InputError, match=r"another tool's syntax.*\{low: "):
        parse_vary_entry(entry)


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("erasing: {low: 0.2, medium: 0.5, high: 0.8, very high: 1}", [0.2, 0.5, 0.8, 1]),
        ("lr: {default: 1e-3, fast: 1e-2}", [1e-3, 1e-2]),
        ("image_size: {tall: [64, 32], square: 32}", [(64, 32), 32]),
        ("placement: {lower: [conv2_1], upper: [conv5_1]}", [("conv2_1",), ("conv5_1",)]),
        ("pooling: {mean: avg, generalised: gem}", ["avg", "gem"]),
        ("schedule: {step: step, smooth: cosine}", ["step", "cosine"]),
        ("r: [4,8,16]", [4, 8, 16]),
        ("beta: [0,5e-4]", [0, 5e-4]),
        ("alpha: [0.5,1, 2.5]", [0.5, 1, 2.5]),
        ("image_size: [[64,64], [64,32]]", [64, (64, 32)]),
    ],
)
def test_named_choices_and_lists_without_spaces_still_load(entry, expected):
    (choices,) = parse_vary_entry(entry).values()
    assert list(choices.values.values()) == expected


@pytest.mark.parametrize(
    "entry",
    [
        "beta: [0,0005]",
        "alpha: [0,5, 1,5]",
        "alpha: [1, 1,5, 2]",
        "margin: [0,1,0,2]",
        "lr: [3,5E-04]",
        "steps_per_epoch: [1,000]",
        "steps_per_epoch: [500, 1.000]",
    ],
)
def test_a_number_with_a_spreadsheets_separators_is_refused(entry):
    with pytest.raises(InputError, match=f"space.yaml: line 4: {entry.split(':')[0]}: .* is ambiguous"):
        parse_vary_entry(entry)


@pytest.mark.parametrize(
    "number", ["9" * 5000, f"'{'9' * 5000}'", "0x" + "f" * 5000, "9" * 400], ids=lambda text: text[:3]
)
@pytest.mark.parametrize("template", ["seeds: {}", "seeds: [{}]", "seeds: {{auto: {}}}", "base: {{lr: {}}}"])
def test_an_oversized_number_is_refused_in_one_short_line(template, number):
    with pytest.raises(InputError, match=r"^\S*space.yaml: line 1: \w+: a number has [\d,]+ digits; the limit is 250$"):
        load_space(write_file("space.yaml", template.format(number)))
    with pytest.raises(InputError, match="digits"):
        parse_settings([f"seed={number}"])


RECIPE = "# Café\nlr: 0.00035\nepochs: 90\nflip_test: true\nmilestones: [10, 50]\npretrained: weights/net.pth\n"
SPACE = "name: café\nvary:\n  beta: [0.0005, 0.005]\nbase:\n" + "".join(f"  {line}\n" for line in RECIPE.splitlines())
FILES = {
    "recipe": (RECIPE, read_recipe),
    "space": (SPACE, lambda path: replace(load_space(path), path=None, source=None)),
}
EQUIVALENT_ENCODERS = {
    "notepad UTF-8": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "carriage returns": lambda text: text.replace("\n", "\r").encode(),
    "backslashes": lambda text: text.replace("/", "\\").encode(),
    "cell formats": lambda text: (
        text.replace("0.00035", "3.50E-04").replace("90", "90.00").replace("true", "TRUE").encode()
    ),
    "trailing spaces": lambda text: text.replace("\n", "  \r\n").rstrip().encode(),
}
REFUSED_ENCODERS = {
    "UTF-8": lambda text: text.encode("cp1252"),
    "'0,00035' is not a valid number": lambda text: text.replace("0.00035", "0,00035").encode(),
    "'0.035%' is not a valid number": lambda text: text.replace("0.00035", "0.035%").encode(),
    "'WAHR' is not a valid boolean": lambda text: text.replace("true", "WAHR").encode(),
    "1.000 is ambiguous": lambda text: text.replace("90", "1.000").encode(),
    "no-break spaces": lambda text: text.replace("lr: ", "lr:\xa0").encode(),
    "not valid YAML": lambda text: text.replace("\n", ";;\r\n").encode(),
}


@pytest.mark.parametrize("variant", EQUIVALENT_ENCODERS)
@pytest.mark.parametrize("file_type", FILES)
def test_a_file_as_windows_saves_it_gives_the_same_values(file_type, variant):
    (text, read_file), path = FILES[file_type], Path("saved.yaml")
    path.write_bytes(EQUIVALENT_ENCODERS[variant](text))
    assert read_file(path) == read_file(write_file("plain.yaml", text))


@pytest.mark.parametrize("message", REFUSED_ENCODERS)
@pytest.mark.parametrize("file_type", FILES)
def test_a_file_that_cannot_be_read_as_meant_is_refused_with_the_cause(file_type, message):
    (text, read_file), path = FILES[file_type], Path("saved.yaml")
    path.write_bytes(REFUSED_ENCODERS[message](text))
    with pytest.raises(InputError, match=message):
        read_file(path)
