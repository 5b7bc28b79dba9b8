"""Checkpoints and results by key, with what they were made from."""

import contextlib
import functools
import json
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mdfe.datasets.training_hashes import TrainingImageHashes
from mdfe.device.hardware import Hardware
from mdfe.errors import InputError
from mdfe.fingerprint.digests import hash_values
from mdfe.fingerprint.equivalence import EquivalentHashes
from mdfe.fingerprint.keys import TrainingFingerprint, compute_recipe_key, compute_state_keys
from mdfe.io.storage import LocalStorage, open_storage
from mdfe.recipe import Recipe
from mdfe.training.checkpoint import History
from mdfe.training.checkpoint_store import CheckpointStore
from reports.schema import Provenance, format_value
from search.storage.migrations import apply_store_migration, plan_store_migration
from search.study.trial import Divergence, TrialResult

STORE_FORMAT = 2
READER_THREAD_COUNT = 8  # For reading many small files, which matters on S3.

_FORMAT_FILE = "format.json"
_RESULTS = "results"  # STATE-SCORER.json
_DIVERGENCES = "diverged"  # STATE.json or STATE-SCORER.json
_FINGERPRINTS = "origins"  # RECIPE-FINGERPRINT.json
_CODE_VERSIONS = "code"  # HASH.json: the definitions of one version of a component
_PARTS = "parts"  # PARTS_KEY.json: the first parts source that had this code
_COMMANDS = "commands"  # HASH.json: each distinct command, with the space and parts files that it read
_TRAINING_SETS = "training-sets"  # DATA.json
_INHERITED_IMAGES = "inherited-images"  # WEIGHTS.json: what a `pretrained` file was trained on
_PROBES = "probes"  # STATE-TIME.json: the probe vectors of one training's weights
_EQUIVALENT_CODE = "equal-code"  # What --keep-results has declared
_PENDING_STATES = "under-way"  # For each study, the checkpoints that its unfinished trials need
_WEIGHTS = "weights"  # Initial weights, for the nodes of a cluster

type StudyIdentity = tuple[str, str, Mapping[str, Any]]  # Its name, the key of its training data, and its `--set`.


@dataclass(frozen=True)
class CodeVersion:
    definitions: dict[str, str]
    used: float  # When a run last trained with it, in Unix time.


@dataclass(frozen=True)
class TrainingSet:
    identities: list[str]
    images: list[str]  # The hashes of their contents.
    pixel_range: Sequence[int] | None = None  # Of 16-bit images.


