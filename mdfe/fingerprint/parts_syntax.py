"""The statements of a parts file that can affect one part: the whole file in order, minus provably inert code.

Reachability analysis of users' code cannot be complete, so each rule here removes code only under a sufficient
condition. Nothing recurses over expressions, whose depth is unbounded.
"""

import ast
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from mdfe.fingerprint.message_strings import FunctionNode
from mdfe.fingerprint.symbol_table import iter_imports

DefinitionNode = FunctionNode | ast.ClassDef

# Code that uses one of these can reach a top-level definition without naming it.
_REFLECTIVE_BUILTINS = {"globals", "locals", "vars", "eval", "exec", "__import__", "__builtins__", "__name__"}
_REFLECTIVE_ATTRIBUTES = {"__globals__", "__module__", "__subclasses__", "f_globals", "f_locals"}
_REFLECTIVE_IMPORTS = ("sys.modules", "sys._getframe", "builtins", "gc", "importlib", "inspect", "pkgutil", "pydoc")
_DOCSTRING_READERS = {"__doc__", "getdoc"}
_ANNOTATION_READERS = {"__annotations__", "get_annotations", "get_type_hints", "signature", "getfullargspec", "jit"}
_PURE_DECORATORS = {"staticmethod", "classmethod", "property"}
_TYPE_QUERIES = {"super", "isinstance", "issubclass"}
_IGNORED_FIELDS = {"kind", "type_comment"}


@dataclass(frozen=True)
class EffectiveCode:
    statements: list[ast.stmt]
    aliases: dict[str, set[str]]  # Every dotted name that any import binds to each identifier, "*" included.

    def walk_nodes(self) -> Iterator[Any]:
        return _walk_all_nodes(self.statements)

    def resolve_imported_names(self, node: ast.AST) -> set[str]:
        """Return the dotted names that an attribute chain may denote: `nn.ReLU` gives `torch.nn.ReLU`."""
        suffix = ""
        while isinstance(node, ast.Attribute):
            suffix = f".{node.attr}{suffix}"
            node = node.value
        if not isinstance(node, ast.Name):
            return set()
        starred = {star.removesuffix("*") + node.id for star in self.aliases.get("*", ())}
        return {origin + suffix for origin in self.aliases.get(node.id, starred)}

    def find_imported_names(self) -> Iterator[tuple[str, Any]]:
        """Yield the dotted name and the node of each complete attribute chain that starts at an import."""
        prefixes = {node.value for node in self.walk_nodes() if isinstance(node, ast.Attribute)}
        for node in self.walk_nodes():
            if isinstance(node, ast.Name | ast.Attribute) and node not in prefixes:
                yield from ((dotted_name, node) for dotted_name in sorted(self.resolve_imported_names(node)))


def is_under_dotted_prefix(dotted_name: str, parents: Iterable[str]) -> bool:
    return any(f"{dotted_name}.".startswith(f"{parent}.") for parent in parents)


@functools.cache
def get_effective_code(source: str, part_name: str) -> EffectiveCode:
    tree = ast.parse(source)
    aliases: dict[str, set[str]] = {}
    for identifier, dotted_name in iter_imports(ast.walk(tree), ""):
        aliases.setdefault(identifier, set()).add(dotted_name)
    whole_file = EffectiveCode(_remove_main_blocks(tree.body), aliases)
    code = _remove_unreferenced_definitions(whole_file, part_name)
    if _uses_reflection(code):
        code = whole_file
    identifiers = _collect_identifiers(code.statements) | {
        name.rpartition(".")[2] for name, _ in code.find_imported_names()
    }
    if identifiers.isdisjoint(_ANNOTATION_READERS):
        _remove_annotations(code)
    if identifiers.isdisjoint(_DOCSTRING_READERS):
        _remove_docstrings(code)
    return code


