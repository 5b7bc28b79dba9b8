"""Equivalence classes of component hashes that train identically, as proved for a release or declared by the user."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from mdfe.fingerprint.digests import hash_values
from mdfe.fingerprint.keys import TrainingFingerprint
from mdfe.fingerprint.releases import load_releases
from mdfe.recipe import Recipe

FIRST_RELEASE = "0.1.0"  # It hashed whole files, so this name stands for its hash of every component.
INITIAL_WEIGHTS = "pretrained file"


@dataclass(frozen=True)
class EquivalentHashes:
    """Two hashes of one component. The field names are stored."""

    unit: str
    new: str
    old: str
    changed: tuple[str, ...] = ()  # The definitions that differ, as far as known.


class CodeEquivalence:
    def __init__(self, declared: Iterable[EquivalentHashes] = ()) -> None:
        self._groups: dict[tuple[str, str], set[str]] = {}
        for component in load_releases()[FIRST_RELEASE]["units"]:
            self.add_pair(
                EquivalentHashes(component, self.resolve_release_hash(component, FIRST_RELEASE), FIRST_RELEASE)
            )
        for pair in declared:
            self.add_pair(pair)

    def add_pair(self, pair: EquivalentHashes) -> None:
        merged_group = self._get_equivalent_hashes(pair.unit, pair.new) | self._get_equivalent_hashes(
            pair.unit, pair.old
        )
        self._groups |= {(pair.unit, version): merged_group for version in merged_group}

    def _get_equivalent_hashes(self, component: str, version: str) -> set[str]:
        return self._groups.get((component, version), {version})

    def is_equivalent(self, pair: EquivalentHashes) -> bool:
        return pair.old in self._get_equivalent_hashes(pair.unit, pair.new)

    @staticmethod
    def resolve_release_hash(component: str, version: str) -> str:
        """Return the hash that is equivalent to the first release's `component`, and any other `version` unchanged."""
        return load_releases()["equivalent"][component][0][0] if version == FIRST_RELEASE else version

    @staticmethod
    def get_stored_hashes(planned: TrainingFingerprint, stored: TrainingFingerprint) -> dict[str, str]:
        """Return the stored fingerprint's hash of each planned component."""
        if stored.code.keys() == planned.code.keys():
            return stored.code
        is_first_release = stored.code == _build_first_release_hashes(tuple(planned.code))
        return dict.fromkeys(planned.code, FIRST_RELEASE if is_first_release else hash_values(stored.code))

    def find_changed_components(self, planned: TrainingFingerprint, stored: TrainingFingerprint) -> list[str]:
        """Return the components whose planned and stored hashes are not known to be equivalent."""
        versions = self.get_stored_hashes(planned, stored)
        return [
            component
            for component, old in versions.items()
            if not self.is_equivalent(EquivalentHashes(component, planned.code[component], old))
        ]


def to_first_release_fingerprint(planned: TrainingFingerprint) -> TrainingFingerprint | None:
    """Return the fingerprint that 0.1.0 gave this training; None if it lacked one of the components.

    It is rebuilt, since that release recorded no fingerprint for a trial that ended before its first checkpoint.
    """
    code = _build_first_release_hashes(tuple(planned.code))
    return replace(planned, code=code) if code else None


@functools.cache
def _build_first_release_hashes(components: tuple[str, ...]) -> dict[str, str] | None:
    first_release = load_releases()[FIRST_RELEASE]
    if not first_release["units"].keys() >= set(components):
        return None
    entries = [first_release["units"][component] for component in components]
    backbone_metadata = next(entry["facts"] for entry in entries if "facts" in entry)
    registry_hash = {
        "mdfe.catalog": hash_values(*backbone_metadata, [entry["line"] for entry in entries if "line" in entry])
    }
    return {
        module: first_release["hashes"][module] for entry in entries for module in entry.get("modules", ())
    } | registry_hash


def get_component_hashes(recipe: Recipe, fingerprint: TrainingFingerprint) -> dict[str, str]:
    """Return the hashes of the recipe's components and user-supplied weights, independent of device and data."""
    hashes = {name: fingerprint.code[name] for name in recipe.get_components()}
    has_user_weights = isinstance(recipe.pretrained, str) or recipe.has_plugin_weights
    return hashes | ({INITIAL_WEIGHTS: fingerprint.weights} if has_user_weights else {})


def find_edited_components(studied: Mapping[str, str], trained: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    """Return (studied hash, trained hash) for each component whose two hashes are not equivalent."""
    equivalence = CodeEquivalence()
    return {
        name: (studied[name], value)
        for name, value in trained.items()
        if name in studied and not equivalence.is_equivalent(EquivalentHashes(name, value, studied[name]))
    }


def compute_parts_file_key(recipe: Recipe, fingerprint: TrainingFingerprint) -> str:
    """Return the store's key of the parts file with this fingerprint's code; empty if the recipe uses none."""
    hashes = {name: fingerprint.code.get(name) for name, part in recipe.get_components().items() if part.parts_file}
    return hash_values(hashes) if hashes else ""
