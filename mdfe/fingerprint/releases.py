"""The append-only list of equivalent source hashes. `python -m tests.support.releases` extends it.

Each component has groups of equivalent hashes, oldest first. Keys use the first hash of a group, so an edit that
changes no weight changes no key.
"""

import functools
import json
from pathlib import Path
from typing import Any

from mdfe.fingerprint.digests import hash_values

RELEASES = Path(__file__).with_name("releases.json")


@functools.cache
def load_releases() -> dict[str, Any]:
    return json.loads(RELEASES.read_bytes())


def get_canonical_hash(source_hash: str) -> str:
    """Return the first hash of the group that lists `source_hash`, or `source_hash` itself if none does."""
    groups = (group for groups in load_releases()["equivalent"].values() for group in groups)
    return next((group[0] for group in groups if source_hash in group), source_hash)


def get_canonical_definitions(definitions: dict[str, str]) -> dict[str, str]:
    """Like `get_canonical_hash`, for code whose hash also covers a name that the user chooses, as a timm model's."""
    return load_releases()["definitions"].get(get_canonical_hash(hash_values(definitions)), definitions)
