"""The software versions that train an epoch. They are recorded, and are part of no key."""

import functools
import importlib.metadata
import platform
import sys

from mdfe.version import __version__

# Module names by distribution name.
LIBRARIES = {"torch": "torch", "torchvision": "torchvision", "timm": "timm", "Pillow": "PIL", "numpy": "numpy"}


@functools.cache
def get_software_versions() -> dict[str, str]:
    """Return the versions in this process, by distribution name. A library that is not installed is omitted."""
    versions = {"mdfe-search": __version__, "Python": platform.python_version()}
    for distribution, module_name in LIBRARIES.items():
        # An imported module is what runs, also if its files have been upgraded since.
        if module := sys.modules.get(module_name):
            versions[distribution] = str(module.__version__)
        elif installed := next(iter(importlib.metadata.distributions(name=distribution)), None):
            versions[distribution] = installed.version
    return versions
