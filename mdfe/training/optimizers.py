"""The fused optimizers with their parameter groups, gradient clipping, learning rates and checkpoint state."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from mdfe.errors import InputError

# As in timm, each group has "params", and "lr_scale": its learning rate as a multiple of the scheduled one.
ParameterGroups = list[dict[str, Any]]
SERIALIZED_STATE_NAME = "optimizer"  # In a checkpoint, the bytes of a plugin optimizer's `state_dict`.
# timm's layers of a ResNet: the stem, and each block. With `branches`, a block of conv5 is layer4.BRANCH.BLOCK.
_RESNET_GROUP_MATCHER = {
    "stem": r"^(?:conv1|bn1)\.",
    "blocks": [(r"^layer(4)\.\d+\.(\d+)", None), (r"^layer(\d+)\.(\d+)", None)],
}


def create_adam(groups: ParameterGroups, *, weight_decay: float) -> Optimizer:
    return _initialize_adam_moments(Adam(groups, weight_decay=weight_decay, fused=True))


def create_adamw(groups: ParameterGroups, *, weight_decay: float) -> Optimizer:
    return _initialize_adam_moments(AdamW(groups, weight_decay=weight_decay, fused=True))


def create_sgd(groups: ParameterGroups, *, weight_decay: float, momentum: float = 0.9) -> Optimizer:
    optimizer = SGD(groups, momentum=momentum, weight_decay=weight_decay, fused=True)
    for parameter in list_parameters(optimizer) if momentum else ():
        optimizer.state[parameter] = {"momentum_buffer": torch.zeros_like(parameter)}
    return optimizer


def _initialize_adam_moments(optimizer: Optimizer) -> Optimizer:
    """Allocate the state before the first step, so that every checkpoint has the same tensors."""
    for parameter in list_parameters(optimizer):
        moments = {"exp_avg": torch.zeros_like(parameter), "exp_avg_sq": torch.zeros_like(parameter)}
        optimizer.state[parameter] = {"step": parameter.new_zeros(()), **moments}
    return optimizer


def list_parameters(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class FusedOptimizerAdapter:
    """Keeps a built-in optimizer's learning rates and state in fixed tensors, so that its step can be captured."""

    def __init__(
        self,
        create_optimizer: Callable[[ParameterGroups], Optimizer],
        groups: ParameterGroups,
        parameters: Mapping[str, nn.Parameter],
    ) -> None:
        self.optimizer, self._parameters = create_optimizer(groups), parameters
        device = groups[0]["params"][0].device
        # The fused CUDA optimizers require float32. On a CPU, float64 gives the same update as a Python number.
        dtype = torch.float32 if device.type == "cuda" else torch.float64
        self._lr_scales = torch.tensor([group["lr_scale"] for group in groups], dtype=dtype, device=device)
        self._learning_rates = torch.zeros_like(self._lr_scales)
        for group, learning_rate in zip(self.optimizer.param_groups, self._learning_rates, strict=True):
            group["lr"] = learning_rate  # A view.

    def set_learning_rate(self, learning_rate: float) -> None:
        torch.mul(self._lr_scales, learning_rate, out=self._learning_rates)

    def get_state(self) -> dict[str, Tensor]:
        return {
            f"optimizer.{name}.{key}": tensor
            for name, parameter in self._parameters.items()
            for key, tensor in self.optimizer.state[parameter].items()
        }

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in self.get_state().items():
            tensor.copy_(state[name])


def group_parameters_by_lr_scale(
    parameters: Iterable[nn.Parameter], backbone: nn.Module, *, backbone_lr_scale: float, layer_decay: float
) -> ParameterGroups:
    """Return groups with `lr_scale` = `backbone_lr_scale` · `layer_decay` ^ (layers from the last); 1 for the head."""
    layer_scales = dict.fromkeys(backbone.parameters(), 1.0)
    if layer_decay != 1:
        layer_scales |= _compute_layerwise_lr_scales(backbone, layer_decay)
    parameters_by_scale = defaultdict(list)
    for parameter in parameters:
        lr_scale = backbone_lr_scale * layer_scales[parameter] if parameter in layer_scales else 1.0
        parameters_by_scale[lr_scale].append(parameter)
    return [{"params": members, "lr_scale": lr_scale} for lr_scale, members in parameters_by_scale.items()]


def _compute_layerwise_lr_scales(backbone: nn.Module, layer_decay: float) -> dict[nn.Parameter, float]:
    """Layer-wise learning rate decay (Bao et al., BEiT, ICLR 2022), with timm's assignment of parameters to layers."""
    from timm.optim import param_groups_layer_decay  # Only this option needs timm.

    model: Any = backbone
    if not hasattr(backbone, "group_matcher"):
        # Without a matcher, timm makes a layer of every 12 tensors outside the classifier, which a backbone lacks.
        model = SimpleNamespace(named_parameters=backbone.named_parameters, pretrained_cfg={"classifier": "."})
        if all(hasattr(backbone, name) for name in ("conv1", "bn1", "layer1", "layer4")):
            model.group_matcher = lambda coarse: _RESNET_GROUP_MATCHER
    groups = param_groups_layer_decay(model, layer_decay=layer_decay)
    scales = {parameter: group["lr_scale"] for group in groups for parameter in group["params"]}
    if len(set(scales.values())) < 2:
        raise InputError(
            f"layer_decay: {layer_decay} has no effect, because timm finds only one trainable layer in the backbone; "
            "set it to 1, or define timm's `group_matcher` method in the backbone"
        )
    return scales


def clip_gradients(optimizer: Optimizer, scaler: torch.amp.GradScaler, *, grad_clip: float) -> None:
    """Limit the L2 norm of all gradients together, after undoing float16's loss scaling."""
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(list_parameters(optimizer), grad_clip)
