"""The migration of parts files that import layers, losses or augmentations under their names of version 0.2.0.

Such a file cannot be edited: its models refuse another source, and its keys cover the source and the imported
definitions. released_imports.json has, for each released name, the current `target`, the `definitions` hashes that
stored keys contain, and the `equivalent` hashes of later source. `python -m tests.support.releases` appends to those.
"""

import functools
import importlib
import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

RELEASED_IMPORTS = Path(__file__).with_name("released_imports.json")
# Current method names by released name, for the classes that a parts file may subclass.
RENAMED_METHODS = {
    "mdfe.losses.cosine.CosineLoss": {"own": "compute_target_logits", "others": "compute_nontarget_logits"},
    "mdfe.losses.centre.CentreLoss": {"move": "update_centres"},
}


@functools.cache
def load_released_imports() -> dict[str, dict[str, Any]]:
    """Return the entries by released dotted name."""
    return json.loads(RELEASED_IMPORTS.read_bytes())


def get_released_aliases(module_name: str) -> dict[str, str]:
    """Return the current dotted name of each definition that the released module `module_name` had."""
    entries = ((*name.rsplit(".", 1), entry["target"]) for name, entry in load_released_imports().items())
    return {name: target for module, name, target in entries if module == module_name}


def get_released_name(module_name: str, name: str) -> str:
    """Return the unqualified released name of a current definition; `name` itself if it has none."""
    entries = load_released_imports().items()
    released_names = (released for released, entry in entries if entry["target"] == f"{module_name}.{name}")
    return next(released_names, name).rpartition(".")[2]


def find_released_definition_hashes(source_hash: str) -> dict[str, str] | None:
    """Return the released definition hashes of the code whose current hash is `source_hash`, if it is equivalent."""
    entries = load_released_imports().values()
    return next((entry["definitions"] for entry in entries if source_hash in entry["equivalent"]), None)


@contextmanager
def provide_released_imports(source: str) -> Iterator[None]:
    """Make the released modules that `source` mentions importable. On exit, forward its patches and overrides."""
    identifiers = set(re.findall(r"\w+", source))
    aliases, classes = [], []
    for dotted_name, entry in load_released_imports().items():
        module_name, _, released_name = dotted_name.rpartition(".")
        if identifiers.issuperset(module_name.split(".")):
            target_module_name, _, name = entry["target"].rpartition(".")
            module, target_module = _import_or_create_module(module_name), importlib.import_module(target_module_name)
            setattr(module, released_name, value := getattr(target_module, name))
            aliases.append((module, released_name, target_module, name, value))
            classes += [(value, *names) for names in RENAMED_METHODS.get(dotted_name, {}).items()]
    methods = {(owner, name): vars(owner).get(name) for base, _, name in classes for owner in _list_subclasses(base)}
    for base, released_name, name in classes:
        for owner in _list_subclasses(base):
            if name in vars(owner):
                setattr(owner, released_name, vars(owner)[name])
    yield
    for module, released_name, target_module, name, value in aliases:
        if getattr(module, released_name) is not value:
            setattr(target_module, name, getattr(module, released_name))
    for base, released_name, name in classes:
        for owner in _list_subclasses(base):
            if vars(owner).get(released_name) is not methods.get((owner, name)):
                setattr(owner, name, vars(owner)[released_name])


def _import_or_create_module(module_name: str) -> ModuleType:
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError:
        parent_name, _, name = module_name.rpartition(".")
        parent, module = _import_or_create_module(parent_name), ModuleType(module_name)
        module.__path__ = []
        sys.modules[module_name] = module
        setattr(parent, name, module)
        return module


def _list_subclasses(base: type) -> Iterable[type]:
    children: list[type] = base.__subclasses__()
    return [base, *(subclass for child in children for subclass in _list_subclasses(child))]
