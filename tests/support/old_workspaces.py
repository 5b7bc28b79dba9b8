"""The workspaces that earlier releases wrote. tests/fixtures/workspaces/create.py describes and creates them."""

import json
import tarfile
from pathlib import Path

from tests.support.commands import ROOT

FIXTURE_DIRECTORY = ROOT / "tests" / "fixtures" / "workspaces"
RELEASES = ("0.1.0", "0.2.0", "0.3.0")
WIDTH_SETTING = "--set=width=0.0625"


def extract_workspace(release):
    """Extract the project into the working directory, and return the outputs of the release's commands."""
    with tarfile.open(FIXTURE_DIRECTORY / f"{release}.tar.xz") as archive:
        archive.extractall(filter="data")
    return json.loads(Path("expected.json").read_bytes())
