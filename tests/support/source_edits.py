"""Edits the package's source, in a copy or only for code hashing. The code that this process runs is unchanged."""

import contextlib
import shutil
from pathlib import Path

import pytest

from mdfe.fingerprint import code_hash, component_hashes, symbol_table
from tests.support.commands import ROOT, extract_code_blocks, write_file


def clear_hash_caches():
    for cached in (
        code_hash.hash_reachable_definitions,
        component_hashes._hash_components,
        component_hashes.hash_scoring_code,
    ):
        cached.cache_clear()


@contextlib.contextmanager
def apply_source_edits(*edits):
    """Each edit is a file in mdfe/, a text in it, and its replacement. An empty text appends the replacement."""
    read_original_source = symbol_table.read_source

    def read_edited_source(path):
        text = read_original_source(path).decode()
        for file, old, new in edits:
            if path == symbol_table.ROOT / "mdfe" / file:
                assert old in text
                text = text.replace(old, new) if old else f"{text}\n\n{new}\n"
        return text.encode()

    def clear_caches():
        symbol_table.find_module.cache_clear()
        clear_hash_caches()

    try:
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(symbol_table, "read_source", read_edited_source)
            clear_caches()
            yield
    finally:
        clear_caches()


def add_documented_attention_block(old="", new=""):
    """Copy the packages to the working directory, and add the block of docs/architecture.md there."""
    for package in ("mdfe", "reports", "search"):
        shutil.copytree(ROOT / package, package)
    block, line = (
        text.replace(old, new) for text in extract_code_blocks("python", [ROOT / "docs" / "architecture.md"])[:2]
    )
    write_file("mdfe/models/se.py", block)
    write_file(
        "mdfe/components/registry.py",
        Path("mdfe/components/registry.py").read_text().replace("ATTENTION = {\n", f"ATTENTION = {{\n{line}"),
    )
