"""Untrained networks whose features discriminate between images."""

import torch

from mdfe.inference.embedder import generate_probe_images
from mdfe.models.network import Network
from mdfe.recipe import Recipe

SMALL_RECIPE = Recipe(pretrained=False, width=0.125, image_size=32, epochs=1, steps_per_epoch=1)


@torch.no_grad()
def build_calibrated_network(recipe):
    """Return a network with batch-norm statistics from probe images, and attention blocks that are not the identity."""
    network = Network(recipe)
    for name, module in network.named_modules():
        if isinstance(module, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
            module.momentum = 1
            if name.endswith("attention.norm"):
                module.weight.fill_(0.5)
    network(torch.from_numpy(generate_probe_images(16, recipe.input_size)))
    return network
