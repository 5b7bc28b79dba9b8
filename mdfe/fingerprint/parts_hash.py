"""Hashes of the user's parts, for fingerprints and for the `PartsRecord` that models and logs store."""

import ast
import functools
from collections.abc import Iterator, Mapping
from pathlib import PurePath

from mdfe.components.dependencies import require_hashable_dependencies
from mdfe.components.plugins import PartsFile, PartsRecord
from mdfe.components.registry import ComponentSpec
from mdfe.components.slots import NETWORK_SLOTS
from mdfe.fingerprint.code_hash import ReachabilitySpec, hash_reachable_definitions
from mdfe.fingerprint.digests import hash_values
from mdfe.fingerprint.parts_syntax import DefinitionNode, get_effective_code, is_under_dotted_prefix, serialize_nodes
from mdfe.fingerprint.released_imports import find_released_definition_hashes, get_released_aliases
from mdfe.fingerprint.symbol_table import PACKAGE, Definition, find_module, lookup_symbol, resolve_dotted_name

TOP_LEVEL_LABEL = "the parts file's top-level statements"


def hash_part_definitions(part: ComponentSpec) -> dict[str, str]:
    """Return a hash per definition. A built-in part is hashed by reachability, the user's by its whole file."""
    if part.parts_file is None:
        return hash_reachable_definitions(ReachabilitySpec((f"{part.module}:{part.name}",)))
    if isinstance(part.parts_file, PartsRecord):
        part.parts_file.load_module()
    require_hashable_dependencies(part.parts_file, part.name)
    definitions = _find_package_definitions(part.parts_file, part.name)
    roots = sorted({f"{definition.module}:{definition.name}" for definition in definitions})
    imported = {f"{PACKAGE}'s {name}": value for name, value in _hash_imported_definitions(roots).items()}
    return _hash_effective_definitions(part.parts_file, part.name) | imported


def hash_importable_definition(root: str) -> str:
    """Return the hash of the code that `MODULE:NAME` reaches, as listed under `equivalent` in released_imports.json."""
    return hash_values(root, hash_reachable_definitions(ReachabilitySpec((root,))))


def _hash_imported_definitions(roots: list[str]) -> dict[str, str]:
    """Return hashes by name: the released ones if all `roots` are equivalent to them, so stored keys stay valid."""
    released_hashes: dict[str, str] = {}
    for root in roots:
        if (definitions := find_released_definition_hashes(hash_importable_definition(root))) is None:
            return hash_reachable_definitions(ReachabilitySpec(tuple(roots)))
        released_hashes |= definitions
    return released_hashes


def create_parts_record(file: PartsFile | PartsRecord, selected_parts: Mapping[str, ComponentSpec]) -> PartsRecord:
    """Return a record that hashes only the network's plugins, so upgrades and edits of other parts keep it valid."""
    if isinstance(file, PartsRecord):
        return file
    network = {
        slot: _hash_effective_definitions(file, part.name)
        for slot, part in get_plugin_network_parts(selected_parts).items()
    }
    uses = tuple(
        (slot, tuple(option for option, _ in part.options)) for slot, part in selected_parts.items() if part.parts_file
    )
    return PartsRecord(PurePath(file.path).name, hash_values(network), uses)


def matches_parts_record(record: PartsRecord, file: PartsFile, selected_parts: Mapping[str, ComponentSpec]) -> bool:
    """Whether `file` defines the recorded network. `selected_parts` holds its parts as found in `file`."""
    accepted = {record.hash, *record.equivalent_hashes}
    return (
        create_parts_record(file, selected_parts).hash in accepted
        or _compute_legacy_parts_hash(file, selected_parts) in accepted
    )


def get_plugin_network_parts(selected_parts: Mapping[str, ComponentSpec]) -> dict[str, ComponentSpec]:
    return {slot: part for slot, part in selected_parts.items() if part.parts_file and slot in NETWORK_SLOTS}


@functools.cache
def _hash_effective_definitions(file: PartsFile, part_name: str) -> dict[str, str]:
    """Return a hash per definition that can affect `part_name`, so that a run can report which one was edited."""
    definitions: dict[str, list[ast.stmt]] = {}
    top_level: list[ast.stmt | str] = []
    for node in get_effective_code(file.source, part_name).statements:
        if isinstance(node, DefinitionNode):
            definitions.setdefault(node.name, []).append(node)
        top_level.append(node.name if isinstance(node, DefinitionNode) else node)
    entries = {**definitions, TOP_LEVEL_LABEL: top_level}
    return {name: hash_values(serialize_nodes(nodes))[:16] for name, nodes in entries.items()}


def _find_package_definitions(file: PartsFile, part_name: str) -> Iterator[Definition]:
    """Yield the mdfe definitions that the part references; for a module used as a value, all its definitions."""
    for dotted_name, _ in get_effective_code(file.source, part_name).find_imported_names():
        if not is_under_dotted_prefix(dotted_name, [PACKAGE]):
            continue
        symbol: Definition | str = PACKAGE
        for attribute in dotted_name.split(".")[1:]:
            symbol = resolve_dotted_name(f"{symbol}.{attribute}") if isinstance(symbol, str) else symbol
        if isinstance(symbol, Definition):
            yield symbol
        elif module := find_module(symbol):
            symbols = (lookup_symbol(module, name) for name in (*module.definitions, *get_released_aliases(symbol)))
            yield from (symbol for symbol in symbols if isinstance(symbol, Definition))


def _compute_legacy_parts_hash(file: PartsFile, selected_parts: Mapping[str, ComponentSpec]) -> str | None:
    """Return the hash that 0.2.0 stored in models, by reachability; None for a file that 0.2.0 could not hash."""
    file.parse_module()
    parts = get_plugin_network_parts(selected_parts)
    specs = {
        slot: ReachabilitySpec((f"{part.module}:{part.name}",), boundary_module=part.module)
        for slot, part in parts.items()
    }
    try:
        return hash_values({slot: hash_reachable_definitions(spec) for slot, spec in specs.items()})
    except RecursionError:
        return None
