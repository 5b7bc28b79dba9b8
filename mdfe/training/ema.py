"""Exponential moving average of the weights (Polyak averaging), updated after every step."""

import copy

import torch
from torch import Tensor, nn


class WeightAverage:
    """`network` is a copy of the trained network that starts at its initial weights.

    Parameters and floating-point buffers, such as batch statistics, are averaged. Other buffers are copied.
    """

    def __init__(self, online_network: nn.Module, *, ema_decay: float) -> None:
        self.network = copy.deepcopy(online_network).requires_grad_(False)
        self._online_weight = 1 - ema_decay
        self._averaged: list[Tensor] = [parameter.detach() for parameter in self.network.parameters()]
        self._copied: list[Tensor] = []
        self._online_parameters = [parameter.detach() for parameter in online_network.parameters()]
        # By owner and name, because a user's module may assign a new tensor to its buffer in each step.
        self._averaged_sources: list[tuple[nn.Module, str]] = []
        self._copied_sources: list[tuple[nn.Module, str]] = []
        persistent_names = self.network.state_dict().keys()
        for name, buffer in self.network.named_buffers():
            if name in persistent_names:
                owner_name, _, attribute = name.rpartition(".")
                is_averaged = buffer.is_floating_point()
                (self._averaged if is_averaged else self._copied).append(buffer)
                sources = self._averaged_sources if is_averaged else self._copied_sources
                sources.append((online_network.get_submodule(owner_name), attribute))

    @torch.no_grad()
    def update_average(self) -> None:
        """average ← ema_decay · average + (1 − ema_decay) · online, with no host synchronisation."""
        online_buffers = [getattr(*source) for source in self._averaged_sources]
        torch._foreach_lerp_(self._averaged, self._online_parameters + online_buffers, self._online_weight)
        if self._copied:
            torch._foreach_copy_(self._copied, [getattr(*source) for source in self._copied_sources])