def serialize_nodes(root: Any) -> list[Any]:
    """Return the nodes in preorder, without positions. Empty fields are omitted, since newer Pythons add some."""
    tokens: list[Any] = []
    stack = [root]
    while stack:
        item = stack.pop()
        if isinstance(item, list):
            tokens.append(len(item))
            stack += reversed(item)
        elif isinstance(item, ast.AST):
            names = [
                name for name in sorted({*item._fields} - _IGNORED_FIELDS) if getattr(item, name) not in (None, [])
            ]
            tokens.append([type(item).__name__, *names])
            stack += (getattr(item, name) for name in reversed(names))
        else:
            tokens.append(hex(item) if type(item) is int else ascii(item))  # Decimal conversion has a digit limit.
    return tokens


def _walk_all_nodes(roots: Iterable[ast.AST]) -> Iterator[Any]:
    return (node for root in roots for node in ast.walk(root))


def _collect_identifiers(roots: Iterable[ast.AST]) -> set[str]:
    """Return variable names, attribute names and string constants, which `getattr` may receive."""
    values = (getattr(node, field, None) for node in _walk_all_nodes(roots) for field in ("id", "attr", "value"))
    return {value for value in values if isinstance(value, str)}


def _remove_main_blocks(statements: list[ast.stmt]) -> list[ast.stmt]:
    """Return `statements` without `if __name__ == "__main__"` blocks, unless the file assigns `__name__`."""
    main_test = serialize_nodes(ast.parse("__name__ == '__main__'", mode="eval").body)
    if "__name__" in _collect_assigned_names(statements):
        return statements
    return [
        node
        for node in statements
        if not (isinstance(node, ast.If) and not node.orelse and serialize_nodes(node.test) == main_test)
    ]


def _collect_assigned_names(roots: Iterable[ast.AST]) -> set[str]:
    return {
        node.id for node in _walk_all_nodes(roots) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }


def _remove_unreferenced_definitions(code: EffectiveCode, part_name: str) -> EffectiveCode:
    plain_classes = _find_classes_without_creation_hooks(code)
    unreferenced: dict[str, list[ast.stmt]] = {}
    pending: list[ast.stmt] = []
    for node in code.statements:
        if isinstance(node, DefinitionNode) and node.name != part_name and _only_binds_name(node, plain_classes):
            unreferenced.setdefault(node.name, []).append(node)
        else:
            pending.append(node)
    while pending:
        pending = [node for name in _collect_identifiers(pending) for node in unreferenced.pop(name, ())]
    removed = {node for nodes in unreferenced.values() for node in nodes}
    return EffectiveCode([node for node in code.statements if node not in removed], code.aliases)


def _find_classes_without_creation_hooks(code: EffectiveCode) -> set[ast.ClassDef]:
    """Return the top-level classes whose creation calls no decorator, metaclass or `__init_subclass__`."""
    if "__init_subclass__" in _collect_identifiers(code.statements):
        return set()
    assigned_names = _collect_assigned_names(code.statements)
    plain_classes: set[ast.ClassDef] = set()
    definitions: dict[str, list[ast.AST]] = {}
    for node in code.walk_nodes():
        if isinstance(node, DefinitionNode):
            definitions.setdefault(node.name, []).append(node)

    def is_plain_base(base: ast.expr) -> bool:
        imported_names = code.resolve_imported_names(base)
        local_nodes = definitions.get(base.id, []) if isinstance(base, ast.Name) else []
        return (
            bool(imported_names or local_nodes)
            and assigned_names.isdisjoint(_collect_identifiers([base]))
            and all(is_under_dotted_prefix(name, ["torch.nn"]) for name in imported_names)
            and plain_classes.issuperset(local_nodes)
        )

    for node in code.statements:
        if isinstance(node, ast.ClassDef) and not node.decorator_list and not node.keywords:
            has_hook = any(getattr(member, "name", "") == "__init_subclass__" for member in ast.walk(node))
            if not has_hook and all(map(is_plain_base, node.bases)):
                plain_classes.add(node)
    return plain_classes


