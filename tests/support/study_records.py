"""Synthetic study records, and an independent implementation of the recommendation rule."""

import itertools
from dataclasses import replace

import numpy as np

from mdfe.recipe import RECIPE_FIELDS, Recipe
from reports.schema import (
    METRICS,
    SCORE_NAMES,
    ParameterRange,
    RowRecord,
    StudyRecord,
    TrialOutcome,
    TrialRecord,
    TrialState,
)

SPECIAL_CHARACTER_NAMES = [
    "<script>alert(1)</script>",
    "50%_r&d",
    "=1+1",
    "it's",
    r"[x] \input{y} $z^2$ #~|*",
    "é β 车 ../..",
]
REFERENCE_FLOPS = 1000


def create_row(name, mean, random, seeds=3, status=TrialState.FINISHED, confirms=False, spread=0.3, **settings):
    """Return a row with `seeds` trials, whose scores have the SD `spread`. `status` is the state of the first trial."""
    identity_effects = random.normal(0, 1, 100)
    trials = []
    for seed in range(seeds):
        values = mean + identity_effects + random.normal(0, spread)
        outcome = TrialOutcome(
            status=TrialState.FINISHED,
            epoch=10,
            scores=dict.fromkeys(SCORE_NAMES, float(values.mean())),
            identities={"queries": [1] * 100, **dict.fromkeys(METRICS, values.round(4).tolist())},
            hours=1.5,
            parameters=24_000_000,
            devices=["synthetic GPU"],
        )
        if seed == 0 and status != TrialState.FINISHED:
            outcome = replace(outcome, status=status, scores={}, identities={}, cause=f"<b>{name}</b> went wrong")
        key = f"{random.integers(2**62):x}"
        trials.append(
            TrialRecord(
                key=key, seed=seed, outcome=outcome, code="c0de", precision="bfloat16", confirms=confirms, own_epochs=10
            )
        )
    recipe = Recipe(**{"epochs": 10} | {key: value for key, value in settings.items() if key in RECIPE_FIELDS})
    return RowRecord(
        name=name,
        settings=settings,
        recipe=recipe.get_effective_values(),
        export=recipe.to_dict(),
        published={},
        trials=trials,
    )


def create_study(rows, **changes):
    values = {
        "name": "made_up",
        "design": "grid",
        "objective": "mAP",
        "split": "validation",
        "dataset": "crops",
        "layout": "manifest",
        "data": "da7a" * 8,
        "population": "p",
        "counts": {"images": 900, "identities": 90, "queries": 100, "gallery": 300},
        "device": "cuda",
        "reference": rows[0].name,
        "citation": "",
        "rows": rows,
        "axes": {},
        "complete": True,
    }
    return StudyRecord(**values | changes)


