"""Third-party data in ../shared/data. It is outside the repository because it may not be redistributed."""

import os

import pytest

from tests.support.commands import ROOT

SHARED_DIRECTORY = ROOT.parent / "shared"


def require_reference_data(relative_path):
    """Return the path under ../shared. If it is missing, skip the test, or fail it in CI."""
    path = SHARED_DIRECTORY / relative_path
    if not path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the reference data {path} is missing")
    return path
