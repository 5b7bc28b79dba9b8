"""Conditional choices, bundles, stepped ranges, and the keys of an open search."""

import random

import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from mdfe.errors import InputError
from search.space.boundary_configs import list_boundary_rows
from search.space.designs import expand_design
from search.space.parameters import decode_parameters, list_parameters
from search.space.rows import build_exported_recipe, contains_row, create_row, encode_row_as_params, find_row
from search.space.schema import load_space
from tests.support.commands import write_file

OPEN_SEARCH = "design: optimize\nbudget: {trials: 5}\n"
CONDITIONAL_VARY = """
vary:
  erasing: {low: 0.2, high: 0.8, step: 0.1}
  milestones: [{low: 10, high: 20}, {low: 30, high: 60, step: 10}]
  optimizer:
    sgd: {lr: {low: 1e-3, high: 1e-1, log: true}, weight_decay: [0, 1e-4]}
    adam: {lr: {low: 1e-4, high: 1e-3, log: true}}
  size:
    small: {image_size: 128, padding: 5}
    large: {image_size: 256, r: {low: 2, high: 16}}
"""


def load_space_from_text(text):
    return load_space(write_file("space.yaml", text))


def sample_param(distribution, generator):
    if isinstance(distribution, CategoricalDistribution):
        return generator.choice(distribution.choices)
    if distribution.step:
        step_count = round((distribution.high - distribution.low) / distribution.step)
        return distribution.low + distribution.step * generator.randint(0, step_count)
    return generator.uniform(distribution.low, distribution.high)


def test_a_conditional_grid_crosses_keys_only_within_their_choice():
    space = load_space_from_text("vary:\n  optimizer: {SGD: {lr: [0.01, 0.1]}, adam: }\n  r: [4, 8]")
    rows = {row.name: (row.recipe.optimizer, row.recipe.lr, row.recipe.r) for row in expand_design(space, False)}
    assert rows == {
        "optimizer=adam, r=8": ("adam", 3.5e-4, 8),
        "optimizer=adam, r=4": ("adam", 3.5e-4, 4),
        **{f"optimizer=sgd, lr={lr}, r={r}": ("sgd", lr, r) for lr in (0.01, 0.1) for r in (4, 8)},
    }


@pytest.mark.parametrize("design", ["grid", "one_at_a_time"])
@pytest.mark.parametrize("demo", [False, True])
def test_bundles_are_named_by_their_label_and_exported_with_their_values(design, demo):
    bundles = "{paper: {}, small: {image_size: 128, padding: 5, milestones: []}, tall: {image_size: [[128, 64]]}}"
    space = load_space_from_text(f"design: {design}\nvary:\n  size: {bundles}")
    exports = {row.name: build_exported_recipe(space, row) for row in expand_design(space, demo)}
    assert {name: (values["image_size"], values["padding"]) for name, values in exports.items()} == {
        "size=paper": (256, 10),
        "size=small": (128, 5),
        "size=tall": ((128, 64), 10),
    }
    assert exports["size=small"]["milestones"] == ()


def test_a_stepped_range_in_a_grid_equals_the_list_of_its_values():
    stepped = "erasing: {low: 0.1, high: 0.4, step: 0.1}, "
    stepped += "milestones: [{low: 10, high: 20, step: 10}, {low: 20, high: 30, step: 10}]"
    listed = "erasing: [0.1, 0.2, 0.3, 0.4], milestones: [[10, 20], [10, 30], [20, 30]]"
    assert load_space_from_text(f"vary: {{{stepped}}}").vary == load_space_from_text(f"vary: {{{listed}}}").vary


def test_parameters_have_unique_names_and_optuna_distributions():
    parameters = list_parameters(load_space_from_text(OPEN_SEARCH + CONDITIONAL_VARY).vary)
    assert {parameter.name: parameter.distribution for parameter in parameters} == {
        "erasing": FloatDistribution(0.2, 0.8, step=0.1),
        "milestones 1": IntDistribution(10, 20),
        "milestones 2": IntDistribution(30, 60, step=10),
        "optimizer": CategoricalDistribution(["sgd", "adam"]),
        "lr (optimizer=sgd)": FloatDistribution(1e-3, 1e-1, log=True),
        "weight_decay (optimizer=sgd)": CategoricalDistribution(["0", "0.0001"]),
        "lr (optimizer=adam)": FloatDistribution(1e-4, 1e-3, log=True),
        "size": CategoricalDistribution(["small", "large"]),
        "r (size=large)": IntDistribution(2, 16),
    }


@pytest.mark.parametrize("demo", [False, True])
def test_random_params_survive_the_round_trip_through_a_recipe(demo):
    space, generator = load_space_from_text(OPEN_SEARCH + CONDITIONAL_VARY), random.Random(0)
    parameters = list_parameters(space.vary)
    for _ in range(40):
        params = {parameter.name: sample_param(parameter.distribution, generator) for parameter in parameters}
        row = create_row(space, decode_parameters(space.vary, params), demo)
        active = {parameter.name: params[parameter.name] for parameter in parameters if parameter.is_active(params)}
        assert encode_row_as_params(space, row) == pytest.approx(active)
        assert row.recipe.erasing == round(row.recipe.erasing, 1)
        assert find_row(space, row.recipe.to_dict(), demo) == row


