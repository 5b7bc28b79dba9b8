"""Resolving a recipe's component names and options. Signatures are parsed, so neither torch nor user code runs."""

import ast
import functools
import math
import re
import traceback
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from mdfe.components import registry
from mdfe.components.coercion import coerce_value, require_range
from mdfe.components.plugins import PartsFile, PartsRecord
from mdfe.components.registry import TIMM_PREFIX, ComponentSpec
from mdfe.errors import InputError, format_suggestion, prefix_errors
from mdfe.fingerprint.symbol_table import Definition, lookup_symbol, require_module

OPTION_TYPES = {option_type.__name__: option_type for option_type in (bool, int, float, str)}
METADATA_INPUTS = ("cameras", "attributes")
OPTIMIZER_INPUTS = ("lr", "weight_decay")


@dataclass(frozen=True)
class ComponentSignature:
    line_number: int
    is_class: bool
    positional: tuple[str, ...]
    required_count: int  # Of the positional parameters.
    is_variadic: bool  # It has *args, or inherits its constructor from a library.
    options: dict[str, Any]  # Defaults of the keyword-only parameters. A default determines its option's type.
    invalid_options: tuple[str, ...]  # Keyword-only parameters without a literal default.
    unset_parameters: tuple[str, ...] = ()  # Those with no default, or with None.

    def accepts_arguments(self, positional_count: int, keywords: Collection[str]) -> bool:
        missing = set(self.positional[positional_count : self.required_count]).difference(keywords)
        return not missing and (self.is_variadic or positional_count <= len(self.positional))


@functools.cache
def parse_signature(module: str, name: str, method: str = "__init__") -> ComponentSignature:
    """Return the signature of a function, or of a class's `method` without `self`."""
    definition = lookup_symbol(require_module(module), name)
    if not isinstance(definition, Definition):
        raise InputError(f"{module} does not define {name}")
    node = definition.statements[-1]
    is_class = isinstance(node, ast.ClassDef)
    function = _find_method(definition, method) if is_class else node
    if not isinstance(function, ast.FunctionDef):
        return ComponentSignature(node.lineno, is_class, (), 0, True, {}, ())
    arguments = function.args
    positional = tuple(parameter.arg for parameter in (*arguments.posonlyargs, *arguments.args))[is_class:]
    defaults = {
        parameter.arg: _parse_default(parameter, value)
        for parameter, value in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    }
    options = {option: value for option, value in defaults.items() if value is not None}
    required_count, is_variadic = len(positional) - len(arguments.defaults), bool(arguments.vararg)
    invalid_options = tuple(option for option in defaults if option not in options)
    default_nodes = [None] * required_count + arguments.defaults + arguments.kw_defaults
    unset_parameters = tuple(
        name
        for name, default in zip((*positional, *defaults), default_nodes, strict=False)
        if default is None or ast.unparse(default) == "None"
    )
    return ComponentSignature(
        node.lineno, is_class, positional, required_count, is_variadic, options, invalid_options, unset_parameters
    )


def _find_method(owner: Definition, name: str) -> ast.FunctionDef | None:
    node = owner.statements[-1]
    if not isinstance(node, ast.ClassDef):
        return None
    declared = (method for method in node.body if isinstance(method, ast.FunctionDef) and method.name == name)
    bases = (lookup_symbol(require_module(owner.module), base.id) for base in node.bases if isinstance(base, ast.Name))
    inherited = (_find_method(base, name) for base in bases if isinstance(base, Definition) and base != owner)
    return next(declared, None) or next(filter(None, inherited), None)


def _parse_default(parameter: ast.arg, default: ast.expr | None) -> Any:
    try:
        value = ast.literal_eval(default) if default else None
    except (ValueError, TypeError):
        return None
    if type(value) is int and getattr(parameter.annotation, "id", "") == "float":
        return float(value)
    return value if type(value) in OPTION_TYPES.values() else None


PartsSource = PartsFile | PartsRecord | None


@dataclass(frozen=True)
class Slot:
    built_in: Mapping[str, ComponentSpec]
    constructor_arguments: tuple[str, ...] = ()  # Positional arguments of the class or factory function.
    call_arguments: tuple[str, ...] = ()  # Per-step arguments, if the slot also accepts a plain function.
    is_optional: bool = False
    named_inputs: tuple[str, ...] = ()  # Passed by name to a class or function that declares them.


_LOSS_ARGUMENTS = ("features", "labels")
SLOTS = {
    "backbone": Slot({name: entry.component for name, entry in registry.BACKBONES.items()}),
    "attention": Slot(registry.ATTENTION, ("channels",), is_optional=True),
    "pooling": Slot(registry.POOLING),
    "identity_loss": Slot(registry.IDENTITY_LOSSES, ("channels", "identities"), named_inputs=METADATA_INPUTS),
    "metric_loss": Slot(
        registry.METRIC_LOSSES, call_arguments=_LOSS_ARGUMENTS, is_optional=True, named_inputs=METADATA_INPUTS
    ),
    "auxiliary_loss": Slot(
        {}, call_arguments=_LOSS_ARGUMENTS, is_optional=True, named_inputs=("channels", "identities", *METADATA_INPUTS)
    ),
    "augmentation": Slot(registry.AUGMENTATIONS, call_arguments=("images",), is_optional=True),
    "optimizer": Slot(registry.OPTIMIZERS, ("parameters",), named_inputs=OPTIMIZER_INPUTS),
    "batch_sampler": Slot(registry.BATCH_SAMPLERS, ("labels", "batch_size", "instances"), named_inputs=METADATA_INPUTS),
}
NETWORK_SLOTS = ("backbone", "attention", "pooling")


