"""The schema of a space file, validated by pydantic."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    InstanceOf,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
    with_config,
)

from mdfe.components.plugins import PartsFile
from mdfe.datasets import DEFAULT_VALIDATION_FRACTION
from mdfe.errors import InputError, format_suggestion, prefix_errors
from mdfe.io.recipe_file import PARTS_KEY, normalize_keys, parse_recipe_value, parse_recipe_values, read_parts_file
from mdfe.io.yaml_file import read_yaml
from mdfe.recipe import RECIPE_FIELDS, Recipe, validate_recipe_value
from reports.schema import (
    DEFAULT_MAX_SEEDS,
    DEFAULT_TOLERANCE,
    MAX_AUTO_SEEDS,
    METRICS,
    MIN_VERDICT_SEEDS,
    CostName,
    Provenance,
    TableOptions,
    parse_table_options,
)
from search.space.distributions import MAX_TRIALS, SEED_KEY_MESSAGE, Dimension, DimensionParser, list_recipe_keys
from search.space.parameters import Params, parse_enqueued_params

DESIGNS = ("grid", "one_at_a_time", "cumulative", "leave_one_out", "rows", "optimize")
SAMPLERS = ("tpe", "qmc", "random", "gp")
COSTS = get_args(CostName)
MAX_NAME_LENGTH = 200
MAX_ENQUEUED_RECIPES = 1000
AUTO = "auto"


def _create_choice_validator(choices: Collection[str]) -> Callable[[str], str]:
    """Return a validator that maps text to one of `choices`, ignoring letter case and punctuation."""

    def normalize_text(text: str) -> str:
        return "".join(filter(str.isalnum, text.lower())).replace("optimise", "optimize")

    def validate_choice(text: str) -> str:
        if choice := {normalize_text(choice): choice for choice in choices}.get(normalize_text(text)):
            return choice
        raise ValueError(f"'{text}' is not known; {format_suggestion(text, choices)}")

    return validate_choice


def _parse_choice(key: str, value: Any, choices: Collection[str]) -> str:
    """For the keys that the validation of others depends on."""
    try:
        return _create_choice_validator(choices)(str(value))
    except ValueError as error:
        raise InputError(f"{key}: {error}") from None


def _validate_input_as(file_type: Any) -> GetPydanticSchema:
    """Validate a field as `file_type`, its type in the file, before a validator converts it to the annotated type."""
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(file_type))


def _normalize_section(document: Mapping[Any, Any], valid_keys: Collection[str]) -> dict[str, Any]:
    """An empty value counts as an absent key."""
    return {key: value for key, value in normalize_keys(document, valid_keys).items() if value is not None}


def _is_auto_seeds(seeds: Any) -> bool:
    return isinstance(seeds, dict) or str(seeds).strip().lower() == AUTO


@dataclass(frozen=True)
class _LoadContext:
    """The inputs of validation that are not in the file."""

    path: Path
    parts: PartsFile | None
    settings: dict[str, Any]
    seed_override: int | str | None
    design: str

    @property
    def is_open_search(self) -> bool:
        return self.design == "optimize"

    @property
    def base_directory(self) -> Path:
        return self.path.resolve().parent

    def create_parser(self) -> DimensionParser:
        return DimensionParser(self.base_directory, self.parts, allows_ranges=self.is_open_search)

    def parse_recipe_values(self, document: Mapping[Any, Any]) -> dict[str, Any]:
        return parse_recipe_values(document, self.base_directory, self.parts)


def _get_context(info: ValidationInfo) -> _LoadContext:
    assert isinstance(info.context, _LoadContext), "a Space is validated only through load_space"
    return info.context


def _resolve_seeds(file_value: Any, override: int | str | None) -> dict[str, Any]:
    """Return the fields `seeds` and, for `auto`, `max_seeds`. `--seeds auto` keeps the file's `{auto: N}`."""
    seeds = file_value if not override or (_is_auto_seeds(override) and _is_auto_seeds(file_value)) else override
    if not _is_auto_seeds(seeds):
        return {"seeds": seeds}
    with prefix_errors("seeds."):
        maximum = _validate_document(TypeAdapter(_AutoSeeds), seeds if isinstance(seeds, dict) else {}).auto
    return {"seeds": MIN_VERDICT_SEEDS, "max_seeds": maximum}


