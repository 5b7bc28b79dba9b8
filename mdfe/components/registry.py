"""The registry of built-in components. Each is imported only when it is built, so planning does not import torch."""

import functools
import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mdfe.components.plugins import PartsFile, PartsRecord


@dataclass(frozen=True)
class ComponentSpec:
    """A class or function, and the recipe keys that are passed to it as keyword arguments. No other key affects it.

    Its other keyword-only parameters are its options, which a recipe sets as `SLOT.OPTION`.
    """

    module: str
    name: str
    recipe_keys: tuple[str, ...] = ()
    option_ranges: tuple[tuple[str, float, float], ...] = ()  # (option, minimum, maximum)
    takes_channels: bool = False  # For a pooling whose constructor takes the channel count.
    options: tuple[tuple[str, Any], ...] = ()  # (option, value), filled in when a recipe selects it.
    parts_file: "PartsFile | PartsRecord | None" = None  # Set for a plugin, None for a built-in.
    # Parameters that a plugin declares and gets by name, such as `cameras`: when it is built, and in each step.
    constructor_inputs: tuple[str, ...] = ()
    call_inputs: tuple[str, ...] = ()

    def bind_options(self, recipe: object, inputs: Mapping[str, Any] | None = None) -> functools.partial[Any]:
        """`inputs` must have a value for each of `constructor_inputs`."""
        module = self.parts_file.load_module() if self.parts_file else importlib.import_module(self.module)
        recipe_values = {key: getattr(recipe, key) for key in self.recipe_keys}
        input_values = {name: (inputs or {})[name] for name in self.constructor_inputs}
        return functools.partial(getattr(module, self.name), **recipe_values, **input_values, **dict(self.options))

    def __call__(self, recipe: object, *arguments: object) -> Any:
        return self.bind_options(recipe)(*arguments)

    def create_callable(self, recipe: object, inputs: Mapping[str, Any] | None = None) -> Callable[..., Any]:
        """Instantiate a class, or bind a function, for the slots that accept both."""
        bound = self.bind_options(recipe, inputs)
        return bound() if isinstance(bound.func, type) else bound


# Each is built with the channel count, and maps [B, C, H, W] to the same shape.
ATTENTION = {
    "nla": ComponentSpec("mdfe.models.non_local", "NonLocal", ("r", "nla_softmax")),
    "sam": ComponentSpec("mdfe.models.cbam", "build_spatial_attention"),
    "cam": ComponentSpec("mdfe.models.cbam", "build_channel_attention"),
    "cbam": ComponentSpec("mdfe.models.cbam", "build_cbam"),
}

POOLING = {
    "avg": ComponentSpec("mdfe.models.average", "AveragePool"),
    "gem": ComponentSpec("mdfe.models.gem", "GeneralisedMean"),
    "cls": ComponentSpec("mdfe.models.class_token", "ClassToken"),
}

_SMOOTHING_KEYS = ("label_smoothing",)
_MARGIN_RANGES = (("scale", 1, 1024), ("margin", 0, 1))

IDENTITY_LOSSES = {
    "softmax": ComponentSpec("mdfe.losses.softmax", "Softmax", _SMOOTHING_KEYS),
    "circle": ComponentSpec("mdfe.losses.cosine", "CircleSoftmax", _SMOOTHING_KEYS, _MARGIN_RANGES),
    "arcface": ComponentSpec("mdfe.losses.cosine", "ArcFace", _SMOOTHING_KEYS, _MARGIN_RANGES),
}

METRIC_LOSSES = {
    "wrt": ComponentSpec("mdfe.losses.wrt", "wrt_loss"),
    "triplet": ComponentSpec("mdfe.losses.triplet", "triplet_loss", ("margin",)),
    "soft_triplet": ComponentSpec("mdfe.losses.triplet", "soft_triplet_loss"),
}

_JITTER_RANGES = tuple((option, 0, 1) for option in ("chance", "brightness", "contrast", "saturation"))

AUGMENTATIONS = {
    "jitter": ComponentSpec("mdfe.training.transforms", "apply_colour_jitter", option_ranges=_JITTER_RANGES),
    "autoaugment": ComponentSpec("mdfe.training.transforms", "apply_autoaugment", option_ranges=(("chance", 0, 1),)),
}

