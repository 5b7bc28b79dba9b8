import csv
from pathlib import Path

import pytest

from mdfe.errors import InputError
from mdfe.io.recipe_file import parse_settings
from search.space.builtin_spaces import find_spaces, list_shipped_spaces
from search.space.designs import expand_design
from search.space.schema import load_space
from tests.support.commands import ROOT, run_command, run_json_command, write_file
from tests.support.reference_data import require_reference_data


def expand_space_text_to_rows(text, demo=False, settings=()):
    return expand_design(load_space(write_file("space.yaml", text), parse_settings(settings)), demo)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("vary: {r: [4, 8], beta: [0, 0.0005]}", [(8, 5e-4), (4, 0), (4, 5e-4), (8, 0)]),
        ("design: one_at_a_time\nvary: {r: [4, 8], beta: [0]}", [(8, 5e-4), (4, 5e-4), (8, 0)]),
        ("design: cumulative\nvary: {r: [4], beta: [0]}", [(8, 5e-4), (4, 5e-4), (4, 0)]),
        ("design: cumulative\nreference: {beta: 0}\nrows: {a: {r: 2}, b: {beta: 1}}", [(8, 0), (2, 0), (2, 1)]),
        ("design: leave_one_out\nbase: {r: 2}\nrows: {centre: {beta: 0}}", [(2, 5e-4), (2, 0)]),
        ("design: rows\nreference: b\nrows: {a: {r: 2}, b: {r: 4}}", [(4, 5e-4), (2, 5e-4)]),
        ("design: optimize\nvary: {r: [2, 4]}\nbudget: {trials: 3}", [(8, 5e-4)]),
    ],
)
def test_every_design_gives_distinct_named_rows_with_the_reference_first(text, expected):
    rows = expand_space_text_to_rows(text)
    assert [(row.recipe.r, row.recipe.beta) for row in rows] == expected
    assert len({row.name for row in rows}) == len(rows)


@pytest.mark.parametrize(
    ("file_seeds", "override", "initial_count", "max_seeds"),
    [
        ("auto", None, 3, 10),
        ("Auto", None, 3, 10),
        ("{auto: 6}", None, 3, 6),
        ("{auto: 6}", "auto", 3, 6),
        ("{auto: 6}", 4, 4, None),
        ("5", "auto", 3, 10),
        ("5", None, 5, None),
    ],
)
def test_seeds_can_be_auto_for_rows_and_for_confirming(file_seeds, override, initial_count, max_seeds):
    space = load_space(write_file("space.yaml", f"seeds: {file_seeds}"), seeds=override)
    assert (space.seeds, space.max_seeds) == (tuple(range(initial_count)), max_seeds)
    search = f"{OPEN}vary: {{r: [2, 4]}}\nconfirm: {{seeds: {file_seeds}}}"
    space = load_space(write_file("space.yaml", search), seeds=override)
    assert (space.seeds, space.max_seeds) == ((0,), None)
    assert (space.confirm.seeds, space.confirm.max_seeds) == (initial_count, max_seeds)


def test_the_reference_runs_first_but_keeps_its_position_in_the_table():
    assert [(row.name, row.position) for row in expand_space_text_to_rows("vary: {r: [4, 8, 16]}")] == [
        ("r=8", 2),
        ("r=4", 1),
        ("r=16", 3),
    ]


def test_keys_without_effect_make_no_rows():
    rows = expand_space_text_to_rows("vary: {attention: [none, nla], r: [4, 8]}")
    assert [row.name for row in rows] == ["attention=nla, r=8", "attention=none", "attention=nla, r=4"]


def test_a_zero_that_switches_a_part_off_is_in_the_rows_name():
    assert "lr=0.001, gamma=0" in [row.name for row in expand_space_text_to_rows("vary: {lr: [1e-3], gamma: [0, 1]}")]