class _CaseInsensitiveSection(BaseModel, frozen=True, coerce_numbers_to_str=True):
    """A mapping in the file, whose keys may be in any letter case."""

    derived_fields: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _normalize_document(cls, document: Any, info: ValidationInfo) -> Any:
        if not isinstance(document, Mapping):
            return document
        values = _normalize_section(document, [key for key in cls.model_fields if key not in cls.derived_fields])
        return cls._derive_fields(values, info)

    @classmethod
    def _derive_fields(cls, values: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        return values


class Budget(_CaseInsensitiveSection, frozen=True):
    trials: int | None = Field(default=None, gt=0, le=MAX_TRIALS)
    epochs: int | None = Field(default=None, gt=0)
    gpu_hours: float | None = Field(default=None, gt=0, allow_inf_nan=False)


class ConfirmationSettings(_CaseInsensitiveSection, frozen=True):
    derived_fields = ("max_seeds",)

    top: int = Field(default=3, ge=0, le=100)
    seeds: int = Field(default=MIN_VERDICT_SEEDS, gt=0, le=MAX_AUTO_SEEDS)
    max_seeds: int | None = None  # Set with `seeds: auto`; `seeds` is then the initial count.

    @classmethod
    def _derive_fields(cls, values: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        override = info.context.seed_override if info.context and info.context.is_open_search else None
        return values | _resolve_seeds(values.get("seeds", MIN_VERDICT_SEEDS), override)


class _AutoSeeds(_CaseInsensitiveSection, frozen=True):
    auto: int = Field(default=DEFAULT_MAX_SEEDS, ge=MIN_VERDICT_SEEDS, le=MAX_AUTO_SEEDS)


class _TableSection(_CaseInsensitiveSection, frozen=True):
    columns: list[str] | str = ""
    caption: str = ""
    latex_caption: str = ""
    label: str = ""


def _parse_changes(document: dict[Any, Any] | None, info: ValidationInfo) -> dict[str, Any]:
    changes = _get_context(info).parse_recipe_values(document or {})
    if "seed" in changes:
        raise InputError(SEED_KEY_MESSAGE)
    return changes


def _parse_enqueued_params(document: dict[Any, Any], info: ValidationInfo) -> Params:
    return parse_enqueued_params(document, info.data.get("vary", {}), _get_context(info).create_parser())


_Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH, pattern=r"^[^\x00-\x1f]*$")]
_RowName = Annotated[str, BeforeValidator(str), Field(min_length=1, max_length=MAX_NAME_LENGTH)]
_Metric = Annotated[str, AfterValidator(_create_choice_validator(METRICS))]
_Cost = Annotated[str, AfterValidator(_create_choice_validator(COSTS))]
_Changes = Annotated[dict[str, Any], _validate_input_as(dict[Any, Any] | None), AfterValidator(_parse_changes)]
_EnqueuedParams = Annotated[Params, _validate_input_as(dict[Any, Any]), AfterValidator(_parse_enqueued_params)]
_DERIVED = {"derived": True}  # Marks a field of `Space` that is no key of the file.