def is_option_key(key: str) -> bool:
    slot, _, option = key.partition(".")
    return slot in SLOTS and option.isidentifier()


def normalize_component_name(slot: str, raw_name: str, parts: PartsSource) -> str:
    """Return the canonical name. Plugin names are case-sensitive, so a plugin `GeM` can coexist with `gem`."""
    name, valid_names = raw_name.strip(), [*SLOTS[slot].built_in, *["none"] * SLOTS[slot].is_optional]
    if isinstance(parts, PartsRecord):  # The name was validated when the record was created.
        return name
    plugins = _list_plugin_names(parts)
    if name in plugins and name in valid_names:
        raise InputError(f"{slot}: {_format_plugin_location(parts, name)} has the name of a built-in part; rename it")
    if name in plugins:
        return name
    if name.lower() in valid_names:
        return name.lower()
    if slot == "backbone" and re.fullmatch(rf"{TIMM_PREFIX}\w[\w.-]*", name, re.ASCII):
        return name
    hint = next((f"did you mean '{plugin}'?" for plugin in plugins if plugin.lower() == name.lower()), None)
    name_patterns = [f"{TIMM_PREFIX}NAME"] * (slot == "backbone")
    raise InputError(
        f"{slot}: '{name}' is not known; {hint or format_suggestion(name, [*valid_names, *name_patterns, *plugins])}"
    )


def resolve_component(slot: str, name: str, options: Mapping[str, Any], parts: PartsSource) -> ComponentSpec | None:
    """Return the component with its option values. Entries of `options` that it does not declare are ignored."""
    if isinstance(parts, PartsRecord) and slot in (uses := dict(parts.uses)):
        return ComponentSpec(
            "",
            name,
            options=tuple((option, options.get(f"{slot}.{option}")) for option in uses[slot]),
            parts_file=parts,
        )
    if isinstance(parts, PartsRecord):
        name = normalize_component_name(slot, name, None)
    if isinstance(parts, PartsFile) and name in _list_plugin_names(parts):
        component = _create_plugin_spec(slot, name, parts)
        for option in parse_signature(component.module, name).positional:
            if f"{slot}.{option}" in options:
                raise InputError(
                    f"{slot}.{option}: in {_format_plugin_location(parts, name)}, put `*,` before {option}"
                )
    elif name.startswith(TIMM_PREFIX):
        return registry.TIMM_BACKBONE
    elif name == "none":
        return None
    else:
        component = SLOTS[slot].built_in[name]
    if not (defaults := _get_option_defaults(component)):
        return component
    values = {
        option: coerce_value(key := f"{slot}.{option}", type(default), options.get(key, default))
        for option, default in defaults.items()
    }
    for option, low, high in component.option_ranges:
        require_range(f"{slot}.{option}", values[option], low, high)
    return replace(component, options=tuple(values.items()))


def validate_option(key: str, value: Any, parts: PartsSource) -> Any:
    """Return the coerced value. Raise unless some component that fits the slot declares the option."""
    if type(value) not in (bool, int, float, str) or (isinstance(value, float) and not math.isfinite(value)):
        raise InputError(f"{key}: {value!r} is not a finite number, a string, true or false")
    if isinstance(parts, PartsRecord):
        return value
    option_types = get_option_types(key, parts)
    return coerce_value(key, next(iter(option_types)), value) if len(option_types) == 1 else value


@functools.cache
def get_option_types(key: str, parts: PartsFile | None) -> set[type]:
    slot, _, option = key.partition(".")
    if slot == "optimizer" and option in OPTIMIZER_INPUTS:
        raise InputError(f"{key}: this is not an option; set the recipe key {option}")
    option_defaults = [_get_option_defaults(component) for component in SLOTS[slot].built_in.values()]
    plugins = {name: parse_signature(parts.module_name, name) for name in _list_plugin_names(parts)} if parts else {}
    option_defaults += [signature.options for signature in plugins.values() if _signature_fits_slot(slot, signature)]
    if option_types := {type(options[option]) for options in option_defaults if option in options}:
        return option_types
    for name, signature in plugins.items():
        if option in (*signature.positional, *signature.invalid_options):
            raise InputError(
                f"{key}: in {_format_plugin_location(parts, name)}, "
                f"put `*,` before {option} and give it a plain default"
            )
    valid_names = sorted({f"{slot}.{name}" for options in option_defaults for name in options})
    valid_names += sorted({name for component in SLOTS[slot].built_in.values() for name in component.recipe_keys})
    raise InputError(
        f"{key}: no {slot} has this option" + (f"; {format_suggestion(key, valid_names)}" if valid_names else "")
    )


