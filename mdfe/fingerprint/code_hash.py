"""Hashes of the definitions that a function can reach, independent of the files that contain them."""

import ast
import functools
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from mdfe.errors import InputError
from mdfe.fingerprint.ast_normalizer import AstNormalizer
from mdfe.fingerprint.digests import hash_values
from mdfe.fingerprint.message_strings import FunctionNode
from mdfe.fingerprint.released_imports import get_released_name
from mdfe.fingerprint.symbol_table import Definition, find_module, lookup_symbol, require_module

# These modules produce keys and messages, and affect no weight or score.
_UNHASHED_MODULES = ("mdfe.errors", "mdfe.fingerprint.", "mdfe.cli.")
# Base classes that call no method of a subclass.
_PASSIVE_BASES = ("typing.", "abc.")


@dataclass(frozen=True)
class ReachabilitySpec:
    """The roots and limits of a reachability walk. Each entry is `MODULE:NAME`, and must exist."""

    roots: tuple[str, ...]  # Functions, whole classes, or `MODULE:CLASS.METHOD`.
    # Classes whose instances are passed in: only the methods that reached code names are hashed.
    injected_classes: tuple[str, ...] = ()
    excluded: tuple[str, ...] = ()  # Definitions that are hashed elsewhere, or through their values.
    boundary_module: str = ""  # A module, outside which definitions count by name alone.


def hash_reachable_code(root: str) -> str:
    return hash_values(hash_reachable_definitions(ReachabilitySpec((root,))))


@functools.cache
def hash_reachable_definitions(spec: ReachabilitySpec) -> dict[str, str]:
    """Return the hashes by the name of the function, class, method or constant."""
    return _ReachabilityWalker(spec).hashes


def _find_definition(reference: str) -> tuple[Definition, str]:
    module, _, path = reference.partition(":")
    name, _, method = path.partition(".")
    definition = lookup_symbol(require_module(module), name)
    if not isinstance(definition, Definition) or (method and method not in _collect_methods(definition.statements[-1])):
        raise InputError(f"{module} does not define {path}, so its code cannot be hashed")
    return definition, method


def _collect_methods(statement: ast.stmt) -> dict[str, list[FunctionNode]]:
    methods: dict[str, list[FunctionNode]] = {}
    for node in statement.body if isinstance(statement, ast.ClassDef) else ():
        if isinstance(node, FunctionNode):
            methods.setdefault(node.name, []).append(node)
    return methods


class _ReachabilityWalker:
    def __init__(self, spec: ReachabilitySpec) -> None:
        self.hashes: dict[str, str] = {}
        self._boundary_module = spec.boundary_module
        self._excluded = {_find_definition(reference)[0] for reference in spec.excluded}
        self._injected_classes = {_find_definition(reference)[0] for reference in spec.injected_classes}
        self._labels: dict[Definition, str] = {}
        self._queue: deque[Definition] = deque()
        self._visited_modules: set[str] = set()
        self._attributes: set[str] = set()
        self._unreached_methods: dict[tuple[Definition, str], list[FunctionNode]] = {}
        for definition, method in map(_find_definition, spec.roots):
            self._excluded.discard(definition)
            self._attributes |= {method} if method else _collect_methods(definition.statements[-1]).keys()
            self._register_reference(definition)
        for reference in spec.injected_classes:
            self._register_reference(_find_definition(reference)[0])
        while self._queue or self._hash_reached_methods():
            if self._queue:
                self._hash_definition(self._queue.popleft())

    def _register_reference(self, definition: Definition) -> str:
        if self._boundary_module not in ("", definition.module):
            return get_released_name(definition.module, definition.name)  # The models of 0.2.0 hashed this name.
        if definition in self._excluded or definition.module.startswith(_UNHASHED_MODULES):
            return definition.name
        if definition not in self._labels:
            # Equal names are numbered in traversal order, which moving a definition does not change.
            same_name_count = sum(other.name == definition.name for other in self._labels)
            self._labels[definition] = (
                f"{definition.name} ({same_name_count + 1})" if same_name_count else definition.name
            )
            self._queue.append(definition)
        return self._labels[definition]

    def _create_normalizer(self, module: str) -> AstNormalizer:
        return AstNormalizer(require_module(module), self._register_reference, self._attributes)

    def _hash_definition(self, definition: Definition) -> None:
        self._hash_import_side_effects(definition.module)
        normalizer, normalized = self._create_normalizer(definition.module), []
        for statement in definition.statements:
            if not isinstance(statement, ast.ClassDef):
                normalized.append(normalizer.normalize_node(statement))
                continue
            is_injected = definition in self._injected_classes
            for name, nodes in _collect_methods(statement).items():
                if not is_injected or name not in ("__init__", "__post_init__"):
                    self._unreached_methods[definition, name] = nodes
            if not is_injected:
                normalized.append(_normalize_class_body(statement, normalizer))
        if normalized:
            self.hashes[self._labels[definition]] = hash_values(normalized)[:16]

    def _hash_import_side_effects(self, name: str) -> None:
        """Hash the side effects of importing module `name` and its parent packages."""
        if name and name not in self._visited_modules and (module := find_module(name)):
            self._visited_modules.add(name)
            for statement in module.effects:
                statement_hash = hash_values(self._create_normalizer(name).normalize_node(statement))[:16]
                self.hashes[f"a top-level statement ({statement_hash[:6]})"] = statement_hash
            self._hash_import_side_effects(name.rpartition(".")[0])

    def _hash_reached_methods(self) -> bool:
        """Hash each method whose name reached code uses as an attribute. Return whether there was any."""
        reached_methods = [
            (owner, name)
            for owner, name in self._unreached_methods
            if self._attributes & {name, f"{owner.name}.{name}"}
            or name.startswith("__")
            or _has_library_base_class(owner)
        ]
        for owner, name in sorted(reached_methods, key=lambda method: (self._labels[method[0]], method[1])):
            normalized = self._create_normalizer(owner.module).normalize_node(
                self._unreached_methods.pop((owner, name))
            )
            self.hashes[f"{self._labels[owner]}.{name}"] = hash_values(normalized)[:16]
        return bool(reached_methods)


def _normalize_class_body(node: ast.ClassDef, normalizer: AstNormalizer) -> list[Any]:
    """Return the normalised class without methods. Field names of a dataclass or named tuple are included."""
    body = [member for member in node.body if not isinstance(member, FunctionNode)]
    has_fields = node.decorator_list or any(
        normalizer.resolve_expression(base) == "typing.NamedTuple" for base in node.bases
    )
    fields = [ast.unparse(member.target) for member in body if has_fields and isinstance(member, ast.AnnAssign)]
    return [fields, *map(normalizer.normalize_node, (node.decorator_list, node.bases, node.keywords, body))]


def _has_library_base_class(owner: Definition) -> bool:
    """Whether `owner` inherits from a library, which may then call any of its methods, as torch calls `forward`."""
    normalizer = AstNormalizer(require_module(owner.module), str, set())
    bases: Iterable[ast.expr] = getattr(owner.statements[-1], "bases", ())
    resolved_bases = (
        normalizer.resolve_expression(base.value if isinstance(base, ast.Subscript) else base) for base in bases
    )
    return any(
        _has_library_base_class(base) if isinstance(base, Definition) else not (base or "").startswith(_PASSIVE_BASES)
        for base in resolved_bases
    )
