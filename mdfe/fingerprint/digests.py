"""Short hashes of bytes and of plain values."""

import hashlib
import json
from typing import Any


def hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def hash_values(*values: Any) -> str:
    return hash_bytes(json.dumps(values, sort_keys=True).encode())
