"""timm's vision transformers as backbones: construction at the recipe's image size, and checkpoint conversion.

ViT (Dosovitskiy et al., ICLR 2021) with DeiT, DINOv2 and CLIP weights, EVA (Fang et al., CVPR 2023) and Swin (Liu et
al., ICCV 2021).
"""

import re
from collections.abc import Mapping
from typing import Any

import timm
import torch
from timm.models import eva, swin_transformer, swin_transformer_v2, vision_transformer
from torch import Tensor

from mdfe.components.registry import TIMM_PREFIX
from mdfe.datasets.geometry import ImageSize
from mdfe.errors import InputError
from mdfe.models.backbone import BackboneSpec, TokenLayout

TRANSFORMER_MODULES = ("vision_transformer", "deit", "eva", "swin_transformer", "swin_transformer_v2")
PATCH_WEIGHT = "patch_embed.proj.weight"
# Tensor names of ViT and DINOv2 in Hugging Face Transformers, which timm does not convert, and timm's names for them.
HUGGING_FACE_RENAMES = (
    (r"embeddings\.cls_token", "cls_token"),
    (r"embeddings\.position_embeddings", "pos_embed"),
    (r"embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^encoder\.layer", "blocks"),
    (r"attention\.attention", "attn"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"^layernorm", "norm"),
    (r"^classifier", "head"),
)


def is_transformer(backbone: str) -> bool:
    architecture = backbone.removeprefix(TIMM_PREFIX).partition(".")[0]
    return backbone.startswith(TIMM_PREFIX) and timm.models.is_model_in_modules(architecture, TRANSFORMER_MODULES)


def build_transformer(backbone: str, image_size: ImageSize, drop_path: float) -> BackboneSpec:
    """Build the model without its classifier. `Network` calls `forward_features`, its own pooling, and `fc_norm`."""
    try:
        model: Any = timm.create_model(
            backbone.removeprefix(TIMM_PREFIX), num_classes=0, img_size=image_size[:2], drop_path_rate=drop_path
        )
    except (AssertionError, RuntimeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(f"backbone: timm cannot build {backbone} at image_size {image_size}: {error}") from None
    if hasattr(model, "attn_pool"):
        model.attn_pool = None  # The recipe's pooling replaces it, so it would get no gradient.
    stride = model.feature_info[-1]["reduction"]
    layout = TokenLayout(
        stride=stride,
        grid_size=(image_size.height // stride, image_size.width // stride),
        prefix_count=getattr(model, "num_prefix_tokens", 0),
        has_class_token=getattr(model, "cls_token", None) is not None,
    )
    config = model.pretrained_cfg
    classifiers = (config["classifier"],) if isinstance(config["classifier"], str) else tuple(config["classifier"])
    mean, std = tuple(config["mean"]), tuple(config["std"])
    return BackboneSpec(model, model.num_features, {}, mean, std, classifiers, ignores_last_stride=True, tokens=layout)


def convert_checkpoint(stored: Mapping[str, Tensor], model: Any, wrapper_prefix: str) -> dict[str, Tensor]:
    """Convert each transformer in a flattened checkpoint, keeping its prefix.

    A transformer with timm's names is found by its patch embedding. Any other format is under `wrapper_prefix`.
    """
    prefixes = [name.removesuffix(PATCH_WEIGHT) for name in stored if f".{name}".endswith(f".{PATCH_WEIGHT}")]
    converted = dict(stored)
    for prefix in prefixes or [wrapper_prefix]:
        tensors = {
            name.removeprefix(prefix): converted.pop(name) for name in list(converted) if name.startswith(prefix)
        }
        converted |= {prefix + name: tensor for name, tensor in convert_state_dict(tensors, model).items()}
    return converted


def convert_state_dict(
    tensors: Mapping[str, Tensor], model: Any, source_size: ImageSize | None = None
) -> dict[str, Tensor]:
    """Convert to timm's tensor names, and resample the position embeddings to the image size of `model`.

    `source_size` is the image size that the tensors were trained at, by default that of timm's pretrained weights.
    """
    if source_size:  # timm infers the source grid from this attribute.
        model.pretrained_model_args = {"img_size": source_size[:2]}
    converted = _convert_hugging_face_names(tensors)
    converted = {name: x.float() if x.is_floating_point() else x for name, x in converted.items()}
    if isinstance(model, eva.Eva):
        return eva.checkpoint_filter_fn(converted, model)
    if isinstance(model, swin_transformer.SwinTransformer):
        return swin_transformer.checkpoint_filter_fn(converted, model)
    if isinstance(model, swin_transformer_v2.SwinTransformerV2):
        return swin_transformer_v2.checkpoint_filter_fn(converted, model)
    return vision_transformer.checkpoint_filter_fn(converted, model, **_get_checkpoint_filter_options(model))


def _get_checkpoint_filter_options(model: Any) -> dict[str, Any]:
    """Return the arguments with which timm's own entry point for this ViT calls `checkpoint_filter_fn`."""
    architecture = model.pretrained_cfg["architecture"]
    if "flexi" in architecture or "radio" in architecture:
        return {"interpolation": "bilinear", "antialias": False, "align_corners": "radio_v3" in architecture}
    return {"adapt_layer_scale": architecture.startswith("deit")}


def _convert_hugging_face_names(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename the tensors and fuse the query, key and value projections. Other formats are returned unchanged."""
    if not any(name.endswith("embeddings.patch_embeddings.projection.weight") for name in tensors):
        return dict(tensors)
    renamed = {}
    for name, tensor in tensors.items():
        name = re.sub(r"^(vit|dinov2)\.", "", name)
        for pattern, replacement in HUGGING_FACE_RENAMES:
            name = re.sub(pattern, replacement, name)
        if not name.startswith(("embeddings.mask_token", "pooler.")):  # Both serve pretraining only.
            renamed[name] = tensor
    for name in [name for name in renamed if ".attn.query." in name]:
        projections = [renamed.pop(name.replace("query", role)) for role in ("query", "key", "value")]
        renamed[name.replace("query", "qkv")] = torch.cat(projections)
    return renamed
