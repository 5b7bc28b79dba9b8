"""Maintain mdfe/fingerprint/releases.json, the append-only list of source hashes that train and score alike.

After an edit that changes no weight and no score, `python -m tests.support.releases` appends the new hashes to their
groups, and the slow tests in test_releases.py prove the equivalence. After an edit that does change them, name the
components with `--changed`: each starts a new group, and its stored results are trained or scored again.
"""

import argparse
import io
import json
import subprocess
import tarfile
from pathlib import Path

from mdfe.components import registry
from mdfe.components.plugins import PartsFile
from mdfe.fingerprint import component_hashes
from mdfe.fingerprint.code_hash import ReachabilitySpec, hash_reachable_definitions
from mdfe.fingerprint.digests import hash_values
from mdfe.fingerprint.parts_hash import hash_importable_definition
from mdfe.fingerprint.released_imports import RELEASED_IMPORTS
from mdfe.fingerprint.releases import RELEASES
from mdfe.recipe import Recipe
from tests.support.commands import ROOT

COMMITS = {"0.1.0": "dd28c52", "0.2.0": "6780fba"}
USER_BACKBONE_PATH = Path(__file__).parents[1] / "programs" / "user_backbone.py"
TIMM_COMPONENT = "backbone timm"  # One entry for all of timm's models.
# Network components that version 0.2.0 lacks, so that no training is compared with that version's.
ADDED_NETWORK_CHANGES = [
    {"backbone": "timm/test_vit", "attention": "none", "pooling": "cls", "drop_path": 0.3},
    {"drop_path": 0.3, "embedding_dim": 32},
]
# Likewise for the training components, with the adapters of a parts file's optimizer, sampler and metadata.
ADDED_TRAINING_CHANGES = {
    "layer_decay": 0.8, "grad_clip": 1, "ema_decay": 0.5, "optimizer": "rmsprop",
    "batch_sampler": "single_camera_batches", "parts": str(USER_BACKBONE_PATH.with_name("training_parts.py")),
}  # fmt: skip


def extract_release(release, directory):
    archive = subprocess.run(["git", "archive", COMMITS[release]], cwd=ROOT, check=True, capture_output=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(directory, filter="data")
    return directory


def list_overrides_for_all_components():
    """Return changes to the paper's recipe that together use every built-in component, each in one change."""
    tables = {
        "attention": registry.ATTENTION,
        "pooling": [name for name in registry.POOLING if name != "cls"],
        "identity_loss": registry.IDENTITY_LOSSES,
        "metric_loss": registry.METRIC_LOSSES,
        "augmentation": registry.AUGMENTATIONS,
        "optimizer": registry.OPTIMIZERS,
    }
    defaults = Recipe()
    changes = [{key: name} for key, table in tables.items() for name in table if name != getattr(defaults, key)]
    changes += [{"backbone": name, "attention": "none"} for name in (*registry.BACKBONES, "timm/resnet18")]
    changes += [
        {"frozen_epochs": 1},
        {"branches": 4, "attention": "none"},
        {"keep_aspect": True, "image_size": [32, 48]},
    ]
    return [{}, *changes, {"backbone": "UserBackbone", "attention": "none", "parts": str(USER_BACKBONE_PATH)}]


def build_recipe(values):
    return Recipe(**values | ({"parts": PartsFile.read(Path(values["parts"]))} if "parts" in values else {}))


def collect_definition_hashes():
    """Return the hashes of the definitions of each component, by its name."""
    components = {}
    for changes in (*list_overrides_for_all_components(), *ADDED_NETWORK_CHANGES, ADDED_TRAINING_CHANGES):
        for device in ("cpu", "cuda"):
            components |= component_hashes.hash_training_code(
                build_recipe(changes | {"pretrained": "parts" not in changes}), device, "float32"
            )
    components[TIMM_COMPONENT] = components.pop("backbone timm/resnet18")
    unlisted_names = (
        "backbone UserBackbone",
        "backbone timm/test_vit",
        "optimizer rmsprop",
        "batch sampler single_camera_batches",
    )
    return {name: component.definitions for name, component in components.items() if name not in unlisted_names}


def compute_source_hashes():
    """Return the hash of each component's current source, before it is mapped to the first of its group."""
    return {name: hash_values(definitions) for name, definitions in collect_definition_hashes().items()} | {
        "scorer": component_hashes.hash_scoring_source(rerank=False),
        "scorer with re-ranking": component_hashes.hash_scoring_source(rerank=True),
    }


def append_source_hashes(path=RELEASES, changed_components=()):
    """Return the names of the components that got a new entry."""
    releases, hashes, appended = json.loads(path.read_bytes()), compute_source_hashes(), []
    if unknown := set(changed_components) - hashes.keys():
        raise ValueError(f"unknown components {sorted(unknown)}; choose from {sorted(hashes)}")
    for name, source_hash in hashes.items():
        groups = releases["equivalent"].setdefault(name, [])
        if any(source_hash in group for group in groups):
            continue
        if name in changed_components or not groups:
            groups.append([])
            if name == TIMM_COMPONENT:
                releases["definitions"][source_hash] = collect_definition_hashes()[name]
        groups[-1].append(source_hash)
        appended.append(name)
    path.write_text(_format_json(releases, depth=2, indent="") + "\n")
    return appended


def append_import_hashes(path=RELEASED_IMPORTS, changed_components=()):
    """Declare the definitions that parts files import equivalent, except those that `changed_components` reach."""
    entries, definitions = json.loads(path.read_bytes()), collect_definition_hashes()
    changed_names = {name for component in changed_components for name in definitions.get(component, ())}
    for entry in entries.values():
        root = ":".join(entry["target"].rsplit(".", 1))
        if not changed_names.isdisjoint(hash_reachable_definitions(ReachabilitySpec((root,)))):
            entry["changed"] = True  # Later source is equivalent to the changed code, not to the released code.
        if "changed" not in entry and (source_hash := hash_importable_definition(root)) not in entry["equivalent"]:
            entry["equivalent"].append(source_hash)
    path.write_text(_format_json(entries, depth=1, indent="") + "\n")


def _format_json(value, depth, indent):
    """Give each key a line of its own down to `depth`, and one level deeper for the large tables of 0.1.0."""
    if not depth:
        return json.dumps(value)
    lines = (
        f"{indent}  {json.dumps(key)}: {_format_json(item, depth - (key != '0.1.0'), indent + '  ')}"
        for key, item in value.items()
    )
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--changed", nargs="+", default=[], metavar="COMPONENT", help="those that now train differently"
    )
    changed_components = parser.parse_args().changed
    print("Appended:", ", ".join(append_source_hashes(changed_components=changed_components)) or "nothing")
    append_import_hashes(changed_components=changed_components)