def create_grid_study(count, seeds=3, **changes):
    """Return a grid of `count` rows over `lr` and `r`."""
    random, r_count = np.random.default_rng(0), 10
    cells = [(round(1e-4 * 1.2 ** (index // r_count), 6), 1 + index % r_count) for index in range(count)]
    rows = [
        create_row(f"lr={lr}, r={r}", 70 + r / 2 - 4e3 * abs(lr - 4e-4), random, seeds, lr=lr, r=r) for lr, r in cells
    ]
    axes = {"r": ParameterRange(low=1, high=r_count), "lr": ParameterRange(low=1e-4, high=cells[-1][0], log=True)}
    return create_study(rows, axes=axes, **changes)


def create_nla_study(gain, seeds=3, spread=0.2, **changes):
    """Return a record of spaces/nla.yaml. `gain(placement, r)` is a row's true gain over no attention."""
    random = np.random.default_rng(0)
    placements = {"one": ("conv4_6",), "three": Recipe.placement, "five": ("conv3_3", "conv4_4", *Recipe.placement)}
    rows = [create_row("attention=none", 70, random, seeds, spread=spread, attention="none")]
    for (name, placement), r in itertools.product(placements.items(), (4, 8, 16)):
        values = {"attention": "nla", "placement": placement, "r": r}
        row = create_row(f"placement={name}, r={r}", 70 + gain(name, r), random, seeds, spread=spread, **values)
        rows.append(replace(row, settings=values | {"placement": name}))
    return create_study(rows, **changes)


def create_special_character_study(**changes):
    random = np.random.default_rng(0)
    rows = [create_row(name, 70 + index, random, kind=name) for index, name in enumerate(SPECIAL_CHARACTER_NAMES)]
    return create_study([*rows, create_row("<i>", 70, random, status=TrialState.FAILED)], **changes)


def create_history(key):
    return [
        {
            "epoch": epoch,
            "rate": 1e-3,
            "losses": {"loss": 7 / epoch},
            "seconds": 1,
            "time": 1.7e9 + epoch,
            "device": "GPU",
        }
        | ({"scores": dict.fromkeys(METRICS, 50 + epoch + int(key[-1], 16))} if epoch % 5 == 0 else {})
        for epoch in range(1, 11)
    ]


def replace_outcomes(row, **changes):
    """Return `row` with `changes` applied to the outcome of each trial."""
    return replace(row, trials=[replace(trial, outcome=replace(trial.outcome, **changes)) for trial in row.trials])


def replace_flops(row, flops):
    return replace_outcomes(row, flops=flops)


def create_tied_row(row, name):
    """Return a row that ties with `row` exactly."""
    return replace(row, name=name, trials=[replace(trial, key=f"{name}{trial.key}") for trial in row.trials])


def generate_study(seed):
    """Return a random study that may have failed, diverged, paused and tied rows, all with the same seeds."""
    random = np.random.default_rng(seed)
    seed_count, rows = int(random.choice([1, 3, 3, 3])), []
    other_names = random.permutation([*SPECIAL_CHARACTER_NAMES, "-dash"])[: random.integers(1, 5)].tolist()
    states = [TrialState.FINISHED, TrialState.FAILED, TrialState.DIVERGED, TrialState.PAUSED]
    for index, name in enumerate(["base", *other_names]):
        status = states[random.choice(len(states), p=[0.79, 0.05, 0.08, 0.08])]
        gain = random.choice([0, 0, 0, 0.3, -3, 3]) if index else 0
        row = create_row(name, 70 + gain, random, seed_count, status, spread=0.05, r=index + 1)
        if index and random.random() < 0.25:
            row = replace(create_tied_row(rows[random.integers(index)], f"tie{index}"), export=row.export)
        flops = random.choice([0, 500, 800, 801, 1000, 1500]).item() if index else REFERENCE_FLOPS
        rows.append(replace_flops(row, flops))
    return create_study(rows, name=f"study{seed}", design="rows", complete=bool(random.random() < 0.95))


def compute_expected_recommendation(study, verdicts):
    """Return the rule that applies and the recommended row's name, from the trials and `verdicts` by row name."""
    states = {row.name: {trial.outcome.status for trial in row.trials} for row in study.rows}
    finished_rows = [row for row in study.rows if states[row.name] == {TrialState.FINISHED}]
    if not study.complete or not finished_rows or any(TrialState.FAILED in values for values in states.values()):
        return "none", None
    means = {row.name: np.mean([trial.outcome.scores["mAP"] for trial in row.trials]) for row in finished_rows}
    flops = {row.name: row.trials[0].outcome.flops for row in finished_rows}
    if better_names := [name for name in means if verdicts.get(name) == "better"]:
        return "better", max(better_names, key=means.get)
    if cheaper_names := [name for name in means if verdicts.get(name) == "equal" and 0 < flops[name] <= 800]:
        return "cheaper", min(cheaper_names, key=lambda name: (flops[name], -means[name]))
    if any(verdicts.values()):
        return "reference", study.reference
    return "highest mean", max(means, key=means.get)


def create_row_with_worse_late_seeds(name, mean, seed_count):
    """Seeds 0 to 2 score about `mean`, and later seeds 15 points less. Rows share their per-identity deviations."""
    high, low = (create_row(name, x, np.random.default_rng(0), seed_count, spread=0.01) for x in (mean, mean - 15))
    trials = high.trials[:3] + low.trials[3:]
    return replace(high, trials=[replace(trial, key=f"{name}{trial.key}") for trial in trials])


def create_unequal_seeds_study():
    """Return a study whose second row has the higher mean, but is lower on the three seeds that both rows have."""
    reference, other = create_row_with_worse_late_seeds("base", 75, 6), create_row_with_worse_late_seeds("b", 74, 3)
    return create_study([replace_flops(reference, 1000), replace_flops(other, 2000)])


def create_confirmed_search():
    """Return an open search whose recommended row has the lowest score on the search seed."""
    random, rows = np.random.default_rng(0), []
    scores = {"reference": (66, 71), "finalist": (75, 68), "unconfirmed": (73, None), "other": (69, None)}
    for index, (name, (search_score, confirmed_score)) in enumerate(scores.items(), 1):
        row = create_row(name, search_score, random, 1, lr=index * 1e-4)
        confirmations = create_row(name, confirmed_score, random, confirms=True).trials if confirmed_score else []
        trials = row.trials + [replace(trial, seed=1000 + trial.seed) for trial in confirmations]
        rows.append(replace(row, trials=trials))
    axes = {"lr": ParameterRange(low=1e-4, high=4e-4, log=True, continuous=True)}
    return create_study(rows, design="optimize", axes=axes)


def create_conditional_study():
    """Return a grid of a bundle, `size`, and an optimizer that sets its own `lr` values. The gains are additive."""
    random, rows = np.random.default_rng(0), []
    bundles = {"small": {"image_size": 128, "padding": 5}, "large": {"image_size": 256, "padding": 10}}
    optimizer_gains = {("adam", 1e-4): 0, ("adam", 1e-3): 2, ("sgd", 1e-3): 4, ("sgd", 1e-2): 10}
    for (size, fixed_values), ((optimizer, lr), gain) in itertools.product(bundles.items(), optimizer_gains.items()):
        name, settings = f"size={size}, optimizer={optimizer}, lr={lr}", {"optimizer": optimizer, "lr": lr}
        row = create_row(name, 70 + gain + 3 * (size == "large"), random, spread=0.05, **settings, **fixed_values)
        rows.append(replace(row, settings={"size": size} | settings, conditions={"lr": "optimizer"}))
    return create_study(rows, bundles={"size": bundles})


def create_two_objective_search():
    """Return a confirmed search over mAP and FLOPs. Its front is small, medium and large; only large is confirmed."""
    random, rows = np.random.default_rng(0), []
    for name, score, flops, is_confirmed in (
        ("reference", 70, 4e9, True),
        ("large", 80, 8e9, True),
        ("medium", 75, 2e9, False),
        ("small", 60, 1e9, False),
        ("dominated", 55, 3e9, False),
    ):
        row = create_row(name, score, random, 1, lr=score * 1e-5)
        confirmations = create_row(name, score, random, confirms=True).trials if is_confirmed else []
        trials = row.trials + [replace(trial, seed=1000 + trial.seed) for trial in confirmations]
        rows.append(replace_flops(replace(row, trials=trials), int(flops)))
    rows.append(create_row("paused row", 0, random, 1, TrialState.PAUSED, lr=1e-4))
    return create_study(rows, design="optimize", cost_objective="flops")