def test_the_overlay_overrides_base_but_not_set_or_vary():
    rows = expand_space_text_to_rows("base: {image_size: 300, width: 1}\nvary: {padding: [5]}", True, ["width=0.25"])[
        1
    ].recipe
    assert (rows.image_size, rows.width, rows.padding, rows.epochs, rows.pretrained) == (32, 0.25, 5, 90, False)


CLEAN = "name: é x\nbase:\n  lr: 0.0001\n  attention: none\n  milestones: [5, 9]\n  pretrained: false\n"
CLEAN += "vary:\n  beta: [0, 1]\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("0.0001", "1e-4"),
        CLEAN.replace("0.0001", '"1E-4"'),
        CLEAN.replace("none", "None").replace("base", "Base").replace("lr", "LR").replace("beta", "β"),
        CLEAN.replace("[5, 9]", "5, 9").replace("false", "no"),
        "---\n# A title\n\n" + CLEAN + "\nrows:\n",
    ],
)
def test_equivalent_spellings_give_the_same_rows(text):
    assert expand_space_text_to_rows(text) == expand_space_text_to_rows(CLEAN)


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 8}]\n" for n in range(12))
OPEN = "design: optimize\nbudget: {trials: 5}\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("vary: {placment: [[conv4_6]]}", "vary.placment: unknown key; did you mean 'placement'"),
        ("seed: 3", "did you mean 'seeds'"),
        ("epochs: 3", "belongs under `base`"),
        ("vary: {r: [4, 0]}", "vary.r: 0 is impossible"),
        ("vary: {r: [2.5]}", "vary.r: 2.5 is not a valid integer"),
        ("base: {r: 4096}", "more than the 512 channels"),
        ("base: {lr: .nan}", "base.lr: nan is impossible"),
        ("base: {lr: '0,001'}", "not a valid number"),
        ("base: {epochs: true}", "base.epochs"),
        ("base: {lr: }", "an empty value"),
        ("base: {placement: [conv4_7]}", "no position 'conv4_7'.*conv4_1 to conv4_6"),
        ("base: {backbone: xception}", "xception has no position"),
        ("base: {batch_size: 30}", "not divisible"),
        ("base: {instances: 1}", "two or more images"),
        ("base: {milestones: [50, 10]}", "increasing"),
        ("base: {attention: nal}", "did you mean 'nla'"),
        ("base:\n  lr: 1\n  lr: 2", "line 3: duplicate key 'lr'"),
        ("base: {lr: 1, LR: 2}", "duplicate key"),
        ("vary: {milestones: [10, 50]}", "one choice or several"),
        ("vary: {lr: {low: 1, high: 2}}", "needs `design: optimize`"),
        ("vary: {lr: []}", "no value"),
        ("vary: [lr]", "vary: .* `key: value` pairs"),
        ("seeds: 0", "seeds"),
        ("seeds: automatic", "or `auto`"),
        ("seeds: {auto: 2}", "seeds.auto: 2 is impossible"),
        ("seeds: {most: 5}", "seeds.most: unknown key"),
        ("budget: {trials: 50}", "needs `seeds: auto`"),
        (OPEN + "vary: {r: [2, 4]}\nseeds: auto", "more seeds go in `confirm"),
        (OPEN + "vary: {r: [2, 4]}\nconfirm: {max_seeds: 4}", "confirm.max_seeds: unknown key"),
        ("tolerance: -1", "tolerance: -1 is impossible"),
        ("table: {columns: [mAP, Rank6]}", "table.columns: 'Rank6' is not known"),
        ("table: {label: 'a}b'}", "table.label"),
        ("seeds: [1, 1]", "different seeds"),
        ("design: leave_one_out\nvary: {r: [8]}", "leaves nothing out"),
        ("rows: {a: {r: 2}}\nreference: b", "no row is 'b'"),
        ("design: optimize\nvary: {r: [2, 4]}", "needs one of trials"),
        (OPEN + "vary: {lr: {low: 2, high: 1}}", "less than high"),
        (OPEN + "vary: {beta: {low: 0, high: 1, log: true}}", "above 0"),
        (OPEN + "vary: {lr: {low: 1, hihg: 2, log: true}}", "did you mean 'high'"),
        ("base: {lr: !!python/name:os.getcwd }", "not valid YAML"),
        ("base:\n\tlr: 1", "line 2"),
        ("", "key: value"),
        pytest.param(BOMB, "expands to more than", id="bomb"),
        ("base: &a {lr: *a}", "contains itself"),
        pytest.param("base: " + "[" * 5000, "nested deeper", id="deep"),
        pytest.param(
            "vary: {" + ", ".join(f"{k}: {[*range(1, 99)]}" for k in ("r", "lr", "alpha", "beta")) + "}",
            "past the limit",
            id="huge",
        ),
    ],
)
def test_an_error_is_named_with_its_file_and_key(text, message):
    with pytest.raises(InputError, match=f"space.yaml: .*{message}"):
        expand_space_text_to_rows(text)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nla", "--set", "epoch=3"], "did you mean 'epochs'"),
        (["nla", "--data", "nowhere"], "no such file or directory"),
        (["nal"], "did you mean 'nla'"),
        pytest.param(["nla", "--gpus-per-trial", "1"], "a GPU was requested", marks=pytest.mark.slow),
        (["nla", "--gpus-per-trial", "2"], "one GPU"),
        (["nla", "--set", "pretrained=gone.pth"], "no weights file"),
        pytest.param(
            ["nla", "--set", "pretrained=true", "--set", "width=1"],
            "cannot get the weights of resnet50",
            marks=pytest.mark.slow,
        ),
        pytest.param(["nla", "--set", "precision=float16"], "float16 needs a GPU", marks=pytest.mark.slow),
    ],
)
def test_bad_input_exits_2_before_ray_starts(tmp_path, arguments, message):
    write_file("no_ray/ray.py", "raise SystemExit('Ray was imported')")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub"), "CUDA_VISIBLE_DEVICES": ""}

    result = run_command("search.run", *arguments, code=2, env=offline | {"PYTHONPATH": f"{tmp_path}/no_ray:{ROOT}"})
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1


