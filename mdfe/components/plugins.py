"""Users' parts files: reading, executing, recording and snapshotting them.

Only a `PartsFile` is executable, and only an explicit path creates one. Models and logs store a `PartsRecord`.
"""

import ast
import functools
import io
import linecache
import re
import sys
import tokenize
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import decode_source
from pathlib import Path, PurePath
from types import ModuleType
from typing import Any, NoReturn

from mdfe.errors import InputError
from mdfe.fingerprint.digests import hash_values
from mdfe.fingerprint.released_imports import provide_released_imports
from mdfe.fingerprint.symbol_table import PACKAGE, PARTS_MODULE_PREFIX, ModuleSymbols, register_module
from mdfe.io.atomic_write import write_atomically

MAX_PARTS_FILE_BYTES = 1_000_000


@dataclass(frozen=True)
class PartsFile:
    """The source as read at the start of the run. It is pickled with the recipe, so workers do not need the file."""

    path: str
    source: str = field(repr=False)

    @classmethod
    def read(cls, path: Path) -> "PartsFile":
        if path.suffix != ".py" or not path.is_file():
            raise InputError(f"parts: there is no Python file {path}")
        if path.stat().st_size > MAX_PARTS_FILE_BYTES:
            raise InputError(f"parts: {path} exceeds the limit of {MAX_PARTS_FILE_BYTES:,} bytes")
        try:
            file = cls(str(path.resolve()), decode_source(path.read_bytes()))
            compile(file.source, file.path, "exec", dont_inherit=True)
        except (SyntaxError, ValueError) as error:
            line = getattr(error, "lineno", None) or 1
            raise InputError(f"parts: {path}, line {line}: {getattr(error, 'msg', error)}") from None
        except (RecursionError, MemoryError):
            raise InputError(f"parts: {path} has an expression too deep for Python to compile; split it") from None
        _reject_sibling_imports(file)
        return file

    @functools.cached_property
    def module_name(self) -> str:
        """The key in `sys.modules`, unique for each path and source."""
        return PARTS_MODULE_PREFIX + hash_values(self.path, self.source)

    def parse_module(self) -> ModuleSymbols:
        return register_module(self.module_name, self.source)

    def load_module(self) -> ModuleType:
        if self.module_name not in sys.modules:
            module = sys.modules[self.module_name] = ModuleType(self.module_name)
            # For tracebacks and torch.compile, where the file is absent or has changed.
            linecache.cache[self.path] = (len(self.source), None, self.source.splitlines(True), self.path)
            try:
                with provide_released_imports(self.source):
                    exec(compile(self.source, self.path, "exec", dont_inherit=True), module.__dict__)
            except BaseException:
                del sys.modules[self.module_name]
                raise
        return sys.modules[self.module_name]


@dataclass(frozen=True)
class PartsRecord:
    """The stored metadata of a parts file: enough to rebuild the recipe, with no executable code."""

    name: str
    hash: str  # Of the definitions that the network uses.
    uses: tuple[tuple[str, tuple[str, ...]], ...]  # The slots that it fills, each with its part's options.
    # Of other versions of the file, which --keep-results declared to define the same network.
    equivalent_hashes: tuple[str, ...] = field(default=(), compare=False)

    @classmethod
    def from_dict(cls, stored: Any) -> "PartsRecord":
        if not (isinstance(stored, Mapping) and stored.keys() - {"equivalent_hashes"} == {"name", "hash", "uses"}):
            raise InputError(f"parts: {stored!r:.80} is not the record of a parts file")
        uses = tuple((slot, tuple(options)) for slot, options in dict(stored["uses"]).items())
        return cls(str(stored["name"]), str(stored["hash"]), uses, tuple(stored.get("equivalent_hashes", ())))

    def to_dict(self) -> dict[str, Any]:
        values = {"name": self.name, "hash": self.hash, "uses": {slot: list(options) for slot, options in self.uses}}
        return values | ({"equivalent_hashes": list(self.equivalent_hashes)} if self.equivalent_hashes else {})

    def load_module(self) -> NoReturn:
        raise InputError(f"it needs the parts in {self.name}; if you trust that file, name it with --parts FILE")

    parse_module = load_module


def _reject_sibling_imports(file: PartsFile) -> None:
    """A module in the parts file's directory would be neither hashed nor sent to workers."""
    directory = Path(file.path).parent
    for node in ast.walk(ast.parse(file.source)):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module or ""]
        for package in (name.partition(".")[0] for name in names):
            is_sibling = (directory / f"{package}.py").is_file() or any((directory / package).glob("*.py"))
            if getattr(node, "level", 0) or (is_sibling and package != PACKAGE):
                raise InputError(
                    f"parts: {file.path}, line {node.lineno}: {package or 'that module'} is a sibling module, which is "
                    "neither fingerprinted nor sent to workers; move its code into this file"
                )


def encode_source(source: str) -> bytes:
    """Return the bytes in the encoding that the source declares, which is UTF-8 by default."""
    encoding, _ = tokenize.detect_encoding(io.BytesIO(source.encode()).readline)
    return source.encode(encoding)


def write_parts_snapshot(file: PartsFile, directory: Path, *, keep_name: bool) -> Path:
    """Write the source as `NAME-HASH.py`; with `keep_name`, as `NAME.py` unless that file has other content."""
    original, content = PurePath(file.path), encode_source(file.source)
    stem = re.sub(r"(?<=.)-[0-9a-f]{8}$", "", original.stem)  # `file` may be a snapshot itself.
    names = [f"{stem}.py"] * keep_name + [f"{stem}-{hash_values(file.source)[:8]}.py"]
    for path in (directory.resolve() / name for name in names):
        if not path.exists():
            write_atomically(path, content)
        if path.read_bytes().splitlines() == content.splitlines():
            return path
    raise InputError(f"{path} is an edited copy of {original.name}; move it, so that the original can be written there")