@with_config(ConfigDict(coerce_numbers_to_str=True))
@dataclass(frozen=True, kw_only=True)
class Space:
    """A validated space file, with the command line's overrides. Fields are validated in this order."""

    name: _Name
    design: str
    parts: InstanceOf[PartsFile] | None
    base: Annotated[dict[str, Any], _validate_input_as(dict[Any, Any])] = field(default_factory=dict)
    # Changes to `base`, or a row's name.
    reference: Annotated[dict[str, Any] | str, _validate_input_as(Any)] = field(default_factory=dict)
    vary: Annotated[dict[str, Dimension], _validate_input_as(dict[Any, Any])] = field(default_factory=dict)
    rows: dict[_RowName, _Changes] = field(default_factory=dict)
    seeds: Annotated[tuple[int, ...], _validate_input_as(Any)]  # Those that every row starts with.
    objective: _Metric = "mAP"
    constraints: dict[_Cost, Annotated[float, Field(gt=0, allow_inf_nan=False)]] = field(default_factory=dict)
    split: Annotated[str, AfterValidator(_create_choice_validator(("validation", "test")))] = "validation"
    validation_fraction: Annotated[float, Field(gt=0, lt=1, allow_inf_nan=False)] = DEFAULT_VALIDATION_FRACTION
    budget: Budget = field(default_factory=Budget)
    confirm: ConfirmationSettings
    sampler: Annotated[str, AfterValidator(_create_choice_validator(SAMPLERS))] | None = None
    enqueue: Annotated[list[_EnqueuedParams], Field(max_length=MAX_ENQUEUED_RECIPES)] = field(default_factory=list)
    published: dict[_RowName, dict[_Metric, float]] = field(default_factory=dict)
    citation: str = ""
    tolerance: Annotated[float, Field(ge=0, le=100, allow_inf_nan=False)] = DEFAULT_TOLERANCE
    table: Annotated[TableOptions, _validate_input_as(_TableSection)]

    path: Path = field(metadata=_DERIVED)
    source: str = field(repr=False, metadata=_DERIVED)  # The file's text.
    settings: dict[str, Any] = field(metadata=_DERIVED)  # From --set. They override `base` and the demo's overlay.
    max_seeds: int | None = field(default=None, metadata=_DERIVED)  # Per row, with `seeds: auto`.
    cost_objective: CostName | None = field(default=None, metadata=_DERIVED)  # The second entry of `objective`.
    confirm_is_default: bool = field(metadata=_DERIVED)
    provenance: Annotated[Provenance | None, _validate_input_as(None)] = field(
        default=None, metadata=_DERIVED
    )  # Set by a run.

    @property
    def varied_keys(self) -> list[str]:
        """The recipe keys that `vary` or `rows` set."""
        return list(dict.fromkeys([*list_recipe_keys(self.vary), *(key for row in self.rows.values() for key in row)]))

    @field_validator("base")
    @classmethod
    def _parse_base(cls, document: dict[Any, Any], info: ValidationInfo) -> dict[str, Any]:
        return _get_context(info).parse_recipe_values(document)

    @field_validator("reference")
    @classmethod
    def _parse_reference(cls, value: Any, info: ValidationInfo) -> dict[str, Any] | str:
        return _parse_changes(value, info) if isinstance(value, dict) else str(value)

    @field_validator("vary")
    @classmethod
    def _parse_vary(cls, document: dict[Any, Any], info: ValidationInfo) -> dict[str, Dimension]:
        return _get_context(info).create_parser().parse_vary(document)

    @field_validator("seeds")
    @classmethod
    def _list_seeds(cls, value: Any, info: ValidationInfo) -> tuple[int, ...]:
        if isinstance(value, list):
            try:
                seeds = tuple(parse_recipe_value("seed", seed, Path()) for seed in value)
            except InputError as error:
                raise ValueError(error) from None
            if not seeds or len(set(seeds)) < len(seeds):
                raise ValueError(f"{value} must list different seeds")
            return seeds
        if not str(value).isdecimal() or not 0 < int(value) <= MAX_TRIALS:
            raise ValueError(f"{value!r} is not a count from 1 to {MAX_TRIALS:,}, a list of seeds, or `auto`")
        first_seed = (info.data.get("base", {}) | _get_context(info).settings).get("seed", Recipe.seed)
        return tuple(range(first_seed, first_seed + int(value)))

    @field_validator("table")
    @classmethod
    def _parse_table(cls, section: _TableSection) -> TableOptions:
        return parse_table_options(**section.model_dump())

    @model_validator(mode="after")
    def _validate_design(self) -> Self:
        if self.split == "test" and self.validation_fraction != DEFAULT_VALIDATION_FRACTION:
            raise InputError("validation_fraction: `split: test` holds out no training identities; remove either key")
        if self.rows and self.vary:
            raise InputError("rows: give `rows` or `vary`, not both")
        if self.rows and self.design not in ("rows", "cumulative", "leave_one_out"):
            raise InputError(f"rows: the design {self.design} takes `vary`; for named rows write `design: rows`")
        if self.design == "rows" and not self.rows:
            raise InputError("rows: the design rows needs `rows`, a mapping of names to changes")
        if self.design != "optimize":
            search_keys = {"confirm": not self.confirm_is_default, "sampler": self.sampler, "enqueue": self.enqueue}
            if key := next((key for key, is_set in search_keys.items() if is_set), None):
                raise InputError(f"`{key}` belongs to `design: optimize`; the design {self.design} runs every row")
            if self.budget != Budget() and not self.max_seeds:
                raise InputError("`budget` needs `seeds: auto` or `design: optimize`; fixed seeds have a fixed cost")
        elif not self.vary:
            raise InputError("vary: the design optimize needs something to vary")
        elif self.budget == Budget():
            raise InputError("budget: the design optimize needs one of trials, epochs and gpu_hours")
        elif len(self.seeds) > 1:
            raise InputError("seeds: an open search uses one seed; more seeds go in `confirm: {seeds: N or auto}`")
        elif isinstance(self.reference, str):
            raise InputError("reference: an open search has no named rows; give the reference's changes to `base`")
        return self


