"""Installing a copy of the project into a new virtual environment, as users do."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import ROOT


class Installation:
    """A virtual environment in `directory` with the project installed from `source`, which is "wheel" or "git"."""

    def __init__(self, directory, source):
        self._environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self._environment["PATH"] = f"{directory}/venv/bin:{os.environ['PATH']}"
        ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
        checkout = shutil.copytree(ROOT, directory / "checkout", ignore=ignored)
        self.run_command(sys.executable, "-m", "venv", directory / "venv")
        if source == "wheel":
            self.run_command("python", "-m", "pip", "wheel", "--no-deps", checkout, cwd=directory)
            (requirement,) = directory.glob("*.whl")
        else:
            commit = "git init -q && git add . && git -c user.name=t -c user.email=t@example.com commit -qm t"
            self.run_command("sh", "-c", commit, cwd=checkout)
            requirement = f"git+{checkout.as_uri()}"
        self.run_command("python", "-m", "pip", "install", "--no-deps", requirement)
        shutil.rmtree(checkout)
        # Reuse the test environment's dependencies. A plain .pth entry does not activate its editable install.
        (self.site_packages,) = directory.glob("venv/lib/*/site-packages")
        (self.site_packages / "dependencies.pth").write_text(str(Path(pytest.__file__).parents[1]))

    def run_command(self, *command, cwd=None):
        """Run `command` with the environment activated, and return its stdout."""
        options = {"cwd": cwd, "env": self._environment, "check": True, "stdout": subprocess.PIPE, "text": True}
        return subprocess.run(command, **options).stdout

    def read_package_files(self):
        paths = [path for name in ("mdfe", "reports", "search") for path in (self.site_packages / name).rglob("*.*")]
        return {path.relative_to(self.site_packages): path.read_bytes() for path in paths if path.suffix != ".pyc"}
