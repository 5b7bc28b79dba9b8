"""Helpers that capture a dataset's error and apply the line of mdfe-dataset.yaml that it suggests."""

import re
from pathlib import Path

import pytest

from mdfe.datasets.loading import read_dataset
from mdfe.errors import InputError


def capture_read_error(path, pattern=""):
    with pytest.raises(InputError, match=pattern or None) as raised:
        read_dataset(Path(path).resolve())
    return str(raised.value)


def apply_suggested_config_line(path, pattern, containing=""):
    """Expect an error that matches `pattern`, and write its first line that contains `containing`, as a user would."""
    message = capture_read_error(path, pattern)
    line = next(line for line in re.findall(r"`(\w+: .*?)`", message) if containing in line)
    config_path = Path(re.search(r"` into (.*?\.yaml)", message)[1])
    previous_lines = config_path.read_text().splitlines() if config_path.exists() else []
    kept_lines = [candidate for candidate in previous_lines if candidate.partition(":")[0] != line.partition(":")[0]]
    config_path.write_text("\n".join([*kept_lines, line]))


def read_labels(path):
    """Return each split's entries as a set. They and the pixels determine the scores."""
    return {split: set(entries) for split, entries in read_dataset(Path(path).resolve()).splits.items()}


def count_identities(path):
    return len({entry.identity for entries in read_labels(path).values() for entry in entries})
