"""Files of release 0.1.0 that its fixture workspace does not have."""

import json
from pathlib import Path

import pytest

from mdfe.device.hardware import Hardware
from mdfe.fingerprint.keys import compute_fingerprint, compute_state_keys
from mdfe.recipe import Recipe
from mdfe.training.checkpoint import CheckpointType
from search.storage.migrations import InitialWeightsAudit
from search.storage.result_store import STORE_FORMAT, ResultStore
from search.storage.search_log import read_all_logs
from tests.support.commands import write_file

HISTORY = [{"epoch": 1}, {"epoch": 2, "scores": {"mAP": 7.0}}]


def write_json(name, value):
    write_file(f"store/{name}.json", json.dumps(value))


def write_log_entry(number, key, recipe, **values):
    entry = {"number": number, "key": key, "recipe": recipe, "confirms": False, "start": 0, "votes": [], "pruned": []}
    write_json(f"searches/log/{number:06d}", entry | values)


@pytest.fixture(autouse=True)
def format_1_store():
    write_json("format", {"format": 1, "id": "old"})


@pytest.mark.parametrize("is_initialized", [False, True])
def test_log_entries_and_divergences_are_upgraded_in_memory_or_on_disk(is_initialized):
    write_json("results/finished-scorer", {"history": HISTORY})
    write_log_entry(0, "finished-scorer", {"epochs": 2}, ended=2)
    write_log_entry(1, "paused-scorer", {"epochs": 9}, ended=2, pruned=HISTORY)
    write_log_entry(2, "diverged-scorer", {"epochs": 9}, ended=3)
    write_log_entry(3, "interrupted-scorer", {"epochs": 9}, ended=None)
    for state, cause in (("a", "the features were not finite after epoch 5"), ("b", "the loss was not finite")):
        write_json(f"diverged/{state}", {"cause": cause, "history": [], "share": 1})
    if is_initialized:
        ResultStore("store").initialize()
    store = ResultStore("store")
    (log,) = read_all_logs(store)
    assert [(entry.until, entry.is_charged_in_full, entry.scores, entry.cause) for entry in log] == [
        (2, True, {"2": {"mAP": 7}}, ""),
        (9, True, {"2": {"mAP": 7}}, ""),
        (9, True, {}, "it diverged in epoch 3"),
        (9, True, {}, ""),
    ]
    assert [bool(store.get_divergence(state)) for state in "ab"] == [False, True]
    expected_header = {"format": STORE_FORMAT if is_initialized else 1, "id": "old"}
    assert json.loads(Path("store/format.json").read_bytes()) == expected_header
    assert Path("store/diverged/a.json").exists() != is_initialized


def test_a_checkpoint_that_derives_from_imagenet_clears_its_training():
    pairs = [(False, "resnet50"), (True, "resnet50"), (True, "mobilenet_v2")]
    fingerprints, writer = [], ResultStore("store")
    for number, (pretrained, backbone) in enumerate(pairs):
        recipe = Recipe(pretrained=pretrained, backbone=backbone, attention="none", epochs=1)
        fingerprints.append(fingerprint := compute_fingerprint(recipe, "data", Hardware("cpu", "float32")))
        writer.put_fingerprint(fingerprint)
        state = compute_state_keys(fingerprint.key, recipe)[-1]
        writer.states.create_checkpoint(state, CheckpointType.END, backbone.encode())
        write_log_entry(number, f"{state}-scorer", recipe.to_dict(), ended=1)
    audit = InitialWeightsAudit(ResultStore("store"))
    assert [audit.is_untrusted(item.recipe, item.key) for item in fingerprints] == [False, True, True]
    audit.verify_checkpoints(lambda recipe, checkpoint: checkpoint == b"resnet50")
    assert [audit.is_untrusted(item.recipe, item.key) for item in fingerprints] == [False, False, True]
