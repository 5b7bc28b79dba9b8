"""Creates trials with their keys: those of the current code, or those of stored work whose code is equivalent."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Protocol

from mdfe.datasets.split_data import SplitData
from mdfe.device.hardware import Hardware
from mdfe.fingerprint.component_hashes import ComponentHash, hash_training_code
from mdfe.fingerprint.equivalence import CodeEquivalence, EquivalentHashes, to_first_release_fingerprint
from mdfe.fingerprint.keys import (
    TrainingFingerprint,
    compute_data_key,
    compute_fingerprint,
    compute_scorer_key,
    compute_state_keys,
    identify_initial_weights,
)
from mdfe.recipe import Recipe
from search.space.designs import Row
from search.study.execution_plan import ExecutionPlan
from search.study.trial import ResultKey, SplitKey, Trial


class FingerprintIndex(Protocol):
    """A read-only view of the fingerprints that earlier runs trained with."""

    declared_equivalences: list[EquivalentHashes]  # From `--keep-results`.
    code_equivalence: CodeEquivalence  # Those, and the equivalences that releases have proved.

    def list_other_fingerprints(self, planned: TrainingFingerprint) -> list[TrainingFingerprint]:
        """Return the stored fingerprints that have the recipe of `planned` and another key."""

    def is_untrusted(self, fingerprint: TrainingFingerprint) -> bool:
        """Return whether the work stored under `fingerprint` may have started from the wrong initial weights."""


@dataclass
class ComponentVersions:
    """A component whose current hash differs from that of stored trainings of the same recipes."""

    current: ComponentHash
    stored_hashes: set[str] = field(default_factory=set)


class TrialFactory:
    """Creates trials with their keys, and records cache misses for `explain_cache_misses`. It writes no file."""

    def __init__(self, index: FingerprintIndex, plan: ExecutionPlan, hardware: Hardware) -> None:
        self.index, self.plan, self.hardware = index, plan, hardware
        self.changed_components: dict[str, ComponentVersions] = {}
        self.untrusted_keys: set[str] = set()  # Of planned fingerprints whose stored equivalent is untrusted.
        self._weights_names: dict[tuple[object, object], str] = {}

    def create_trial(
        self, study: str, split: SplitKey, data: SplitData, row: Row, seed: int, final_state_key: str | None = None
    ) -> Trial:
        """With `final_state_key`, prefer the equivalent fingerprint whose training ends in that state."""
        recipe = row.recipe if seed == row.recipe.seed else replace(row.recipe, seed=seed)
        planned = compute_fingerprint(
            recipe, compute_data_key(recipe, data), self.hardware, self.get_weights_name(recipe)
        )
        scorer_key = compute_scorer_key(recipe, data.scored_key)
        fingerprints = [planned, *self._find_equivalent_fingerprints(planned, recipe, final_state_key)]
        candidates = [(fingerprint, compute_state_keys(fingerprint.key, recipe)) for fingerprint in fingerprints]
        if len(candidates) > 1:
            candidates = [
                max(candidates, key=lambda pair: self._compute_reuse_sort_key(pair[1], scorer_key, final_state_key))
            ]
        fingerprint, state_keys = candidates[0]
        return Trial(
            study=study,
            row=row,
            recipe=recipe,
            split=split,
            planned_fingerprint=planned,
            fingerprint=fingerprint,
            state_keys=state_keys,
            scorer_key=scorer_key,
            target_epoch=recipe.epochs,
        )

    def get_weights_name(self, recipe: Recipe) -> str:
        """Return the name from the first call, so that a weights file that is replaced during a run is detected."""
        plugin = recipe.selected_parts["backbone"] if recipe.has_plugin_weights else None  # With its options.
        if (source := (recipe.pretrained, plugin or recipe.backbone)) not in self._weights_names:
            self._weights_names[source] = identify_initial_weights(recipe)
        return self._weights_names[source]

    def list_edits_declared_harmless(self, trials: Iterable[Trial]) -> list[str]:
        """Return the edited definitions that `--keep-results` declared harmless and that affect `trials`."""
        released_equivalence = CodeEquivalence()
        reused = {
            trial.fingerprint.key: trial for trial in trials if trial.fingerprint is not trial.planned_fingerprint
        }
        components = {
            component
            for trial in reused.values()
            for component in released_equivalence.find_changed_components(trial.planned_fingerprint, trial.fingerprint)
        }
        pairs = [pair for pair in self.index.declared_equivalences if pair.unit in components]
        return sorted({name for pair in pairs for name in pair.changed or [pair.unit]})

    def _compute_reuse_sort_key(
        self, state_keys: list[str], scorer_key: str, final_state_key: str | None
    ) -> tuple[int, ...]:
        """Return a sort key that is greater the more stored work `state_keys` can use."""
        plan = self.plan
        has_result = ResultKey.from_parts(state_keys[-1], scorer_key) in plan.result_keys
        has_diverged = not plan.divergence_keys.isdisjoint(state_keys)
        stored_epoch = max((epoch for epoch, key in enumerate(state_keys) if key in plan.checkpoints), default=0)
        return state_keys[-1] == final_state_key, has_result or has_diverged, stored_epoch

    def _find_equivalent_fingerprints(
        self, planned: TrainingFingerprint, recipe: Recipe, final_state_key: str | None
    ) -> list[TrainingFingerprint]:
        # These differ from `planned` in their code hashes only.
        candidates = {
            stored.key: stored
            for stored in self.index.list_other_fingerprints(planned)
            if not planned.describe_changes_since(stored)
        }
        for stored in candidates.values():
            self._track_changed_components(recipe, planned, stored)
        if (final_state_key or self.plan.divergence_keys) and (rebuilt := to_first_release_fingerprint(planned)):
            candidates.setdefault(rebuilt.key, rebuilt)
        find_changes = self.index.code_equivalence.find_changed_components
        equivalent = [stored for stored in candidates.values() if not find_changes(planned, stored)]
        trusted = [
            stored for stored in equivalent if not (recipe.pretrained is True and self.index.is_untrusted(stored))
        ]
        if len(trusted) < len(equivalent):
            self.untrusted_keys.add(planned.key)
        return trusted

    def _track_changed_components(
        self, recipe: Recipe, planned: TrainingFingerprint, stored: TrainingFingerprint
    ) -> None:
        for name, stored_hash in CodeEquivalence.get_stored_hashes(planned, stored).items():
            if stored_hash != planned.code[name]:
                current = hash_training_code(recipe, planned.device, planned.precision)[name]
                versions = self.changed_components.setdefault(name, ComponentVersions(current))
                versions.current = current
                versions.stored_hashes.add(stored_hash)