class ResultStore:
    """Opening a store writes nothing. Call `initialize` before the first write."""

    def __init__(self, location: str) -> None:
        self.location, self.files = location, open_storage(location)
        try:
            header = self.files.read_json(_FORMAT_FILE)
        except OSError as error:
            raise InputError(f"--storage {location} cannot be used: {error}") from None
        self._format: int = header["format"] if header else STORE_FORMAT
        if self._format > STORE_FORMAT:
            raise InputError(f"{location} is a store of format {self._format}, not {STORE_FORMAT}; upgrade mdfe-search")
        self.id: str | None = header and header["id"]
        self.states = CheckpointStore(self.files)
        self._fingerprint_keys: dict[str, list[str]] | None = None  # The cache of `find_state_keys`.

    def __reduce__(self) -> tuple[Any, ...]:
        return ResultStore, (self.location,)

    @property
    def directory(self) -> Path | None:
        """The store's local directory; None on S3."""
        return self.files.root if isinstance(self.files, LocalStorage) else None

    @functools.cached_property
    def _migrated_files(self) -> dict[str, Any]:
        """By name, the content that differs from the storage's until `initialize` has written it."""
        return plan_store_migration(self.files) if self._format < STORE_FORMAT else {}

    def initialize(self) -> None:
        """Create the store, or migrate it to the current format."""
        try:
            if self.id is None:
                self.id = self._put_if_absent(_FORMAT_FILE, {"format": STORE_FORMAT, "id": uuid.uuid4().hex})["id"]
            elif self._format < STORE_FORMAT:
                apply_store_migration(self.files, self._migrated_files)
                self.write_json(_FORMAT_FILE, {"format": STORE_FORMAT, "id": self.id})
                self._format, self._migrated_files = STORE_FORMAT, {}
        except OSError as error:
            raise InputError(f"--storage {self.location} cannot be written: {error}") from None

    # Results. The first write wins: a GPU is not deterministic, and a score must not change.

    def list_result_keys(self) -> set[str]:
        return self._list_keys(_RESULTS)

    def get_result(self, key: str) -> TrialResult | None:
        stored = self.read_json(f"{_RESULTS}/{key}.json")
        return stored and TrialResult(**stored)

    def put_result(self, key: str, result: TrialResult) -> TrialResult:
        return TrialResult(**self._put_if_absent(f"{_RESULTS}/{key}.json", vars(result)))

    def list_divergence_keys(self) -> set[str]:
        return self._list_keys(_DIVERGENCES)

    def get_divergence(self, key: str) -> Divergence | None:
        stored = self.read_json(f"{_DIVERGENCES}/{key}.json")
        return stored and Divergence(**stored)

    def put_divergence(self, key: str, divergence: Divergence) -> Divergence:
        return Divergence(**self._put_if_absent(f"{_DIVERGENCES}/{key}.json", vars(divergence)))

    # Inputs of trainings

    def list_fingerprint_keys(self) -> dict[str, list[str]]:
        """Return the stored fingerprint keys, by recipe key."""
        keys: dict[str, list[str]] = {}
        for name in sorted(self._list_keys(_FINGERPRINTS)):
            recipe_key, _, key = name.partition("-")
            keys.setdefault(recipe_key, []).append(key)
        return keys

    def find_state_keys(self, recipe: Recipe, final_state: str) -> list[str]:
        """Return the path of the training of `recipe` that ends in `final_state`; none if it has stored nothing.

        The path's first key is the fingerprint's.
        """
        if self._fingerprint_keys is None:
            self._fingerprint_keys = self.list_fingerprint_keys()
        fingerprint_keys = self._fingerprint_keys.get(compute_recipe_key(recipe), ())
        paths = (compute_state_keys(key, recipe) for key in fingerprint_keys)
        return next((path for path in paths if path[-1] == final_state), [])

    def get_fingerprint(self, recipe_key: str, key: str) -> TrainingFingerprint | None:
        stored = self.read_json(f"{_FINGERPRINTS}/{recipe_key}-{key}.json")
        return stored and TrainingFingerprint(**stored)

    def put_fingerprint(self, fingerprint: TrainingFingerprint) -> None:
        self.write_json(f"{_FINGERPRINTS}/{fingerprint.recipe}-{fingerprint.key}.json", asdict(fingerprint))
        self._fingerprint_keys = None

    def has_training_set(self, data: str) -> bool:
        return self.get_training_set(data) is not None

    def get_training_set(self, data: str) -> TrainingSet | None:
        stored = self.read_json(f"{_TRAINING_SETS}/{data}.json")
        return stored and TrainingSet(**stored)

    def put_training_set(self, data: str, training_set: TrainingSet) -> None:
        self.write_json(f"{_TRAINING_SETS}/{data}.json", vars(training_set))

    def get_inherited_images(self, weights_hash: str) -> TrainingImageHashes | None:
        stored = self.read_json(f"{_INHERITED_IMAGES}/{weights_hash}.json")
        return stored and TrainingImageHashes.from_json(stored)

    def put_inherited_images(self, weights_hash: str, image_hashes: TrainingImageHashes) -> None:
        if self.get_inherited_images(weights_hash) is None:
            self.write_json(f"{_INHERITED_IMAGES}/{weights_hash}.json", image_hashes.to_json())

    def get_probe_vectors(self, state: str, history: History) -> dict[str, str] | None:
        return self.read_json(_get_probe_path(state, history))

    def put_probe_vectors(self, state: str, history: History, vectors: Mapping[str, str]) -> None:
        self._put_if_absent(_get_probe_path(state, history), vectors)

    def get_code_version(self, version: str) -> CodeVersion | None:
        stored = self.read_json(f"{_CODE_VERSIONS}/{version}.json")
        return stored and CodeVersion(**stored)

    def put_code_version(self, version: str, code: CodeVersion) -> None:
        self.write_json(f"{_CODE_VERSIONS}/{version}.json", asdict(code))

    def get_parts_source(self, parts_key: str) -> str | None:
        return self.read_json(f"{_PARTS}/{parts_key}.json")

    def put_parts_source(self, parts_key: str, source: str) -> None:
        self._put_if_absent(f"{_PARTS}/{parts_key}.json", source)

    def put_provenance(self, provenance: Provenance) -> None:
        values = asdict(provenance)
        self._put_if_absent(f"{_COMMANDS}/{hash_values(values)}.json", values)

    def list_code_equivalences(self) -> list[EquivalentHashes]:
        names = [f"{_EQUIVALENT_CODE}/{key}.json" for key in sorted(self._list_keys(_EQUIVALENT_CODE))]
        documents = filter(None, map(self.read_json, names))
        return [EquivalentHashes(**values | {"changed": tuple(values["changed"])}) for values in documents]

    def put_code_equivalence(self, equivalence: EquivalentHashes) -> None:
        key = hash_values(equivalence.unit, equivalence.new, equivalence.old)
        self.write_json(f"{_EQUIVALENT_CODE}/{key}.json", asdict(equivalence))

    # Inputs of planning and garbage collection

    def get_hardware(self) -> Hardware | None:
        """Return what the last training ran on, so that planning needs no device."""
        stored = self.read_json("hardware.json")
        return stored and Hardware(**stored)

    def put_hardware(self, hardware: Hardware) -> None:
        self.write_json("hardware.json", asdict(hardware))

    def get_timings(self) -> dict[str, float]:
        """Return device-hours per epoch, by type of trial."""
        return self.read_json("timings.json") or {}

    def update_timings(self, timings: Mapping[str, float]) -> None:
        self.write_json("timings.json", self.get_timings() | dict(timings))

    def put_pending_states(self, study: StudyIdentity, states_by_result_key: Mapping[Any, list[str]]) -> None:
        """Store the states that each unfinished trial of `study` could resume from."""
        self.write_json(f"{_PENDING_STATES}/{_hash_study_identity(study)}.json", states_by_result_key)

    def delete_pending_states(self, study: StudyIdentity) -> None:
        self.files.delete_file(f"{_PENDING_STATES}/{_hash_study_identity(study)}.json")

    def list_pending_states(self, excluded_study: StudyIdentity | None = None) -> set[str]:
        result_keys = self.list_result_keys()
        study_keys = self._list_keys(_PENDING_STATES) - {excluded_study and _hash_study_identity(excluded_study)}
        documents = (self.read_json(f"{_PENDING_STATES}/{key}.json") or {} for key in study_keys)
        unfinished = (states for document in documents for key, states in document.items() if key not in result_keys)
        return set().union(*unfinished)

    # For the nodes of a cluster

    def has_weights(self, name: str, byte_count: int) -> bool:
        return self.files.get_size(f"{_WEIGHTS}/{name}") == byte_count

    def get_weights(self, name: str) -> bytes | None:
        return self.files.read_file(f"{_WEIGHTS}/{name}")

    def put_weights(self, name: str, content: bytes) -> None:
        self.files.write_file(f"{_WEIGHTS}/{name}", content)

    @contextlib.contextmanager
    def create_marker_file(self) -> Iterator[str]:
        """Yield the name of a temporary file, by which a node tells this store from a copy of it."""
        self.files.write_file(name := f"proof-{uuid.uuid4().hex}", b"shared")
        try:
            yield name
        finally:
            self.files.delete_file(name)

    def has_marker_file(self, name: str) -> bool:
        return self.files.exists(name)

    # For this package's modules

    def read_json(self, name: str) -> Any:
        """Return the parsed file; None if it is absent or damaged."""
        return self._migrated_files[name] if name in self._migrated_files else self.files.read_json(name)

    def write_json(self, name: str, value: Any) -> None:
        self.files.write_json(name, value)

    def create_json(self, name: str, value: Any) -> bool:
        """Create the file exclusively, and return whether it did not already exist."""
        return self.files.create_file(name, json.dumps(value, allow_nan=False).encode())

    def _put_if_absent(self, name: str, value: Any) -> Any:
        """Return the stored value, which is another writer's if that came first."""
        content = json.dumps(value, allow_nan=False).encode()
        is_created = self.files.create_file(name, content, lambda: self.read_json(name) is not None)
        return json.loads(content) if is_created else self.read_json(name)

    def _list_keys(self, directory: str) -> set[str]:
        return {name.removesuffix(".json") for name in self.files.list_file_sizes(directory) if name.endswith(".json")}


def _hash_study_identity(study: StudyIdentity) -> str:
    """Return the study's hash. `--set` values are hashed as text, which is how a record stores them."""
    name, train_key, settings = study
    return hash_values(name, train_key, {key: format_value(value) for key, value in settings.items()})


def _get_probe_path(state: str, history: History) -> str:
    """A GPU gives one state different weights each time. The last epoch's timestamp identifies the training."""
    return f"{_PROBES}/{state}-{hash_values(history[-1]['time'] if history else 0)[:16]}.json"
