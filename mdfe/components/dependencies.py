"""Static checks of a parts file for inputs outside its fingerprint, and for mutations of process state."""

import ast
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path

from mdfe.components.plugins import PartsFile
from mdfe.errors import InputError
from mdfe.fingerprint.parts_syntax import EffectiveCode, FunctionNode, get_effective_code, is_under_dotted_prefix
from mdfe.fingerprint.symbol_table import PACKAGE

LOCAL_MODULE_ADVICE = "move its code into the parts file, or install it on every node with pip, without --editable"
_ENVIRONMENT_READERS = {"environ", "environb", "getenv", "getenvb", "expandvars"}
_IMPORT_PATH_APIS = ("sys.path", "sys.meta_path", "sys.path_hooks", "site.addsitedir")


def require_hashable_dependencies(file: PartsFile, part_name: str) -> None:
    code = get_effective_code(file.source, part_name)
    if violations := [*_find_environment_reads(code), *_find_local_imports(code)]:
        line_number, message = min(violations)
        raise InputError(f"parts: {file.path}, line {line_number}: {message}")


def mutates_process_state(file: PartsFile, part_name: str) -> bool:
    """Whether a function that the part may call patches a library or assigns a global, which outlives the trial."""
    code = get_effective_code(file.source, part_name)
    functions = (node for node in code.walk_nodes() if isinstance(node, FunctionNode))
    return any(_is_process_state_mutation(code, node) for function in functions for node in ast.walk(function))


def is_installed_module(module_path: Path) -> bool:
    """Whether a file or package directory belongs to the standard library or is next to distribution metadata."""
    if module_path.is_relative_to(Path(ast.__file__).parent):
        return True
    return any(
        parent.name in ("site-packages", "dist-packages") or any(parent.glob("*.dist-info"))
        for parent in module_path.parents
    )


def _is_process_state_mutation(code: EffectiveCode, node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
        return bool(code.resolve_imported_names(node.value))
    if isinstance(node, ast.Call):
        if getattr(node.func, "id", "") in ("setattr", "delattr") and node.args:
            return bool(code.resolve_imported_names(node.args[0]))
        function_names = (name.rpartition(".")[2] for name in code.resolve_imported_names(node.func))
        return any(name.startswith(("set_", "use_", "enable_", "register_module_")) for name in function_names)
    return isinstance(node, ast.Global)


def _find_environment_reads(code: EffectiveCode) -> Iterator[tuple[int, str]]:
    # `os.environ[name] = value` reads nothing, and the value is hashed as code.
    assignments = (node for node in code.walk_nodes() if isinstance(node, ast.Assign))
    written = {target.value for node in assignments for target in node.targets if isinstance(target, ast.Subscript)}
    for node in code.walk_nodes():
        if not isinstance(node, ast.Name | ast.Attribute) or node in written:
            continue
        names = {name.rpartition(".")[2] for name in code.resolve_imported_names(node)} | {getattr(node, "attr", "")}
        for name in names & _ENVIRONMENT_READERS:
            yield (
                node.lineno,
                f"{name} reads an environment variable, which is not fingerprinted and may differ between nodes; write "
                "the value into the file, or make it an option (a keyword-only parameter with a default)",
            )


def _find_local_imports(code: EffectiveCode) -> Iterator[tuple[int, str]]:
    for dotted_name, node in code.find_imported_names():
        if is_under_dotted_prefix(dotted_name, _IMPORT_PATH_APIS):
            yield node.lineno, f"a module imported through {dotted_name} is not fingerprinted; {LOCAL_MODULE_ADVICE}"
    for node in code.walk_nodes():
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module or ""]
            for package in (name.partition(".")[0] for name in names):
                if path := _find_uninstalled_module_path(package):
                    yield (
                        node.lineno,
                        f"{package} is a local module ({path}), which is not fingerprinted; {LOCAL_MODULE_ADVICE}",
                    )


def _find_uninstalled_module_path(package: str) -> Path | None:
    """Locate a top-level module without importing it. A missing one is reported when the file runs."""
    if package in (PACKAGE, "__main__") or package in sys.stdlib_module_names:
        return None
    if (spec := importlib.util.find_spec(package)) is None:
        return None
    locations = [spec.origin] if spec.origin and spec.has_location else spec.submodule_search_locations or []
    return next((path for path in map(Path, locations) if not is_installed_module(path)), None)