CENTRE_LOSS = ComponentSpec("mdfe.losses.centre", "CentreLoss")
FREEZING = ComponentSpec("mdfe.training.trainer", "freeze_backbone")
BRANCHES = ComponentSpec("mdfe.models.branches", "add_branches", ("branches", "input_size"))
DROP_PATH = ComponentSpec("mdfe.models.drop_path", "add_drop_path", ("drop_path",))
PROJECTION = ComponentSpec("mdfe.models.projection", "Projection", ("embedding_dim", "branches"))
BRANCH_LOSSES = ComponentSpec("mdfe.losses.branches", "BranchObjective")

TIMM_PREFIX = "timm/"
_TIMM_KEYS = ("backbone", "last_stride", "input_size", "timm_legacy")
TIMM_BACKBONE = ComponentSpec("mdfe.models.timm_backbone", "build_timm_backbone", (*_TIMM_KEYS, "drop_path"))
# Fingerprinting calls these through the registry, so that planning imports torch only for a timm or plugin backbone.
TIMM_WEIGHTS_NAME = ComponentSpec("mdfe.models.timm_backbone", "resolve_weights_name", ("backbone",))
TIMM_CORRECTIONS = ComponentSpec("mdfe.models.timm_backbone", "describe_changes_from_legacy_network", _TIMM_KEYS)
PLUGIN_WEIGHTS_NAME = ComponentSpec("mdfe.components.plugin_weights", "identify_plugin_weights")
OWN_BACKBONE = ComponentSpec("mdfe.models.tracing", "trace_backbone", ("input_size",))

_OPTIMIZERS_MODULE = "mdfe.training.optimizers"
OPTIMIZERS = {
    "adam": ComponentSpec(_OPTIMIZERS_MODULE, "create_adam", ("weight_decay",)),
    "adamw": ComponentSpec(_OPTIMIZERS_MODULE, "create_adamw", ("weight_decay",)),
    "sgd": ComponentSpec(_OPTIMIZERS_MODULE, "create_sgd", ("weight_decay",), (("momentum", 0, 1),)),
}
PARAMETER_GROUPS = ComponentSpec(
    _OPTIMIZERS_MODULE, "group_parameters_by_lr_scale", ("backbone_lr_scale", "layer_decay")
)
GRADIENT_CLIPPING = ComponentSpec(_OPTIMIZERS_MODULE, "clip_gradients", ("grad_clip",))
WEIGHT_AVERAGE = ComponentSpec("mdfe.training.ema", "WeightAverage", ("ema_decay",))

BATCH_SAMPLERS = {"pk": ComponentSpec("mdfe.training.sampler", "IdentitySampler")}  # Hashed as part of the trainer.

_ADAPTERS_MODULE = "mdfe.training.plugin_adapters"
OPTIMIZER_ADAPTER = ComponentSpec(_ADAPTERS_MODULE, "PluginOptimizerAdapter", ("weight_decay",))
SAMPLER_ADAPTER = ComponentSpec(_ADAPTERS_MODULE, "PluginSamplerAdapter", ("batch_size", "instances"))
TRAINING_METADATA = ComponentSpec(_ADAPTERS_MODULE, "TrainingMetadata")

# Only the entries that a recipe uses are hashed, so adding a component keeps every stored result valid.
REGISTRY_TABLES = (
    *("BACKBONES", "ATTENTION", "POOLING", "IDENTITY_LOSSES", "METRIC_LOSSES", "AUGMENTATIONS", "OPTIMIZERS"),
    *("CENTRE_LOSS", "FREEZING", "BRANCHES", "BRANCH_LOSSES", "TIMM_BACKBONE", "OWN_BACKBONE"),
    *("DROP_PATH", "PROJECTION"),
    *("PARAMETER_GROUPS", "GRADIENT_CLIPPING", "WEIGHT_AVERAGE"),
    *("BATCH_SAMPLERS", "OPTIMIZER_ADAPTER", "SAMPLER_ADAPTER", "TRAINING_METADATA"),
)


