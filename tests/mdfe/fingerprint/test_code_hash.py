import ast
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from safetensors.torch import save_file

from mdfe.datasets.demo import apply_demo_overlay
from mdfe.device.detection import detect_hardware
from mdfe.device.hardware import Hardware
from mdfe.errors import InputError
from mdfe.fingerprint import symbol_table
from mdfe.fingerprint.code_hash import hash_reachable_code
from mdfe.fingerprint.keys import compute_fingerprint, compute_scorer_key, compute_state_keys
from mdfe.models.network import Network
from mdfe.recipe import Recipe
from mdfe.training.loader import DeviceData
from mdfe.training.pretrained import fetch_weights
from mdfe.training.session import TrainingSession
from tests.support.source_edits import apply_source_edits, clear_hash_caches

SHORT_RECIPE = Recipe(**apply_demo_overlay({}, {"epochs": 2, "warmup_epochs": 1, "milestones": (1,)}))


def compute_keys(recipe=SHORT_RECIPE):
    fingerprint = compute_fingerprint(recipe, "data", Hardware("cpu", "bfloat16"))
    return {
        "training": compute_state_keys(fingerprint.key, recipe)[-1],
        "scoring": compute_scorer_key(recipe, "scored"),
    }


def find_changed_keys(*edits, recipe=SHORT_RECIPE):
    before = compute_keys(recipe)
    with apply_source_edits(*edits):
        return {name for name, key in compute_keys(recipe).items() if key != before[name]}


GENERATOR_SOURCE = "def create_generator(seed: int, purpose: str, epoch: int = 0) -> np.random.Generator:\n"
GENERATOR_SOURCE += "    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), epoch])\n"
FLIP = "FLIP_PROBABILITY = 0.5"
INERT_EDITS = {
    "docstring": [("training/trainer.py", "The training step.", "Reworded.")],
    "comment and layout": [("training/transforms.py", FLIP, "# A comment.\nFLIP_PROBABILITY = (0.50)")],
    "unused function": [("training/trainer.py", "", "import json\ndef rate(): return json.dumps(1)\nUNUSED = 1")],
    "unused method": [
        ("training/sampler.py", "    def sample_epoch(", "    def never_called(self): ...\n    def sample_epoch(")
    ],
    "annotations": [
        ("training/transforms.py", FLIP, "from typing import Final\nFLIP_PROBABILITY: Final[float] = 0.5"),
        ("training/seeding.py", "epoch: int = 0) -> np.random.Generator", "epoch: 'int | None' = 0)"),
        ("models/network.py", "    mean: Tensor\n", "    mean: Tensor\n    channels: int\n"),
    ],
    "messages": [
        ("training/sampler.py", "a batch needs", "each batch takes"),
        ("training/session.py", "the checkpoint does not match the model", "this checkpoint is of another model"),
        ("training/acceleration.py", "Training without", "Continuing without"),
        ("io/tensor_file.py", "such as", "for example"),
    ],
    "a moved definition": [
        ("training/seeding.py", GENERATOR_SOURCE, "from mdfe.training.checkpoint import create_generator\n"),
        ("training/checkpoint.py", "", "import zlib\nfrom numpy import random\n" + GENERATOR_SOURCE.replace("np.", "")),
    ],
    "a new part": [
        ("components/registry.py", "ATTENTION = {", 'ATTENTION = {"new": ComponentSpec("mdfe.models.new", "New"),')
    ],
    "a new key": [("recipe/fields.py", "    flip_test:", "    new_option: bool = False\n    flip_test:")],
    "locks, cgroups and threads": [
        ("io/locking.py", "LEASE_SECONDS = 30.0", "LEASE_SECONDS = 20.0"),
        ("device/resources.py", '"cpu.max"', '"cpu.limit"'),
        ("device/resources.py", "2 * thread_count", "3 * thread_count"),
        ("training/loader.py", "2 * 2**30", "3 * 2**30"),
    ],
    "unused parts": [("losses/triplet.py", "+ margin", "- margin"), ("training/optimizers.py", "= 0.9", "= 0.8")],
    "initial weights, unused": [("models/foreign_checkpoint.py", "copy=True", "copy=False")],
    "re-ranking, unused": [("inference/reranking.py", "", "torch = print('imported')")],
}


@pytest.mark.parametrize("kind", INERT_EDITS)
def test_an_inert_edit_changes_no_key(kind):
    assert find_changed_keys(*INERT_EDITS[kind]) == set()


