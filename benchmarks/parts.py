"""Step time and FLOPs with each optional component, relative to the paper's recipe."""

import argparse
import functools
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.common import fail_on_fallback, measure_seconds
from mdfe.device.detection import apply_process_performance_settings, detect_hardware, get_device_name
from mdfe.recipe import Recipe
from mdfe.training.acceleration import compile_and_capture_step
from mdfe.training.loader import BatchLoader
from mdfe.training.trainer import Trainer

IDENTITY_COUNT = 576  # VeRi-776's.


def get_recipe_overrides(image_size: int) -> dict[str, dict[str, Any]]:
    return {
        "resnet50_ibn_a": {"backbone": "resnet50_ibn_a"},
        "timm/resnet50": {"backbone": "timm/resnet50"},
        "circle": {"identity_loss": "circle"},
        "arcface": {"identity_loss": "arcface"},
        "soft_triplet": {"metric_loss": "soft_triplet"},
        "jitter": {"augmentation": "jitter"},
        "autoaugment": {"augmentation": "autoaugment"},
        "autoaugment, all": {"augmentation": "autoaugment", "augmentation.chance": 1},
        "frozen": {"frozen_epochs": 1000},
        "drop_path": {"drop_path": 0.1},
        "embedding_dim": {"embedding_dim": 512},
        "backbone_lr_scale": {"backbone_lr_scale": 0.1},
        "layer_decay": {"layer_decay": 0.8},
        "grad_clip": {"grad_clip": 1},
        "ema_decay": {"ema_decay": 0.999},
        "warmup_per_step": {"warmup_per_step": True},
        "two branches": {"branches": 2},
        "four branches": {"branches": 4},
        "non-square": {"image_size": (image_size // 2, image_size * 2)},
    }


def create_trainer(image_size: int, step_count: int, **values: Any) -> Trainer:
    recipe = Recipe(**{"pretrained": False, "image_size": image_size, "steps_per_epoch": step_count} | values)
    hardware, generator = detect_hardware(), np.random.default_rng(0)
    apply_process_performance_settings(hardware.device)
    pixels = generator.integers(0, 256, (IDENTITY_COUNT, *recipe.input_size[:2], 3), np.uint8)
    loader = BatchLoader(pixels, torch.device(hardware.device))
    return Trainer(recipe, loader, np.arange(IDENTITY_COUNT), hardware.precision, None)


def count_epoch_flops(trainer: Trainer) -> int:
    with FlopCounterMode(display=False) as counter:
        trainer.train_epoch(1, 1e-5)
    return counter.get_total_flops()


def measure_epoch_seconds(trainer: Trainer, epoch: int) -> float:
    rate_increase = 1e-5 if trainer.recipe.warmup_per_step else 0.0
    return measure_seconds(functools.partial(trainer.train_epoch, epoch, 1e-5, rate_increase))


def main(image_size: int, step_count: int, round_count: int, selected_names: list[str]) -> None:
    baseline = create_trainer(image_size, step_count)
    baseline_flops = count_epoch_flops(baseline)
    compile_and_capture_step(baseline, 1, fail_on_fallback)  # On a GPU, time the captured step.
    print(f"{get_device_name(baseline.device.type)}, {baseline.precision}, {image_size} px; relative to the baseline")
    print(f"{'':18}{'step, ms':>9}{'time':>7}{'FLOPs':>7}{'time / FLOPs':>14}")
    for name, values in get_recipe_overrides(image_size).items():
        if selected_names and name not in selected_names:
            continue
        candidate = create_trainer(image_size, step_count, **values)
        flops_ratio = count_epoch_flops(candidate) / baseline_flops
        compile_and_capture_step(candidate, 1, fail_on_fallback)
        # Interleaved, so that drift in the machine's speed affects both equally.
        times = np.array(
            [
                [measure_epoch_seconds(trainer, 2 + round_index) for trainer in (baseline, candidate)]
                for round_index in range(round_count)
            ]
        )
        time_ratio, step_ms = np.median(times[:, 1] / times[:, 0]), 1000 * np.median(times[:, 1]) / step_count
        print(f"{name:18}{step_ms:9.0f}{time_ratio:7.2f}{flops_ratio:7.2f}{time_ratio / flops_ratio:14.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="PART", help="rows to measure (else all)")
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--steps", type=int, default=1, help="steps per timing; use 50 on a GPU")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    main(arguments.size, arguments.steps, arguments.rounds, arguments.only)