_SPACE_ADAPTER = TypeAdapter(Space)
_FILE_KEYS = [space_field.name for space_field in fields(Space) if not space_field.metadata.get("derived")]


def load_space(
    path: Path, settings: Mapping[str, Any] | None = None, seeds: int | str | None = None, content: bytes | None = None
) -> Space:
    """`settings` are the values of --set, and `seeds` that of --seeds: a count, or "auto".

    `content` replaces the text of the file at `path`, which then need not exist.
    """
    document, settings = read_yaml(path, content), dict(settings or {})
    with prefix_errors(f"{path}: "):
        if misplaced_keys := [key for key in document if key in RECIPE_FIELDS and key != "seed"]:
            raise InputError(f"{misplaced_keys[0]}: a recipe key belongs under `base` or `vary`")
        values = _normalize_section(document, _FILE_KEYS)
        parts_path = _pop_parts_path(values)
        parts = settings.pop(PARTS_KEY, None) or read_parts_file(parts_path, path.resolve().parent)
        with prefix_errors("--set "):
            settings = {key: validate_recipe_value(key, value, parts) for key, value in settings.items()}
        design = _parse_choice("design", values.get("design") or ("rows" if values.get("rows") else "grid"), DESIGNS)
        context = _LoadContext(path, parts, settings, seeds, design)
        return _validate_document(_SPACE_ADAPTER, _add_derived_space_fields(values, context, content), context)


def _pop_parts_path(values: dict[str, Any]) -> Any:
    """`parts` may stand at the top of the file or in `base`."""
    top_level_path, base = values.pop(PARTS_KEY, None), values.get("base")
    base_path = base.pop(PARTS_KEY, None) if isinstance(base, dict) else None
    if top_level_path and base_path:
        raise InputError("parts: it is in `base` too; keep one")
    return top_level_path or base_path


def _add_derived_space_fields(values: dict[str, Any], context: _LoadContext, content: bytes | None) -> dict[str, Any]:
    """Add the derived fields of `Space`, and the defaults that depend on other keys."""
    name = values.get("name", context.path.stem)
    content = content or context.path.read_bytes()
    return {
        "confirm": {},
        "table": {},
        **values,
        # In an open search, --seeds sets `confirm.seeds` instead.
        **_resolve_seeds(values.get("seeds", 1), None if context.is_open_search else context.seed_override),
        **_split_objectives(values.get("objective")),
        "name": name.strip() if isinstance(name, str) else name,
        "design": context.design,
        "parts": context.parts,
        "path": context.path,
        "source": content.decode(json.detect_encoding(content)),
        "settings": context.settings,
        "confirm_is_default": "confirm" not in values,
    }


def _split_objectives(value: Any) -> dict[str, Any]:
    """Return the fields `objective` and `cost_objective` if `value` is a list of objectives, in either order."""
    if not isinstance(value, list):
        return {}
    names = [_parse_choice("objective", name, (*METRICS, *COSTS)) for name in value]
    scores, costs = [name for name in names if name in METRICS], [name for name in names if name in COSTS]
    if len(scores) != 1 or len(costs) > 1:
        raise InputError(f"objective: {names} must be one score and at most one cost, such as [mAP, flops]")
    return {"objective": scores[0], "cost_objective": costs[0] if costs else None}


def _validate_document[T](adapter: TypeAdapter[T], document: Any, context: _LoadContext | None = None) -> T:
    """Raise `InputError` for pydantic's first error, with the dotted path of its key."""
    try:
        return adapter.validate_python(document, context=context)
    except ValidationError as error:
        detail = error.errors()[0]
    keys = [str(key + 1) if isinstance(key, int) else key[:40] for key in detail["loc"] if key != "[key]"]
    location = ".".join(keys)
    if (cause := detail.get("ctx", {}).get("error")) is None:
        rule = detail["msg"].replace("Input should", "it should").partition(" or instance of")[0]
        cause = f"{detail['input']!r:.80} is impossible; {rule.replace('a valid dictionary', '`key: value` pairs')}"
    # The message of an InputError starts with its own key, which continues the path.
    separator = "." if isinstance(cause, InputError) else ": "
    raise InputError(f"{location}{separator}{cause}" if location else str(cause))
