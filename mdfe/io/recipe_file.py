"""Parsing of recipe values from YAML files and `--set KEY=VALUE`."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_origin

from mdfe.components.coercion import coerce_value
from mdfe.components.plugins import PartsFile
from mdfe.components.slots import SLOTS, is_option_key
from mdfe.errors import InputError, format_suggestion, prefix_errors
from mdfe.io.yaml_file import parse_yaml, read_yaml
from mdfe.recipe import RECIPE_FIELDS, validate_recipe_value

PARTS_KEY = "parts"


def normalize_keys(mapping: Mapping[Any, Any], valid_keys: Iterable[str]) -> dict[str, Any]:
    """Return `mapping` with canonical key spellings. Raise `InputError` for an unknown or duplicate key."""
    valid_keys = list(valid_keys)
    normalized = {}
    for raw_key, value in mapping.items():
        name, dot, option = str(raw_key).strip().replace("-", "_").partition(".")
        key = name.lower() + dot + option
        key = {"α": "alpha", "β": "beta", "γ": "gamma"}.get(key, key)
        if key not in valid_keys and not (is_option_key(key) and name.lower() in valid_keys):
            raise InputError(f"{raw_key}: unknown key; {format_suggestion(key, valid_keys)}")
        if key in normalized:
            raise InputError(f"{raw_key}: duplicate key; keep one")
        normalized[key] = value
    return normalized


def parse_recipe_values(
    mapping: Mapping[Any, Any], base_directory: Path, parts: PartsFile | None = None
) -> dict[str, Any]:
    """Return typed, validated recipe values. A `pretrained` path is resolved against `base_directory`."""
    return {
        key: parse_recipe_value(key, value, base_directory, parts)
        for key, value in normalize_keys(mapping, RECIPE_FIELDS).items()
    }


def parse_recipe_value(key: str, value: Any, base_directory: Path, parts: PartsFile | None = None) -> Any:
    """Convert the notations that users may write, then delegate to `validate_recipe_value`."""
    if key == "pretrained" and isinstance(value, str):
        if value.lower() in ("yes", "no", "true", "false"):
            return coerce_value(key, bool, value)
        path = _resolve_path(value, base_directory)
        return str((path / "model.safetensors" if path.is_dir() else path).resolve())
    if (
        key in RECIPE_FIELDS
        and get_origin(RECIPE_FIELDS[key].type) is tuple
        and not isinstance(value, list | tuple | None)
    ):
        value = [] if str(value).lower() == "none" else str(value).replace(",", " ").split()
    return validate_recipe_value(key, value, parts)


def read_parts_file(value: Any, base_directory: Path) -> PartsFile | None:
    return None if value is None else PartsFile.read(_resolve_path(coerce_value(PARTS_KEY, str, value), base_directory))


def _resolve_path(text: str, base_directory: Path) -> Path:
    return base_directory / Path(text.replace("\\", "/")).expanduser()


def parse_settings(settings: Iterable[str]) -> dict[str, Any]:
    """Parse `--set KEY=VALUE` options. A later one overrides an earlier one."""
    values: dict[str, Any] = {}
    for setting in settings:
        key, separator, text = setting.partition("=")
        if not separator:
            raise InputError(f"--set {setting}: expected KEY=VALUE")
        with prefix_errors("--set "):
            [(key, value)] = normalize_keys({key: parse_yaml(text)}, [*RECIPE_FIELDS, PARTS_KEY]).items()
            if key == PARTS_KEY:
                values[key] = read_parts_file(value, Path.cwd())
            elif key in SLOTS or is_option_key(key):  # `Recipe` validates these, with the parts file.
                values[key] = _require_scalar(key, value)
            else:
                values[key] = parse_recipe_value(key, value, Path.cwd())
    return values


def _require_scalar(key: str, value: Any) -> Any:
    if isinstance(value, list | dict | None):
        raise InputError(f"{key}: give one value, not {value}")
    return value


def read_recipe(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a recipe file's values, and the provenance that `search.export` wrote into it."""
    document = read_yaml(path)
    provenance = document.pop("provenance", None) or {}
    with prefix_errors(f"{path}: "):
        if "vary" in document or "rows" in document:
            raise InputError("this is a space; run it with search.run, then get a recipe from search.export")
        if not isinstance(provenance, dict):
            raise InputError("provenance: expected the mapping that search.export wrote")
        values = normalize_keys(document, [*RECIPE_FIELDS, PARTS_KEY])
        parts = read_parts_file(values.pop(PARTS_KEY, None), path.parent)
        return parse_recipe_values(values, path.parent, parts) | ({PARTS_KEY: parts} if parts else {}), provenance
