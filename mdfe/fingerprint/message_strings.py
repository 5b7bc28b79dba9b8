"""Data-flow analysis that finds strings used only in messages, so that rewording them changes no hash."""

import ast
from collections.abc import Callable, Iterator

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef
# Returns the function that a call statically resolves to, and a resolver for the calls inside that function.
CalleeResolver = Callable[[ast.Call], "tuple[FunctionNode, CalleeResolver] | None"]

# These functions only display their string arguments.
MESSAGE_FUNCTIONS = {"print", "print_message", "warn", "warning", "prefix_errors", "progress", "track_progress"}
_MAX_CALL_DEPTH = 3


def find_message_strings(function: FunctionNode, resolver: CalleeResolver) -> set[int]:
    """Return the ids of the multi-word string nodes whose values flow only into messages."""
    statements = function.body[1:] if ast.get_docstring(function, clean=False) else function.body
    roots = (*function.decorator_list, function.args, *statements)
    if not any(_is_multiword_string(node) for root in roots for node in ast.walk(root)):
        return set()  # True of most functions, and the analysis below is expensive.
    displayed, _ = _find_display_only_nodes(function, resolver, _MAX_CALL_DEPTH)
    return {id(node) for node in displayed if _is_multiword_string(node)}


def _is_multiword_string(node: ast.AST) -> bool:
    if isinstance(node, ast.JoinedStr):
        return any(map(_is_multiword_string, node.values))
    return isinstance(node, ast.Constant) and isinstance(node.value, str) and " " in node.value


def _find_display_only_nodes(
    function: FunctionNode, resolver: CalleeResolver, depth: int
) -> tuple[set[ast.AST], set[str]]:
    """Return the nodes that are only displayed, and the local names that only such nodes read."""
    nodes = list(ast.walk(function))
    displayed = {
        child
        for node in nodes
        for message in _iter_message_arguments(node, resolver, depth)
        for child in ast.walk(message)
    }
    reads = [node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
    nonlocal_names = {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    while True:
        names = {node.id for node in reads} - {node.id for node in reads if node not in displayed} - nonlocal_names
        values = {child for target, value in _iter_assignments(nodes) if target in names for child in ast.walk(value)}
        if values <= displayed:
            return displayed, names
        displayed |= values


def _iter_assignments(nodes: list[ast.AST]) -> Iterator[tuple[str, ast.expr]]:
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr) and node.value:
            target, *others = node.targets if isinstance(node, ast.Assign) else [node.target]
            if isinstance(target, ast.Name) and not others:
                yield target.id, node.value


def _iter_message_arguments(node: ast.AST, resolver: CalleeResolver, depth: int) -> Iterator[ast.expr]:
    if isinstance(node, ast.Raise) and node.exc:
        yield node.exc
    elif isinstance(node, ast.Assert) and node.msg:
        yield node.msg
    elif isinstance(node, ast.Call):
        text_types = ast.Constant | ast.JoinedStr | ast.Name
        if getattr(node.func, "id", getattr(node.func, "attr", "")) in MESSAGE_FUNCTIONS:
            yield from (argument for argument in node.args if isinstance(argument, text_types))
        elif depth and not any(isinstance(arg, ast.Starred) for arg in node.args) and (callee := resolver(node)):
            function, inner_resolver = callee
            parameters = [parameter.arg for parameter in (*function.args.posonlyargs, *function.args.args)]
            keywords = [(keyword.arg, keyword.value) for keyword in node.keywords]
            arguments = [*zip(parameters, node.args, strict=False), *keywords]
            if any(_is_multiword_string(value) for _, value in arguments) or depth < _MAX_CALL_DEPTH:
                displayed_names = _find_display_only_nodes(function, inner_resolver, depth - 1)[1]
                yield from (
                    value for name, value in arguments if name in displayed_names and isinstance(value, text_types)
                )
