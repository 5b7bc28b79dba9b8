"""AST normalisation for hashing. It drops docstrings, annotations, messages, imports and module paths."""

import ast
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from mdfe.fingerprint.message_strings import CalleeResolver, FunctionNode, find_message_strings
from mdfe.fingerprint.symbol_table import (
    Definition,
    ModuleSymbols,
    iter_imports,
    lookup_symbol,
    require_module,
    resolve_dotted_name,
)

_COMPREHENSIONS = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_IGNORED_FIELDS = {"annotation", "returns", "type_comment", "type_params", "ctx", "kind"}

# A function's local names: None for a variable, and the dotted name for an import.
Scope = dict[str, str | None]


class AstNormalizer:
    """`register_reference` gets each definition that a node uses, and returns its label in the hash."""

    def __init__(
        self, module: ModuleSymbols, register_reference: Callable[[Definition], str], attributes: set[str]
    ) -> None:
        self.module, self.register_reference = module, register_reference
        self.attributes = attributes  # Collects every name that may be a method's.
        self._scopes: list[Scope] = []
        self._message_node_ids: set[int] = set()

    def normalize_node(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.normalize_node(item) for item in node if not _is_no_op(item)]
        if not isinstance(node, ast.AST):
            return repr(node)
        if id(node) in self._message_node_ids:
            return "prose"
        if isinstance(node, ast.Name | ast.Attribute):
            return self._normalize_name(node)
        if isinstance(node, ast.Raise):
            exception = node.exc.func if isinstance(node.exc, ast.Call) else node.exc
            return ["Raise", getattr(exception, "id", getattr(exception, "attr", ""))]
        if isinstance(node, ast.Assert):
            return ["Assert", self.normalize_node(node.test)]
        if isinstance(node, ast.AnnAssign):
            return self.normalize_node(ast.Assign([node.target], node.value))  # type: ignore[arg-type]
        if isinstance(node, FunctionNode | ast.Lambda | _COMPREHENSIONS):
            return self._normalize_scope(node)
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            self.attributes.add(node.value)  # For getattr.
        return self._normalize_fields(node, node._fields)

    def resolve_expression(self, node: ast.expr) -> Definition | str | None:
        """Resolve a name, or an attribute of a module or library. Return None for any other expression."""
        if isinstance(node, ast.Attribute):
            owner = self.resolve_expression(node.value)
            return resolve_dotted_name(f"{owner}.{node.attr}") if isinstance(owner, str) else None
        if not isinstance(node, ast.Name):
            return None
        for scope in reversed(self._scopes):
            if node.id in scope:
                return (dotted_name := scope[node.id]) and resolve_dotted_name(dotted_name)
        return lookup_symbol(self.module, node.id)

    def _normalize_name(self, node: ast.Name | ast.Attribute) -> Any:
        symbol = self.resolve_expression(node)
        if isinstance(symbol, Definition):
            return ["Definition", self.register_reference(symbol)]
        if symbol:
            return ["Imported", symbol]
        if isinstance(node, ast.Attribute):
            owner = self.resolve_expression(node.value)
            body = getattr(owner.statements[-1], "body", ()) if isinstance(owner, Definition) else ()
            is_method = any(isinstance(member, FunctionNode) and member.name == node.attr for member in body)
            # `Recipe.to_dict` names one class's method; `recipe.to_dict` may name that of any class.
            prefix = f"{owner.name}." if is_method and isinstance(owner, Definition) else ""
            self.attributes.add(prefix + node.attr)
        return self._normalize_fields(node, node._fields)

    def _normalize_fields(self, node: ast.AST, names: Iterable[str]) -> list[Any]:
        values = ((name, getattr(node, name, None)) for name in sorted(set(names) - _IGNORED_FIELDS))
        # Empty fields are left out, since newer Pythons add some.
        return [
            type(node).__name__,
            *([name, self.normalize_node(value)] for name, value in values if value not in (None, [])),
        ]

    def _normalize_scope(self, node: Any) -> list[Any]:
        inner_fields = {"body"} if isinstance(node, FunctionNode | ast.Lambda) else set(node._fields)
        # Defaults, decorators and a comprehension's first iterable belong to the enclosing scope.
        enclosing_nodes = self._normalize_fields(node, set(node._fields) - inner_fields)
        if isinstance(node, _COMPREHENSIONS):
            enclosing_nodes.append(self.normalize_node(node.generators[0].iter))
        self._scopes.append(_collect_local_names(node, self.module.package))
        if isinstance(node, FunctionNode):
            self._message_node_ids |= find_message_strings(node, self._resolve_callee)
        inner_nodes = self._normalize_fields(node, inner_fields)
        self._scopes.pop()
        return [enclosing_nodes, inner_nodes]

    def _resolve_callee(self, call: ast.Call) -> tuple[FunctionNode, CalleeResolver] | None:
        symbol = self.resolve_expression(call.func)
        if isinstance(symbol, Definition) and isinstance(function := symbol.statements[-1], FunctionNode):
            normalizer = AstNormalizer(require_module(symbol.module), self.register_reference, set())
            return function, normalizer._resolve_callee
        return None


def _is_no_op(node: Any) -> bool:
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant)
    if isinstance(node, ast.AnnAssign):
        return node.value is None
    return isinstance(node, ast.Pass | ast.Import | ast.ImportFrom)


def _collect_local_names(node: Any, package: str) -> Scope:
    if isinstance(node, _COMPREHENSIONS):
        targets = (child for loop in node.generators for child in ast.walk(loop.target))
        return {child.id: None for child in targets if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store)}
    scope_nodes = list(_iter_scope_nodes(node.body if isinstance(node.body, list) else [node.body]))
    args = node.args
    names = {arg.arg for arg in (*args.posonlyargs, *args.args, *args.kwonlyargs, args.vararg, args.kwarg) if arg}
    names |= {child.id for child in scope_nodes if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store)}
    names |= {child.name for child in scope_nodes if isinstance(child, FunctionNode | ast.ClassDef)}
    names -= {name for child in scope_nodes if isinstance(child, ast.Global) for name in child.names}
    return {**dict.fromkeys(names), **dict(iter_imports(scope_nodes, package))}


def _iter_scope_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        yield node
        if not isinstance(node, FunctionNode | ast.ClassDef | ast.Lambda | _COMPREHENSIONS):
            yield from _iter_scope_nodes(ast.iter_child_nodes(node))