def list_metadata_inputs(components: Iterable[ComponentSpec]) -> tuple[str, ...]:
    """Return those of `METADATA_INPUTS` that any of `components` declares."""
    declared = {name for component in components for name in (*component.constructor_inputs, *component.call_inputs)}
    return tuple(name for name in METADATA_INPUTS if name in declared)


@contextmanager
def prefix_errors_with_plugin_location(slot: str, component: ComponentSpec) -> Iterator[None]:
    """Prefix errors with the innermost traceback line in the parts file, else with the component's definition."""
    try:
        yield
    except (Exception, SystemExit) as error:  # The user's code can raise anything.
        if not component.parts_file:
            raise
        path = getattr(component.parts_file, "path", None)
        line_numbers = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
        if line_numbers:
            location = f"{path}, line {line_numbers[-1]}: {component.name}"
        else:
            location = _format_plugin_location(component.parts_file, component.name)
        cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        options = "".join(f", {slot}.{option}={value}" for option, value in component.options)
        raise InputError(f"{slot}: {location}{options}: {cause}") from None


def _format_plugin_location(parts: PartsSource, name: str) -> str:
    assert isinstance(parts, PartsFile)
    return f"{parts.path}, line {parts.parse_module().definitions[name][-1].lineno}: {name}"


def _list_plugin_names(parts: PartsSource) -> list[str]:
    definitions = parts.parse_module().definitions if isinstance(parts, PartsFile) else {}
    return [name for name, nodes in definitions.items() if isinstance(nodes[-1], ast.FunctionDef | ast.ClassDef)]


def _get_option_defaults(component: ComponentSpec) -> dict[str, Any]:
    with prefix_errors(f"mdfe/components/registry.py: {component.name}: "):
        options = parse_signature(component.module, component.name).options
    supplied_names = (*component.recipe_keys, *component.constructor_inputs)
    return {option: default for option, default in options.items() if option not in supplied_names}


def _get_slot_arguments(slot: str, signature: ComponentSignature) -> tuple[str, ...]:
    if slot == "pooling" and signature.required_count:
        return ("channels",)
    return SLOTS[slot].constructor_arguments or (() if signature.is_class else SLOTS[slot].call_arguments)


def _signature_fits_slot(slot: str, signature: ComponentSignature) -> bool:
    return signature.accepts_arguments(len(_get_slot_arguments(slot, signature)), _list_named_inputs(slot, signature))


def _list_named_inputs(slot: str, signature: ComponentSignature) -> tuple[str, ...]:
    """Return the slot's named inputs that a constructor or function declares. `cameras=8` would be an option."""
    declared = {*signature.positional, *signature.options, *signature.invalid_options}
    if slot != "optimizer":
        declared = set(signature.unset_parameters)
    declared -= set(signature.positional[: len(_get_slot_arguments(slot, signature))])
    names = (
        METADATA_INPUTS
        if _is_called_per_step(slot, signature) and SLOTS[slot].named_inputs
        else SLOTS[slot].named_inputs
    )
    return tuple(name for name in names if name in declared)


def _is_called_per_step(slot: str, signature: ComponentSignature) -> bool:
    return bool(SLOTS[slot].call_arguments) and not signature.is_class


def _list_forward_metadata_inputs(module: str, name: str) -> tuple[str, ...]:
    """Return the metadata that the `forward` of a loss class declares after its features and labels."""
    signature = parse_signature(module, name, "forward")
    declared = set(signature.unset_parameters) - set(signature.positional[: len(_LOSS_ARGUMENTS)])
    return tuple(name for name in METADATA_INPUTS if name in declared)


def _create_plugin_spec(slot: str, name: str, parts: PartsFile) -> ComponentSpec:
    signature = parse_signature(parts.module_name, name)
    arguments = _get_slot_arguments(slot, signature)
    if not _signature_fits_slot(slot, signature):
        raise InputError(
            f"{slot}: {_format_plugin_location(parts, name)} takes ({', '.join(signature.positional)}), but is given "
            f"({', '.join(arguments)}); options come after `*,` and have defaults"
        )
    inputs = _list_named_inputs(slot, signature)
    if invalid_options := [option for option in signature.invalid_options if option not in inputs]:
        raise InputError(
            f"{slot}: {_format_plugin_location(parts, name)} needs a plain default for {invalid_options[0]}: "
            "a number, string or bool"
        )
    component = ComponentSpec(
        parts.module_name, name, parts_file=parts, takes_channels=slot == "pooling" and bool(arguments)
    )
    if _is_called_per_step(slot, signature):
        return replace(component, call_inputs=inputs)
    is_loss_class = slot.endswith("loss") and signature.is_class
    call_inputs = _list_forward_metadata_inputs(parts.module_name, name) if is_loss_class else ()
    return replace(component, constructor_inputs=inputs, call_inputs=call_inputs)
