"""A checkpoint round trip of one component, which detects state outside its state dict."""

import hashlib
import itertools
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mdfe.errors import InputError

STEPS_BEFORE_CHECKPOINT = 2
MAX_STATE_DEPTH = 40
_MODULE_REGISTRIES = ("_modules", "_parameters", "_buffers")
_ADVICE = "keep it in a parameter or a persistent buffer (register_buffer), and draw random numbers with torch"


def check_exact_resume(
    build_part: Callable[[], Any],
    run_step: Callable[[Any, int], Tensor],
    parts_module: ModuleType,
    copy_checkpoint: Callable[[Any, Any], None] | None = None,
    advice: str = _ADVICE,
) -> None:
    """Raise unless a part that is restored from a checkpoint continues exactly as the original does.

    `run_step(part, index)` is deterministic, with another input for each `index`. States are compared as well as
    outputs, because a counter may change the output only after thousands of steps. By default,
    `copy_checkpoint(source, target)` copies a module's state dict.
    """
    original = build_part()
    initial_state = _snapshot_part_state(original, parts_module)
    for index in range(STEPS_BEFORE_CHECKPOINT):
        run_step(original, index)
        for parameter in original.parameters() if isinstance(original, nn.Module) else ():
            if parameter.requires_grad:
                parameter.detach().mul_(0.99)  # Simulates an optimizer step.
    resumed = build_part()
    (copy_checkpoint or _copy_state_dict_in_place)(original, resumed)

    expected_output = run_step(original, STEPS_BEFORE_CHECKPOINT)
    expected_state, globals_before = (
        _snapshot_part_state(original, parts_module),
        _snapshot_module_globals(parts_module),
    )
    resumed_output = run_step(resumed, STEPS_BEFORE_CHECKPOINT)
    resumed_state, globals_after = _snapshot_part_state(resumed, parts_module), _snapshot_module_globals(parts_module)

    lost_paths = [
        f"self{path}"
        for path, value in expected_state.items()
        if value not in (initial_state.get(path), resumed_state.get(path))
    ]
    lost_paths += [path for path, value in globals_after.items() if value != globals_before.get(path)]
    if lost_paths:
        raise InputError(f"{lost_paths[0]} changes during training and is lost on resuming from a checkpoint; {advice}")
    if not torch.equal(expected_output, resumed_output):
        raise InputError(f"its output differs after resuming from a checkpoint, so it has other state; {advice}")


def _copy_state_dict_in_place(source: Any, target: Any) -> None:
    """Copy in place, as `Trainer.load_state` does."""
    if not isinstance(source, nn.Module):
        return
    saved, restored = source.state_dict(), target.state_dict()
    for name in sorted(saved.keys() | restored.keys()):
        value, destination = saved.get(name), restored.get(name)
        if not (isinstance(value, Tensor) and isinstance(destination, Tensor) and value.shape == destination.shape):
            raise InputError(f"resuming cannot restore {name}; it must be a tensor of fixed shape, made in __init__")
        destination.copy_(value)


def _snapshot_part_state(part: Any, module: ModuleType) -> dict[str, str]:
    return dict(_flatten_state(part, "", (), module.__name__))


def _snapshot_module_globals(module: ModuleType) -> dict[str, str]:
    variables = {name: value for name, value in vars(module).items() if not name.startswith("__")}
    return dict(pair for name, value in variables.items() for pair in _flatten_state(value, name, (), module.__name__))


def _flatten_state(value: Any, path: str, ancestor_ids: tuple[int, ...], module_name: str) -> Iterator[tuple[str, str]]:
    """Yield the access path and a comparable form of each leaf value."""
    if isinstance(value, torch.Generator):
        value = value.get_state()
    if isinstance(value, Tensor):
        value = value.detach().cpu().to_dense().flatten().contiguous().view(torch.uint8).numpy()
    if isinstance(value, np.ndarray):
        yield path, hashlib.sha256(value.tobytes()).hexdigest()
    elif isinstance(value, np.random.Generator):
        yield path, repr(value.bit_generator.state)
    elif isinstance(value, random.Random):
        yield path, repr(value.getstate())
    elif value is None or isinstance(value, int | float | str | bytes | np.generic | itertools.count):
        yield path, repr(value)
    elif id(value) not in ancestor_ids and len(ancestor_ids) < MAX_STATE_DEPTH:
        for suffix, child in _list_items_and_attributes(value, module_name):
            yield from _flatten_state(child, path + suffix, (*ancestor_ids, id(value)), module_name)


def _list_items_and_attributes(value: Any, module_name: str) -> list[tuple[str, Any]]:
    """List the items of containers, and the attributes of `nn.Module`s and of objects from the parts file."""
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", child) for key, child in value.items()]
    if isinstance(value, list | tuple | deque):
        return [(f"[{index}]", child) for index, child in enumerate(value)]
    if not isinstance(value, nn.Module) and getattr(value, "__module__", None) != module_name:
        return []
    attributes = {name: child for name, child in getattr(value, "__dict__", {}).items() if not name.startswith("__")}
    if isinstance(value, nn.Module):
        for registry in _MODULE_REGISTRIES:
            attributes |= attributes.pop(registry)
    elif isinstance(value, FunctionType):
        attributes |= {"__defaults__": value.__defaults__}
    return [(f".{name}", child) for name, child in attributes.items()]
