from pathlib import Path

import pytest

from mdfe.recipe import Recipe
from search.execution import model_costs
from search.execution.model_costs import ModelCost, get_model_cost
from search.study.cost_estimates import estimate_store_bytes
from tests.support.commands import ROOT, write_file
from tests.support.driver import plan_run

SPACE = """
base: {epochs: 1, steps_per_epoch: 1}
rows:
  wide: {width: 0.25, r: 4}
  flipped: {flip_test: true}
  larger images: {image_size: [32, 48], nla_softmax: true}
"""


@pytest.mark.slow
def test_the_cost_before_training_equals_that_of_the_finished_trial():
    trials = plan_run(write_file("a.yaml", SPACE)).run_jobs().trials
    costs = [get_model_cost(trial.recipe) for trial in trials]
    assert costs == [ModelCost(trial.outcome.parameters, trial.outcome.flops) for trial in trials]
    assert len(set(costs)) == 4


def test_each_architecture_is_built_once(monkeypatch):
    built_recipes = []
    monkeypatch.setattr(model_costs, "_costs", {})
    monkeypatch.setattr(model_costs, "_measure_model_cost", built_recipes.append)
    for values in ({"width": 0.25}, {"width": 0.251, "lr": 1e-3, "seed": 1}, {"width": 0.27}, {"width": 0.27, "r": 4}):
        get_model_cost(Recipe(pretrained=False, **values))
    assert [recipe.width for recipe in built_recipes] == [0.25, 0.27, 0.27]


@pytest.mark.parametrize("backbone", ["timm/test_vit", "timm/mobilenetv3_small_050", "build_stem"])
def test_the_estimate_for_a_backbone_that_is_not_built_in_is_near_the_size_of_its_checkpoint(backbone):
    parts = ROOT / "tests/programs/self_loading_backbone.py"
    base = f"backbone: {backbone}, attention: none, pretrained: false, epochs: 1, steps_per_epoch: 1"
    run = plan_run(write_file("space.yaml", f"parts: {parts}\nbase: {{{base}}}"))
    estimate = estimate_store_bytes(run.controller.studies, run.controller.plan)
    run.run_jobs()
    (checkpoint,) = Path("runs/store/checkpoints").iterdir()
    assert checkpoint.stat().st_size < estimate < 1.2 * checkpoint.stat().st_size + 200_000
