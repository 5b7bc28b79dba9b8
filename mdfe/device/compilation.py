"""`torch.compile` per block. Blocks of equal class and shapes share kernels, within a job and across jobs."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

# Variants per function. A ResNet-50 has 8 of `Bottleneck.forward` for each image size, batch size and mode.
RECOMPILE_LIMIT = 1024


@functools.cache
def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)


def run_eagerly_on_guard_failure() -> AbstractContextManager[Any]:
    """Run a block eagerly if its guards fail, so that a part with changing Python values does not compile each step."""
    return torch.compiler.set_stance("eager_on_recompile")


@contextmanager
def use_compiled_blocks(backbone: nn.Module, objective: nn.Module) -> Iterator[None]:
    """Override `forward` temporarily: a lasting override would be a reference cycle, and be copied for inference."""
    overrides = {
        module: forward
        for module, forward in [*_iterate_compiled_forwards(backbone), (objective, _bind_compiled_forward(objective))]
        if "forward" not in vars(module)
    }
    for module, forward in overrides.items():
        module.forward = forward
    try:
        with torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT, accumulated_recompile_limit=RECOMPILE_LIMIT):
            yield
    finally:
        for module in overrides:
            del module.forward


def _iterate_compiled_forwards(container: nn.Module) -> Iterator[tuple[nn.Module, Callable[..., Any]]]:
    """Yield each module with its replacement `forward`. A block is an outermost module that is not a container."""
    if type(container) is nn.Sequential:
        yield container, functools.partial(_run_sequential_with_compiled_leaves, container)
    for child in container.children():
        if isinstance(child, nn.Sequential | nn.ModuleList):
            yield from _iterate_compiled_forwards(child)
        elif not _is_leaf(child):
            yield child, _bind_compiled_forward(child)


def _bind_compiled_forward(module: nn.Module) -> Callable[..., Any]:
    return functools.partial(compile_function(_call_class_forward), module)


def _call_class_forward(module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    return type(module).forward(module, *arguments, **keywords)


def _run_sequential_with_compiled_leaves(container: nn.Sequential, x: Tensor) -> Tensor:
    """Compile consecutive leaf layers, such as a ResNet's stem, as one block."""
    for is_leaf, layers in itertools.groupby(container, _is_leaf):
        x = (compile_function(_run_layers) if is_leaf else _run_layers)(tuple(layers), x)
    return x


def _run_layers(layers: Sequence[nn.Module], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x


def _is_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None
