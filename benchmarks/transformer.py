"""Training speed of a vision transformer: our trainer against timm's model under autocast with fused AdamW.

Both sides use the same losses and batch size, with images on the device. Only ours also samples and augments them.
"""

import argparse
import functools
import os
from collections.abc import Callable

import numpy as np
import timm
import torch
from torch import nn

from benchmarks.common import fail_on_fallback, measure_seconds
from benchmarks.parts import IDENTITY_COUNT, create_trainer
from mdfe.components.registry import TIMM_PREFIX
from mdfe.device.detection import get_device_name
from mdfe.losses.objective import Objective
from mdfe.training.acceleration import COMPILE_VARIABLE, compile_and_capture_step
from mdfe.training.trainer import Trainer

LEARNING_RATE = 1e-5


def create_timm_epoch_function(trainer: Trainer, is_compiled: bool) -> Callable[[], float]:
    """Return a function that trains timm's model for as many steps as an epoch of `trainer` has."""
    recipe, device = trainer.recipe, trainer.device
    name, size = recipe.backbone.removeprefix(TIMM_PREFIX), recipe.input_size[:2]
    model = timm.create_model(name, num_classes=0, img_size=size, drop_path_rate=recipe.drop_path)
    neck = nn.BatchNorm1d(trainer.network.channels)
    objective = Objective(recipe, IDENTITY_COUNT, neck.num_features)
    modules = nn.ModuleList([model, neck, objective]).to(device)
    optimizer = torch.optim.AdamW(modules.parameters(), LEARNING_RATE, weight_decay=recipe.weight_decay, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=trainer.precision == "float16")
    forward = torch.compile(model) if is_compiled else model
    images = torch.randn(recipe.batch_size, 3, *size, device=device)
    labels = torch.arange(recipe.batch_size, device=device) // recipe.instances

    def train_epoch() -> float:
        for _ in range(recipe.steps_per_epoch):
            with torch.autocast(device.type, getattr(torch, trainer.precision), trainer.precision != "float32"):
                features = forward(images).float()
            loss = objective(features, neck(features), labels)[0]
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return loss.item()  # Waits for the device.

    return train_epoch


def main(arguments: argparse.Namespace) -> None:
    os.environ[COMPILE_VARIABLE] = str(int(arguments.compile))
    values = {"attention": "none", "pooling": "cls", "optimizer": "adamw", "beta": 0, "drop_path": 0.1}
    values |= {"backbone": TIMM_PREFIX + arguments.model, "batch_size": arguments.batch_size}
    trainer = create_trainer(arguments.size, arguments.steps, **values)
    trainer.loader.upload_pixels_to_device()
    compile_and_capture_step(trainer, 1, fail_on_fallback)
    sides: dict[str, Callable[[], object]] = {
        "mdfe": functools.partial(trainer.train_epoch, 1, LEARNING_RATE),
        "timm": create_timm_epoch_function(trainer, False),
    }
    if arguments.compile:
        sides["timm, compiled"] = create_timm_epoch_function(trainer, True)
    # Interleaved, so that drift in the machine's speed affects all sides equally. The first round is a warm-up.
    seconds = np.array([[measure_seconds(epoch) for epoch in sides.values()] for _ in range(arguments.rounds + 1)])[1:]
    print(f"{arguments.model}, {arguments.size} px, {get_device_name(trainer.device.type)}, {trainer.precision}")
    print(f"{'':16}{'images/s':>10}  speed-up of mdfe: median (range)")
    for name, side_seconds in zip(sides, seconds.T, strict=True):
        ratios = side_seconds / seconds[:, 0]
        throughput = arguments.steps * arguments.batch_size / np.median(side_seconds)
        print(f"{name:16}{throughput:10.1f}  {np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="vit_small_patch14_dinov2", help="a timm model with a class token")
    parser.add_argument("--size", type=int, default=112, help="image size; use 224 on a GPU")
    parser.add_argument("--batch-size", type=int, default=16, help="use 64 on a GPU")
    parser.add_argument("--steps", type=int, default=2, help="steps per timing; use 50 on a GPU")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--compile", action="store_true", help="compile our step, and add a compiled timm side")
    main(parser.parse_args())