def _only_binds_name(node: DefinitionNode, plain_classes: set[ast.ClassDef]) -> bool:
    """Whether executing a top-level definition has no other effect. Python calls dunder names implicitly."""
    if node.name.startswith("__") or node.decorator_list:
        return False
    if isinstance(node, ast.ClassDef):
        return node in plain_classes and all(map(_is_side_effect_free_member, node.body))
    return _has_side_effect_free_signature(node)


def _is_side_effect_free_member(node: ast.stmt) -> bool:
    if isinstance(node, FunctionNode):
        return _has_pure_decorators(node) and _has_side_effect_free_signature(node)
    if isinstance(node, ast.Assign | ast.AnnAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        # A value that is not a literal may be a descriptor with `__set_name__`.
        is_literal = not node.value or not any(isinstance(child, ast.Name) for child in ast.walk(node.value))
        return is_literal and all(isinstance(target, ast.Name) for target in targets) and not _contains_call([node])
    return _is_no_op(node)


def _has_pure_decorators(node: FunctionNode) -> bool:
    return all(getattr(decorator, "id", "") in _PURE_DECORATORS for decorator in node.decorator_list)


def _has_side_effect_free_signature(node: FunctionNode) -> bool:
    """Whether defaults and annotations, which may be evaluated at definition time, contain no call."""
    return not _contains_call([node.args, node.returns])


def _contains_call(roots: Iterable[ast.AST | None]) -> bool:
    return any(
        isinstance(node, ast.Call | ast.NamedExpr | ast.comprehension) for node in _walk_all_nodes(filter(None, roots))
    )


def _is_no_op(node: ast.AST) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _uses_reflection(code: EffectiveCode) -> bool:
    return (
        any(isinstance(node, ast.Name) and node.id in _REFLECTIVE_BUILTINS for node in code.walk_nodes())
        or not _collect_identifiers(code.statements).isdisjoint(_REFLECTIVE_ATTRIBUTES)
        or any(
            name == "sys" or is_under_dotted_prefix(name, _REFLECTIVE_IMPORTS) for name, _ in code.find_imported_names()
        )
    )


def _remove_annotations(code: EffectiveCode) -> None:
    """Remove annotations, except those with a call and those that a library such as `dataclass` may read."""
    calls = [node for node in code.walk_nodes() if isinstance(node, ast.Call)]
    argument_names = {
        getattr(argument, "id", None)
        for call in calls
        if getattr(call.func, "id", "") not in _TYPE_QUERIES
        for argument in (*call.args, *(keyword.value for keyword in call.keywords))
    }
    classes = [node for node in code.walk_nodes() if isinstance(node, ast.ClassDef)]
    plain_classes = _find_classes_without_creation_hooks(code)
    exposed: list[DefinitionNode] = [
        node for node in classes if node not in plain_classes or node.name in argument_names
    ]
    exposed += (
        node
        for node in code.walk_nodes()
        if isinstance(node, FunctionNode) and (node.name in argument_names or not _has_pure_decorators(node))
    )
    retained = set(_walk_all_nodes(exposed))
    for node in code.walk_nodes():
        for field in ("annotation", "returns"):
            is_removable = isinstance(node, ast.arg | FunctionNode) and node not in retained
            if is_removable and hasattr(node, field) and not _contains_call([getattr(node, field)]):
                setattr(node, field, None)
    for block in _find_statement_blocks(code):
        for index, node in enumerate(block):
            if isinstance(node, ast.AnnAssign) and node not in retained and not _contains_call([node.annotation]):
                if node.value:
                    block[index] = ast.copy_location(ast.Assign([node.target], node.value, lineno=node.lineno), node)
                elif isinstance(node.target, ast.Name):
                    block[index] = ast.Pass()


def _remove_docstrings(code: EffectiveCode) -> None:
    for block in _find_statement_blocks(code):
        block[:] = [node for node in block if not _is_no_op(node)]


def _find_statement_blocks(code: EffectiveCode) -> list[list[ast.stmt]]:
    values = (getattr(node, field, None) for node in code.walk_nodes() for field in ("body", "orelse", "finalbody"))
    return [code.statements, *(value for value in values if isinstance(value, list))]