@dataclass(frozen=True, kw_only=True)
class BackboneEntry:
    """A feature extractor with its ImageNet weights (a hub name or a URL) and the normalisation they expect."""

    component: ComponentSpec
    weights: str
    classifier: str  # The ImageNet head's name in the weights, which is not loaded.
    parameter_count: float  # With `channels`, for estimating the size of a checkpoint.
    channels: int
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)
    min_image_size: int = 16
    positions: tuple[str, ...] = ()
    is_traced: bool = False  # Its channels, positions and normalisation are inferred by tracing.


RESNET_BLOCKS = (3, 4, 6, 3)
_RESNET_POSITIONS = tuple(
    f"conv{stage}_{block + 1}" for stage, blocks in enumerate(RESNET_BLOCKS, 2) for block in range(blocks)
)
_CNN_BACKBONES_MODULE = "mdfe.models.cnn_backbones"
_INCEPTION_NORMALIZATION = (0.5, 0.5, 0.5)

BACKBONES = {
    "resnet50": BackboneEntry(
        component=ComponentSpec("mdfe.models.resnet", "build_resnet50", ("width", "last_stride")),
        weights="timm/resnet50.tv_in1k",
        classifier="fc",
        parameter_count=23.6e6,
        channels=2048,
        positions=_RESNET_POSITIONS,
    ),
    "resnet50_ibn_a": BackboneEntry(
        component=ComponentSpec("mdfe.models.ibn", "build_resnet50_ibn_a", ("width", "last_stride")),
        weights="https://github.com/XingangPan/IBN-Net/releases/download/v1.0/resnet50_ibn_a-d9d0bb7b.pth",
        classifier="fc",
        parameter_count=23.6e6,
        channels=2048,
        min_image_size=32,
        positions=_RESNET_POSITIONS,
    ),
    "squeezenet1_1": BackboneEntry(
        component=ComponentSpec(_CNN_BACKBONES_MODULE, "build_squeezenet"),
        weights="https://download.pytorch.org/models/squeezenet1_1-b8a52dc0.pth",
        classifier="classifier",
        parameter_count=0.8e6,
        channels=512,
        min_image_size=32,
    ),
    "mobilenet_v2": BackboneEntry(
        component=ComponentSpec(_CNN_BACKBONES_MODULE, "build_mobilenet"),
        weights="timm/mobilenetv2_100.ra_in1k",
        classifier="classifier",
        parameter_count=2.3e6,
        channels=1280,
    ),
    "shufflenet_v2": BackboneEntry(
        component=ComponentSpec(_CNN_BACKBONES_MODULE, "build_shufflenet"),
        weights="https://download.pytorch.org/models/shufflenetv2_x1-5666bf0f80.pth",
        classifier="fc",
        parameter_count=1.3e6,
        channels=1024,
    ),
    "xception": BackboneEntry(
        component=ComponentSpec(_CNN_BACKBONES_MODULE, "build_xception"),
        weights="https://github.com/rwightman/pytorch-image-models/releases/download/v0.1-cadene/xception-43020ad28.pth",
        classifier="fc",
        parameter_count=20.9e6,
        channels=2048,
        mean=_INCEPTION_NORMALIZATION,
        std=_INCEPTION_NORMALIZATION,
        min_image_size=32,
    ),
    "inception_v4": BackboneEntry(
        component=ComponentSpec(_CNN_BACKBONES_MODULE, "build_inception"),
        weights="timm/inception_v4.tf_in1k",
        classifier="last_linear",
        parameter_count=41.2e6,
        channels=1536,
        mean=_INCEPTION_NORMALIZATION,
        std=_INCEPTION_NORMALIZATION,
        min_image_size=75,
    ),
    "densenet169": BackboneEntry(
        component=ComponentSpec(_CNN_BACKBONES_MODULE, "build_densenet"),
        weights="timm/densenet169.tv_in1k",
        classifier="classifier",
        parameter_count=12.5e6,
        channels=1664,
        min_image_size=32,
    ),
}


def create_traced_backbone_entry(name: str, component: ComponentSpec) -> BackboneEntry:
    """For a timm or plugin backbone. Its size is unknown until it is built."""
    weights = name if name.startswith(TIMM_PREFIX) else ""
    return BackboneEntry(
        component=component, weights=weights, classifier="", parameter_count=0, channels=0, is_traced=True
    )
