"""A parts file with optimizers, batch samplers and losses that take metadata, valid and invalid."""

import itertools
import random

import torch
from torch import nn
from torch.nn import functional


def rmsprop(parameters, *, alpha=0.9):
    return torch.optim.RMSprop(parameters, alpha=alpha, momentum=0.5)


def create_unfused_sgd(parameters, lr, weight_decay):
    return torch.optim.SGD(parameters, lr=lr, weight_decay=weight_decay, momentum=0.9)


class SignDescent(torch.optim.Optimizer):
    """Its state is created lazily, and has Python numbers per parameter and per group."""

    def __init__(self, params, *, lr=0.1, beta=0.9):
        super().__init__(params, {"lr": lr, "beta": beta, "step_count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["step_count"] += 1
            for parameter in group["params"]:
                if parameter.grad is not None:
                    state = self.state[parameter]
                    state["age"] = state.get("age", 0) + 1
                    state.setdefault("mean", torch.zeros_like(parameter)).lerp_(parameter.grad, 1 - group["beta"])
                    parameter -= group["lr"] * state["mean"].sign() / (state["age"] + group["step_count"])


class CountingOptimizer(torch.optim.SGD):
    def step(self):
        self.step_count = getattr(self, "step_count", 0) + 1
        super().step()


class FixedRateOptimizer(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            group["lr"] = 0.1
        super().step()


def create_merging_optimizer(parameters):
    return torch.optim.SGD([parameter for group in parameters for parameter in group["params"]])


def create_no_optimizer(parameters):
    return parameters


def single_camera_batches(labels, batch_size, instances, cameras):
    for camera in cameras.unique():
        (indices,) = torch.where(cameras == camera)
        yield indices[torch.randperm(len(indices))[:batch_size]]
    cameras.zero_()  # It is a copy.


class EndlessSampler:
    def __init__(self, labels, batch_size, instances):
        self.image_count, self.batch_size = len(labels), batch_size

    def __iter__(self):
        return (torch.randint(self.image_count, (self.batch_size,)).tolist() for _ in itertools.count())


def sample_unseeded(labels, batch_size, instances):
    return [random.sample(range(len(labels)), batch_size)]


def sample_ragged_batches(labels, batch_size, instances):
    return torch.arange(batch_size + 1).split(batch_size)


def sample_negative_indices(labels, batch_size, instances):
    return [[-1] * batch_size]


def sample_no_batches(labels, batch_size, instances):
    return []


class RecordingLoss(nn.Module):
    """Classifies cameras and colours, and keeps the last batch's metadata in buffers."""

    def __init__(self, channels, cameras, attributes):
        super().__init__()
        self.camera_head, self.colour_head = nn.Linear(channels, cameras), nn.Linear(channels, attributes["colour"])
        self.register_buffer("last_batch", torch.zeros(3, 4, dtype=torch.int64))

    def forward(self, features, labels, cameras, attributes):
        self.last_batch.copy_(torch.stack([labels, cameras, attributes["colour"]])[:, :4])
        colour_loss = functional.cross_entropy(self.colour_head(features), attributes["colour"], ignore_index=-1)
        return functional.cross_entropy(self.camera_head(features), cameras) + colour_loss


def compute_cross_camera_loss(features, labels, *, cameras, scale=1.0):
    is_pair = (labels[:, None] == labels) & (cameras[:, None] != cameras)
    return scale * ((features[:, None] - features).square().mean(2) * is_pair).mean()


class CameraSoftmax(nn.Linear):
    def __init__(self, channels, identities):
        super().__init__(channels, identities)

    def forward(self, features, labels, cameras=None):
        return (functional.cross_entropy(super().forward(features), labels, reduction="none") * (1 + cameras)).mean()


def build_camera_softmax(channels, identities):
    return CameraSoftmax(channels, identities)


def compute_feature_norm(features, labels, *, cameras=2):
    return features.square().mean() * cameras


def compute_unknown_attribute_loss(features, labels, attributes):
    return features.mean() * attributes["make"].sum()
