"""`python -m search` lists the commands."""

import argparse
import importlib

from mdfe.cli.command_line import VERSION_TEXT

COMMANDS = (
    *("mdfe.datasets.__main__", "search.spaces", "search.fetch", "search.run", "search.slurm"),
    *("search.status", "search.list", "search.ui", "reports.__main__", "search.export", "mdfe.train", "search.record"),
    *("mdfe.evaluate", "mdfe.embed", "mdfe.retrieve", "mdfe.export", "search.clean"),
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m search", add_help=False)
    parser.add_argument("--version", action="version", version=VERSION_TEXT)
    parser.parse_known_args()
    print("The commands, in the order of use. Each takes --help.\n")
    for module in COMMANDS:
        print(f"python -m {module.removesuffix('.__main__')}\n    {importlib.import_module(module).__doc__}")
