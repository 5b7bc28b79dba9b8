"""Reads and records what stored trainings were made from: fingerprints, code versions and parts sources."""

import functools
import time
from collections.abc import Mapping, Sequence, Set

from mdfe.components.plugins import PartsFile
from mdfe.device.resources import map_in_threads
from mdfe.fingerprint.component_hashes import hash_training_code
from mdfe.fingerprint.equivalence import CodeEquivalence, EquivalentHashes, compute_parts_file_key
from mdfe.fingerprint.keys import TrainingFingerprint
from search.storage.migrations import InitialWeightsAudit
from search.storage.result_store import READER_THREAD_COUNT, CodeVersion, ResultStore
from search.study.trial import Trial
from search.study.trial_factory import ComponentVersions


class FingerprintRegistry:
    """The `FingerprintIndex` of a store. Only its `save_*` methods write."""

    def __init__(self, store: ResultStore) -> None:
        self._store = store
        self.declared_equivalences = store.list_code_equivalences()
        self.code_equivalence = CodeEquivalence(self.declared_equivalences)
        self._unsaved_equivalences: list[EquivalentHashes] = []
        self._audit = InitialWeightsAudit(store)
        self._fingerprint_keys = store.list_fingerprint_keys()  # By recipe key.
        self._get_fingerprint = functools.cache(store.get_fingerprint)
        self._recorded_hashes: set[str] = set()  # Of the code versions and parts sources that this run has written.

    def list_other_fingerprints(self, planned: TrainingFingerprint) -> list[TrainingFingerprint]:
        keys = (key for key in self._fingerprint_keys.get(planned.recipe, ()) if key != planned.key)
        return [fingerprint for key in keys if (fingerprint := self._get_fingerprint(planned.recipe, key))]

    def is_untrusted(self, fingerprint: TrainingFingerprint) -> bool:
        return self._audit.is_untrusted(fingerprint.recipe, fingerprint.key)

    def find_code_changes(self, components: Mapping[str, ComponentVersions]) -> list[EquivalentHashes]:
        """Pair each of `components` with the stored version that it was edited from, unless they are equivalent.

        That is the most similar version. Pairing with all would also declare earlier, deliberate changes harmless.
        """
        pairs = (self._find_most_similar_stored_version(name, versions) for name, versions in components.items())
        return [pair for pair in pairs if not self.code_equivalence.is_equivalent(pair)]

    def declare_equivalences(self, pairs: Sequence[EquivalentHashes]) -> None:
        """Apply `pairs` to trials created from now on. `save_code_equivalences_and_aliases` stores them."""
        self.declared_equivalences += pairs
        self._unsaved_equivalences += pairs
        for pair in pairs:
            self.code_equivalence.add_pair(pair)

    def save_code_equivalences_and_aliases(self, trials: Sequence[Trial], result_keys: Set[str]) -> None:
        """Store the declared equivalences, and the code and the fingerprint aliases of the planned `trials`."""
        while self._unsaved_equivalences:
            self._store.put_code_equivalence(self._unsaved_equivalences.pop())
        self._rewrite_missing_fingerprints([trial.fingerprint for trial in trials if trial.key in result_keys])
        checkpoints = self._store.states
        for trial in trials:
            planned_key, used_key = trial.planned_fingerprint.key, trial.fingerprint.key
            if planned_key != used_key and checkpoints.resolve_alias(planned_key) != used_key:
                checkpoints.set_alias(planned_key, used_key)
            self._save_code_versions_and_parts_source(trial)

    def save_trial_fingerprint_and_code(self, trial: Trial) -> None:
        """Store what the keys of `trial` are made from. Call it before the trial trains."""
        known_keys = self._fingerprint_keys.setdefault(trial.fingerprint.recipe, [])
        if trial.fingerprint.key not in known_keys:
            self._store.put_fingerprint(trial.fingerprint)
            known_keys.append(trial.fingerprint.key)
        self._save_code_versions_and_parts_source(trial)

    def _find_most_similar_stored_version(self, name: str, versions: ComponentVersions) -> EquivalentHashes:
        def compute_distance_to_stored_version(stored_hash: str) -> tuple[tuple[bool, int, float], EquivalentHashes]:
            stored = self._store.get_code_version(self.code_equivalence.resolve_release_hash(name, stored_hash))
            differences = versions.current.definitions.items() ^ stored.definitions.items() if stored else set()
            changed = tuple(sorted({definition for definition, _ in differences}))
            distance = stored is None, len(changed), -stored.used if stored else 0
            return distance, EquivalentHashes(name, versions.current.hash, stored_hash, changed)

        return min(map(compute_distance_to_stored_version, sorted(versions.stored_hashes)), key=lambda pair: pair[0])[1]

    def _rewrite_missing_fingerprints(self, fingerprints: list[TrainingFingerprint]) -> None:
        """Rewrite those whose file is missing or damaged: later versions of the code find results through them."""
        unique = list({fingerprint.key: fingerprint for fingerprint in fingerprints}.values())
        stored = map_in_threads(lambda item: self._get_fingerprint(item.recipe, item.key), unique, READER_THREAD_COUNT)
        for fingerprint, stored_fingerprint in zip(unique, stored, strict=True):
            if stored_fingerprint is None:
                self._store.put_fingerprint(fingerprint)

    def _save_code_versions_and_parts_source(self, trial: Trial) -> None:
        recipe, fingerprint = trial.recipe, trial.planned_fingerprint
        if isinstance(parts_file := recipe.parts_file, PartsFile):
            parts_key = compute_parts_file_key(recipe, fingerprint)
            if parts_key and parts_key not in self._recorded_hashes:
                self._store.put_parts_source(parts_key, parts_file.source)
                self._recorded_hashes.add(parts_key)
        if self._recorded_hashes.issuperset(fingerprint.code.values()):
            return
        for component in hash_training_code(recipe, fingerprint.device, fingerprint.precision).values():
            if component.hash not in self._recorded_hashes:
                self._store.put_code_version(component.hash, CodeVersion(component.definitions, time.time()))
                self._recorded_hashes.add(component.hash)