def test_mdfe_data_names_the_dataset():
    assert "elsewhere" in run_command("search.run", "nla", code=2, env={"MDFE_DATA": "elsewhere"}).stderr


@pytest.mark.parametrize("name", list_shipped_spaces())
@pytest.mark.parametrize("demo", [False, True])
def test_every_shipped_space_expands(name, demo):
    (path,) = find_spaces(name)
    space = load_space(path)
    assert len(expand_design(space, demo)) > 1 or space.design == "optimize"


def test_shipped_spaces_are_found_by_name_and_can_be_copied():
    assert find_spaces("spaces/nla.yaml") == find_spaces("nla")
    assert len(find_spaces("spaces/paper/*.yaml")) == 7
    assert "paper/table8" in run_command("search.spaces").stdout
    run_command("search.spaces", "nla")
    assert find_spaces("nla.yaml") == [Path("nla.yaml")]
    assert "exists" in run_command("search.spaces", "nla", code=2).stderr


def test_the_papers_rows_carry_the_published_scores():
    published = list(csv.DictReader(require_reference_data("data/published.csv").read_text().splitlines()))
    for table in "2345678":
        space = load_space(*find_spaces(f"table{table}"))
        expected = {
            row["row"]: {m: float(row[m]) for m in ("mAP", "mPSO", "Rank1")}
            for row in published
            if row["table"] == table
        }
        assert space.published == expected
        assert {row.name for row in expand_design(space, False)} == set(expected)
        assert (space.split, space.seeds) == ("test", (0,))


def test_the_papers_tables_share_650_epochs():
    document = run_json_command("search.run", "spaces/paper/table[3-8].yaml", "--dry-run")
    assert (document["epochs_planned"], document["epochs_to_train"]) == (2420, 1770)