@pytest.mark.parametrize(
    ("file", "old", "new", "key"),
    [
        ("training/transforms.py", FLIP, "FLIP_PROBABILITY = 0.4", "training"),
        ("training/transforms.py", "", "FLIP_PROBABILITY += 0.1", "training"),
        ("training/transforms.py", "import numpy as np", "import cupy as np", "training"),
        ("training/trainer.py", "", "torch.set_default_dtype(torch.float64)", "training"),
        ("training/trainer.py", '"batches"', '"other batches"', "training"),
        ("training/session.py", "self._learning_rates[self.epoch]", "self._learning_rates[0]", "training"),
        ("components/registry.py", "RESNET_BLOCKS = (3,", "RESNET_BLOCKS = (2,", "training"),
        ("losses/centre.py", "RATE = 0.5", "RATE = 0.1", "training"),
        ("datasets/decoding.py", "BILINEAR", "BICUBIC", "training scoring"),
        ("metrics.py", "100 * precision", "99 * precision", "scoring"),
    ],
)
def test_an_effective_edit_changes_its_key_and_no_other(file, old, new, key):
    assert find_changed_keys((file, old, new)) == set(key.split())


def test_the_schedule_counts_through_its_rates(monkeypatch):
    before = compute_keys()
    monkeypatch.setattr("mdfe.training.lr_schedule.WARMUP_START_FACTOR", 0.1)
    assert compute_keys()["training"] != before["training"]


@pytest.mark.parametrize("root", ["mdfe.training.gone:train", "mdfe.training.trainer:Gone", "mdfe.recipe:Recipe.gone"])
def test_a_missing_root_is_an_error(root):
    with pytest.raises(InputError, match=r"(?i)gone"):
        hash_reachable_code(root)


INFRASTRUCTURE_MODULES = (
    *("mdfe.io.locking", "mdfe.io.record_file", "mdfe.io.atomic_write", "mdfe.datasets.integrity"),
    "mdfe.device.resources",
)
# Each learning rate that these return is in a key: see test_the_schedule_counts_through_its_rates.
SCHEDULE_FUNCTIONS = (
    "compute_learning_rates",
    "compute_warmup_rate_increases",
    "_compute_warmup_factor",
    "decay_epochs",
)
INFRASTRUCTURE_FUNCTIONS = ("get_available_image_bytes",)


def trace_calls(action):
    """Return the package's functions that `action` calls, on any thread, as (module, first line)."""
    called = set()

    def record_call(frame, event, argument):
        module = frame.f_globals.get("__name__", "")
        if event == "call" and module.startswith("mdfe.") and not frame.f_code.co_name.startswith("<"):
            called.add((module, frame.f_code.co_firstlineno, frame.f_code.co_filename))

    sys.setprofile(record_call)
    threading.setprofile(record_call)
    try:
        action()
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    return {(module, line) for module, line, file in called if Path(file).is_file()}


def find_function_at(module, line):
    statements = (statement for group in symbol_table.find_module(module).definitions.values() for statement in group)
    functions = (node for statement in statements for node in ast.walk(statement) if isinstance(node, ast.FunctionDef))
    return next(
        (node for node in functions if min(statement.lineno for statement in (node, *node.decorator_list)) == line),
        None,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [{}, {"attention": "cbam", "pooling": "gem", "metric_loss": "triplet", "optimizer": "sgd", "rerank": True}],
    ids=["paper", "other parts"],
)
def test_a_mutation_of_each_function_that_runs_changes_the_right_key(demo, changes):
    save_file(Network(replace(SHORT_RECIPE, attention="none")).backbone.state_dict(), "w.safetensors")
    recipe = replace(SHORT_RECIPE, pretrained="w.safetensors", **changes)
    weights, before, sessions = fetch_weights(recipe), compute_keys(recipe), []
    hardware = detect_hardware("cpu")

    def train_and_resume():
        device_data = DeviceData(demo, hardware, Path("empty cache"), 1)
        first = TrainingSession(recipe, device_data, weights)
        first.train_epoch()
        sessions.append(TrainingSession(recipe, device_data, None, first.serialize_checkpoint()))
        sessions[0].trainer.loader.upload_pixels_to_device()
        sessions[0].train_epoch()
        device_data.get_loader(demo.scored, recipe.input_size)

    training = trace_calls(train_and_resume)
    scoring = trace_calls(sessions[0].evaluate_model) - training
    assert len(training) > 50
    assert len(scoring) > 15
    unhashed_functions = []
    for module, line in sorted(training | scoring):
        # These compute the keys themselves, and format messages.
        if module.startswith(("mdfe.fingerprint", "mdfe.errors")) or not (function := find_function_at(module, line)):
            continue
        if function.name in SCHEDULE_FUNCTIONS:
            continue
        if module in INFRASTRUCTURE_MODULES or function.name in INFRASTRUCTURE_FUNCTIONS:
            continue
        function.body.insert(0, ast.parse("mutant = 1").body[0])
        clear_hash_caches()
        changed = {name for name, key in compute_keys(recipe).items() if key != before[name]}
        del function.body[0]
        if ("training" not in changed) if (module, line) in training else changed != {"scoring"}:
            unhashed_functions.append((module, function.name, changed))
    clear_hash_caches()
    assert unhashed_functions == []