@pytest.mark.parametrize(
    "changes",
    [{"lr": 0.01}, {"weight_decay": 0}, {"image_size": 64}, {"padding": 5}, {"erasing": 0.55}, {"optimizer": "adamw"}],
)
def test_a_recipe_outside_every_branch_is_not_in_the_space(changes):
    space = load_space_from_text(OPEN_SEARCH + CONDITIONAL_VARY)
    (reference,) = expand_design(space, False)
    assert contains_row(space, reference)
    assert find_row(space, reference.recipe.to_dict() | changes, False) is None


def test_boundary_rows_cover_every_branch_and_refuse_an_impossible_one():
    rows = list_boundary_rows(load_space_from_text(OPEN_SEARCH + CONDITIONAL_VARY), False)
    expected = {("sgd", 1e-3), ("sgd", 1e-1), ("adam", 1e-4), ("adam", 1e-3)}
    assert {(row.recipe.optimizer, row.recipe.lr) for row in rows} == expected
    with pytest.raises(InputError, match="xception has no position"):
        list_boundary_rows(
            load_space_from_text(OPEN_SEARCH + "vary: {backbone: {resnet50: {}, xception: {r: [2, 4]}}}"), False
        )


def test_the_keys_of_an_open_search_are_read_in_any_letter_case():
    keys = "Sampler: TPE\nobjective: [FLOPs, map]\nconstraints: {Parameters: 12e6}\n"
    keys += "enqueue: [{optimizer: SGD, LR: 0.01, weight_decay: 1e-4}, {size: small, milestones: [10, 40]}]"
    space = load_space_from_text(OPEN_SEARCH + keys + CONDITIONAL_VARY)
    assert (space.sampler, space.objective, space.cost_objective) == ("tpe", "mAP", "flops")
    assert space.constraints == {"parameters": 12e6}
    assert space.enqueue == [
        {"optimizer": "sgd", "lr (optimizer=sgd)": 0.01, "weight_decay (optimizer=sgd)": "0.0001"},
        {"milestones 1": 10, "milestones 2": 40, "size": "small"},
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("vary: {optimiser: {a: {lr: 0.1}, b: {lr: 0.2}}}", "optimiser: unknown key; did you mean 'optimizer'"),
        ("vary: {opt: {sgd: {lr: 0.1}, adam: {lr: 0.2}}}", "opt: unknown key; did you mean 'optimizer'"),
        ("vary: {optimizer: {sdg: {lr: 0.1}, adam: {}}}", "did you mean 'sgd'"),
        ("vary: {optimizer: {sgd: {rl: 0.1}, adam: {}}}", "vary.optimizer.sgd.rl: unknown key"),
        ("vary: {optimizer: {sgd: {lr: -1}, adam: {}}}", "vary.optimizer.sgd.lr: -1.0 is impossible"),
        ("vary: {optimizer: {sgd: {lr: 0.1}, SGD: {lr: 0.2}}}", "duplicate choice"),
        ("vary: {lr: [1, 2], optimizer: {sgd: {lr: 0.1}}}", "`lr` is also set by vary.lr"),
        ("vary: {size: {a: {seed: 1}, b: {}}}", "use `seeds`"),
        ("vary: {size: {a: {optimizer: {sgd: {lr: 0.1}}}}}", "nest one level deep"),
        ("vary: {size: {a: {identity_loss.scale: [16, 32]}, b: {}}}", "identity_loss.scale"),
        ("vary: {erasing: {low: 0.2, high: 0.8, step: 0.25}}", "write high: 0.70"),
        ("vary: {erasing: {low: 0.2, high: 0.8, step: 0}}", "erasing.step: 0 is impossible"),
        ("vary: {r: {low: 2, high: 8, step: 1.5}}", "a whole number"),
        ("vary: {lr: {low: 0.1, high: 1, step: 0.1, log: true}}", "both `log` and `step`"),
        ("vary: {erasing: {low: 0, high: 1, step: 1e-9}}", "past the limit"),
        ("sampler: tpe", "`sampler` belongs to `design: optimize`"),
        (OPEN_SEARCH + "sampler: tep" + CONDITIONAL_VARY, "sampler: 'tep' is not known; did you mean 'tpe'"),
        ("objective: [mAP, Rank1]", "one score and at most one cost"),
        ("objective: flops", "objective: 'flops' is not known"),
        ("constraints: {params: 1e6}", "constraints.params: 'params' is not known; did you mean 'parameters'"),
        ("constraints: {flops: 12M}", "constraints.flops: '12M' is impossible"),
        (OPEN_SEARCH + "enqueue: [{lr: 0.01}]" + CONDITIONAL_VARY, "enqueue.1.lr: this key is not varied under"),
        (OPEN_SEARCH + "enqueue: [{optimizer: adam, lr: 0.01}]" + CONDITIONAL_VARY, "from 0.0001 to 0.001"),
        (OPEN_SEARCH + "enqueue: [{size: huge}]" + CONDITIONAL_VARY, "its choices are small, large"),
        (OPEN_SEARCH + "enqueue: [{alpha: 1}]" + CONDITIONAL_VARY, "enqueue.1.alpha: unknown key"),
    ],
)
def test_an_error_names_its_file_and_key(text, message):
    with pytest.raises(InputError, match=f"space.yaml: .*{message}"):
        expand_design(load_space_from_text(text), False)
