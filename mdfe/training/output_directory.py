"""The output directory of a final training: its manifest, its checkpoints, and finding it again to resume."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from mdfe.errors import InputError
from mdfe.fingerprint.digests import hash_values
from mdfe.fingerprint.equivalence import CodeEquivalence, to_first_release_fingerprint
from mdfe.fingerprint.keys import TrainingFingerprint, compute_state_keys
from mdfe.io.atomic_write import PARTIAL_SUFFIX, write_atomically
from mdfe.recipe import Recipe

DEFAULT_OUTPUT_ROOT = Path("runs", "final")
HISTORY_NAME = "history.json"
_MANIFEST_NAME = "training.json"


@dataclass(frozen=True)
class OutputDirectory:
    path: Path
    recipe: Recipe
    fingerprint: TrainingFingerprint  # The root of its state keys: the planned fingerprint or an equivalent.
    test_images_key: str

    @classmethod
    def find_for_training(
        cls, output: Path | None, recipe: Recipe, planned: TrainingFingerprint, test_images_key: str, keep_results: bool
    ) -> Self:
        """Return the directory that holds this training, else an unused one. `keep_results` accepts any code hash."""
        name = hash_values(planned.key, recipe.get_effective_values(), test_images_key)[:8]
        default = cls(output or DEFAULT_OUTPUT_ROOT / name, recipe, planned, test_images_key)
        for path in [output] if output else [default.path, *sorted(DEFAULT_OUTPUT_ROOT.glob("*/"))]:
            if match := replace(default, path=path)._match_stored_training(keep_results):
                return match
        if any(any(default.path.glob(pattern)) for pattern in ("*.safetensors", HISTORY_NAME)):
            raise InputError(
                f"{default.path} holds a training with another recipe, data or code; pass another --output, or "
                "--keep-results if they differ only by a code edit that changes no weight"
            )
        return default

    @property
    def state_keys(self) -> list[str]:
        return compute_state_keys(self.fingerprint.key, self.recipe)

    def write_manifest(self, planned: TrainingFingerprint) -> None:
        manifest = {
            "recipe": self.recipe.to_dict(),
            "origin": asdict(self.fingerprint),
            "scored": self.test_images_key,
            "kept_for": planned.key,
        }
        write_atomically(self.path / _MANIFEST_NAME, json.dumps(manifest, indent=1).encode())

    def list_checkpoints(self) -> dict[str, Path]:
        """Return the paths by state key."""
        return {path.stem.removeprefix("checkpoint-"): path for path in self.path.glob("checkpoint-*.safetensors")}

    def save_checkpoint(self, state_key: str, content: bytes) -> None:
        """Write the checkpoint, then delete all others."""
        write_atomically(path := self.path / f"checkpoint-{state_key}.safetensors", content)
        for other_path in (*self.list_checkpoints().values(), *self.path.glob(f"checkpoint-*{PARTIAL_SUFFIX}")):
            if other_path != path:
                other_path.unlink()

    def _match_stored_training(self, keep_results: bool) -> Self | None:
        """Return this directory with its stored fingerprint if it holds the planned training, else None."""
        planned = self.fingerprint
        try:
            history = _read_json_object(self.path / HISTORY_NAME)
            stored_keys = {*self.list_checkpoints(), *([history["key"].partition("-")[0]] if history else [])}
            manifest = _read_json_object(self.path / _MANIFEST_NAME) or (stored_keys and self._migrate_manifest())
            if not manifest:
                return None
            stored = TrainingFingerprint(**manifest["origin"])
            recipes = [Recipe(**document["recipe"]) for document in (manifest, history) if document]
        except (KeyError, TypeError, ValueError, InputError):
            return None
        if stored.recipe != planned.recipe or planned.describe_changes_since(stored):
            return None
        match = replace(self, fingerprint=stored)
        is_same_training = (
            stored_keys <= set(match.state_keys)
            and manifest.get("scored") == self.test_images_key
            and all(recipe.get_effective_values() == self.recipe.get_effective_values() for recipe in recipes)
        )
        accepts_code = keep_results or manifest.get("kept_for") == planned.key
        return (
            match
            if is_same_training and (accepts_code or not CodeEquivalence().find_changed_components(planned, stored))
            else None
        )

    def _migrate_manifest(self) -> dict[str, Any] | None:
        """Version 0.1.0 wrote no manifest. Return the one it would have written; the stored state keys verify it."""
        fingerprint = to_first_release_fingerprint(self.fingerprint)
        if fingerprint is None:
            return None
        return {"recipe": self.recipe.to_dict(), "origin": asdict(fingerprint), "scored": self.test_images_key}


def _read_json_object(path: Path) -> dict[str, Any] | None:
    """Return None if the file does not exist. Raise `ValueError` or `TypeError` if it is corrupt."""
    try:
        document = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    if not isinstance(document, dict):
        raise TypeError(f"{path} holds a {type(document).__name__}, not a JSON object")
    return document
