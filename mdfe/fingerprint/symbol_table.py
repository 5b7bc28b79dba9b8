"""The package's source files as tables of definitions, read without importing them."""

import ast
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib.util import resolve_name
from pathlib import Path

from mdfe.errors import InputError
from mdfe.fingerprint.released_imports import get_released_aliases

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = "mdfe"
PARTS_MODULE_PREFIX = "mdfe_parts_"  # Of the module names of users' parts files.


@dataclass
class ModuleSymbols:
    name: str
    package: str
    definitions: dict[str, list[ast.stmt]] = field(default_factory=dict)  # The statements that bind each name.
    imports: dict[str, str] = field(default_factory=dict)  # Dotted names, by the name that they are bound to.
    stars: list[str] = field(default_factory=list)
    effects: list[ast.stmt] = field(default_factory=list)  # Statements that run on import and bind no name.


@dataclass(frozen=True)
class Definition:
    module: str
    name: str

    @property
    def statements(self) -> list[ast.stmt]:
        return require_module(self.module).definitions[self.name]


_registered_modules: dict[str, ModuleSymbols] = {}


def register_module(name: str, source: str) -> ModuleSymbols:
    """Register source from outside the package, so that it resolves and hashes like the package's modules."""
    if name not in _registered_modules:
        _registered_modules[name] = _build_symbol_table(name, "", ast.parse(source))
    return _registered_modules[name]


def require_module(name: str) -> ModuleSymbols:
    module = find_module(name)
    if module is None:
        raise InputError(f"{name} is not a module inside the package {PACKAGE}")
    return module


@functools.cache
def find_module(name: str) -> ModuleSymbols | None:
    if name.startswith(PARTS_MODULE_PREFIX):
        return _registered_modules[name]
    if name.partition(".")[0] != PACKAGE:
        return None
    base_path = ROOT.joinpath(*name.split("."))
    path = next((path for path in (base_path / "__init__.py", base_path.with_suffix(".py")) if path.is_file()), None)
    aliases = get_released_aliases(name)
    if path is None:
        return ModuleSymbols(name, name, imports=aliases) if aliases else None
    try:
        tree = ast.parse(read_source(path), path)
    except SyntaxError as error:
        raise InputError(f"{path}: line {error.lineno}: {error.msg}") from None
    module = _build_symbol_table(name, ".".join(path.parent.relative_to(ROOT).parts), tree)
    module.imports = aliases | module.imports
    return module


def _build_symbol_table(name: str, package: str, tree: ast.Module) -> ModuleSymbols:
    module = ModuleSymbols(name, package)
    for statement in tree.body:
        _add_statement_to_symbol_table(module, statement)
    return module


def read_source(path: Path) -> bytes:
    return path.read_bytes()


def _add_statement_to_symbol_table(module: ModuleSymbols, statement: ast.stmt) -> None:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        module.definitions.setdefault(statement.name, []).append(statement)
    elif names := _list_assigned_names(statement):
        for name in names:
            module.definitions.setdefault(name, []).append(statement)
    else:
        for name, dotted_name in iter_imports(ast.walk(statement), module.package):
            if name == "*":
                module.stars.append(dotted_name.removesuffix(".*"))
            else:
                module.imports[name] = dotted_name
        if not _has_no_import_side_effect(statement):
            module.effects.append(statement)


def _list_assigned_names(statement: ast.stmt) -> list[str]:
    """Return the names that an assignment binds; none if it mutates an object, as `table[key] = value` does."""
    if isinstance(statement, ast.Assign):
        targets = statement.targets
    elif isinstance(statement, ast.AugAssign | ast.AnnAssign) and statement.value:
        targets = [statement.target]
    else:
        return []
    nodes = [node for target in targets for node in ast.walk(target)]
    if any(isinstance(node, ast.Attribute | ast.Subscript) for node in nodes):
        return []
    return [node.id for node in nodes if isinstance(node, ast.Name)]


def _has_no_import_side_effect(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.If) and not statement.orelse:
        # `ast.unparse` recurses, and a user's condition can be deeper than the recursion limit.
        test = ast.unparse(statement.test) if len(list(ast.walk(statement.test))) < 10 else ""
        return test.removeprefix("typing.") in ("TYPE_CHECKING", "__name__ == '__main__'")
    if isinstance(statement, ast.AnnAssign):
        return statement.value is None
    if isinstance(statement, ast.Expr):
        return isinstance(statement.value, ast.Constant)
    return isinstance(statement, ast.Import | ast.ImportFrom | ast.TypeAlias)


def iter_imports(nodes: Iterable[ast.AST], package: str) -> Iterator[tuple[str, str]]:
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                top_package = alias.name.partition(".")[0]
                yield (alias.asname, alias.name) if alias.asname else (top_package, top_package)
        elif isinstance(node, ast.ImportFrom):
            source_module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((alias.asname or alias.name, f"{source_module}.{alias.name}") for alias in node.names)


def lookup_symbol(module: ModuleSymbols, name: str) -> Definition | str | None:
    """Resolve a top-level name to a definition, the dotted name of a module or a library's object, or None."""
    if name in module.definitions:
        return Definition(module.name, name)
    if name in module.imports and module.imports[name] != f"{module.name}.{name}":
        return resolve_dotted_name(module.imports[name])
    star_matches = (lookup_symbol(source, name) for star in module.stars if (source := find_module(star)))
    return next(filter(None, star_matches), None)


def resolve_dotted_name(dotted_name: str) -> Definition | str:
    """Follow imports to the module that contains the definition."""
    parent, _, name = dotted_name.rpartition(".")
    module = find_module(parent) if parent else None
    return (module and lookup_symbol(module, name)) or dotted_name
