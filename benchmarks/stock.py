"""The baseline: MDFE-Net in plain PyTorch, with torchvision, a DataLoader and Adam.

It shares our losses, sampler and schedule, so that both sides do the same work. `tuned` adds channels-last
and fused Adam, and on a GPU a loader on every core; `compiled` trains the network through `torch.compile`.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from mdfe.datasets.split_data import ImageSet, SplitData
from mdfe.device.resources import count_usable_cores
from mdfe.losses.objective import Objective
from mdfe.recipe import Recipe, get_stage_channels
from mdfe.training.lr_schedule import compute_learning_rates
from mdfe.training.sampler import IdentitySampler

TO_TENSOR = [
    v2.ToImage(),
    v2.ToDtype(torch.float32, scale=True),
    v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
]


class NonLocal(nn.Module):
    def __init__(self, channels: int, r: int) -> None:
        super().__init__()
        self.theta, self.phi, self.g = (nn.Conv2d(channels, channels // r, 1) for _ in range(3))
        self.restore, self.norm = nn.Conv2d(channels // r, channels, 1, bias=False), nn.BatchNorm2d(channels)
        nn.init.zeros_(self.norm.weight)

    def forward(self, x: Tensor) -> Tensor:
        theta, phi, g = (layer(x).flatten(2) for layer in (self.theta, self.phi, self.g))
        y = g @ (theta.mT @ phi / theta.shape[2]).mT
        return x + self.norm(self.restore(y.unflatten(2, x.shape[2:])))


class Network(nn.Module):
    def __init__(self, recipe: Recipe, weights: Path | None) -> None:
        super().__init__()
        self.resnet = torchvision.models.resnet50()
        if weights:
            self.resnet.load_state_dict(load_file(weights))
        self.resnet.fc = nn.Identity()
        self.resnet.layer4[0].conv2.stride = self.resnet.layer4[0].downsample[0].stride = (1, 1)
        for position in recipe.placement if (part := recipe.attention_part) else ():
            channels = get_stage_channels(position, 1)
            block = NonLocal(channels, recipe.r) if recipe.attention == "nla" else part(recipe, channels)  # type: ignore[misc]
            stage, index = getattr(self.resnet, f"layer{int(position[4]) - 1}"), int(position[6:]) - 1
            stage[index] = nn.Sequential(stage[index], block)
        self.neck = nn.BatchNorm1d(2048)
        self.neck.bias.requires_grad_(False)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        pooled = self.resnet(images).float()
        return pooled, self.neck(pooled)


class ImageFileDataset(Dataset):
    def __init__(self, images: ImageSet, labels: Sequence[int], transforms: list[Any]) -> None:
        self.images, self.labels, self.transform = images, labels, v2.Compose(transforms)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = Image.open(self.images.root / self.images.paths[index]).convert("RGB")
        return self.transform(image), self.labels[index]


class IdentityBatchSampler:
    def __init__(self, labels: np.ndarray, recipe: Recipe) -> None:
        self.sampler, self.step_count = (
            IdentitySampler(labels, recipe.batch_size, recipe.instances),
            recipe.steps_per_epoch,
        )
        self.generator = np.random.default_rng(recipe.seed)

    def __iter__(self) -> Any:
        yield from self.sampler.sample_epoch(self.generator, self.step_count).tolist()


class StockTraining:
    def __init__(
        self,
        recipe: Recipe,
        data: SplitData,
        device: str,
        mixed: bool,
        weights: Path | None = None,
        *,
        tuned: bool = False,
        compiled: bool = False,
    ) -> None:
        torch.manual_seed(recipe.seed)
        torch.backends.cudnn.benchmark = True
        self.recipe, self.device, self.epoch = recipe, device, 0
        self.memory_format = torch.channels_last if tuned else torch.contiguous_format
        self.network = Network(recipe, weights).to(device, memory_format=self.memory_format)  # type: ignore[call-overload]
        mode = "reduce-overhead" if device == "cuda" else None
        self.forward = torch.compile(self.network, mode=mode) if compiled else self.network
        self.objective = Objective(recipe, data.identity_count, 2048).to(device)
        all_parameters = (*self.network.parameters(), *self.objective.parameters())
        parameters = [parameter for parameter in all_parameters if parameter.requires_grad]
        self.optimizer = torch.optim.Adam(parameters, weight_decay=recipe.weight_decay, fused=tuned or None)
        uses_float16 = device == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
        self.autocast = torch.autocast(device, torch.float16 if uses_float16 else torch.bfloat16, enabled=mixed)
        self.scaler = torch.amp.GradScaler(device, enabled=mixed and uses_float16)

        size = (recipe.image_size, recipe.image_size)
        transforms = [
            v2.Resize(size),
            v2.RandomHorizontalFlip(),
            v2.Pad(recipe.padding),
            v2.RandomCrop(size),
            *TO_TENSOR,
        ]
        transforms.append(v2.RandomErasing(recipe.erasing, scale=(0.02, 0.4)))
        worker_count = int(
            os.environ.get(
                "STOCK_WORKERS",
                count_usable_cores() - 1 if tuned and device == "cuda" else min(8, count_usable_cores() // 2),
            )
        )
        loader_options: dict[str, Any] = {
            "num_workers": worker_count,
            "persistent_workers": worker_count > 0,
            "pin_memory": device == "cuda",
        }
        train_dataset = ImageFileDataset(data.train, data.labels.tolist(), transforms)
        self.train_loader = DataLoader(
            train_dataset, batch_sampler=IdentityBatchSampler(data.labels, recipe), **loader_options
        )
        test_dataset = ImageFileDataset(data.scored, range(len(data.scored.paths)), [v2.Resize(size), *TO_TENSOR])
        self.test_loader = DataLoader(test_dataset, 128, **loader_options)

    def run_cudnn_autotuning(self) -> None:
        """Run one uncompiled forward and backward pass, in which cuDNN times its algorithms."""
        images = self._move_to_device(torch.randn(self.recipe.batch_size, 3, *self.recipe.input_size[:2]))
        with self.autocast:
            self.network(images)[1].sum().backward()

    def train_epoch(self) -> float:
        self.network.train()
        self.optimizer.param_groups[0]["lr"] = compute_learning_rates(self.recipe)[self.epoch]
        self.epoch += 1
        losses = []
        for images, labels in self.train_loader:
            images, labels = self._move_to_device(images), labels.to(self.device, non_blocking=True)
            with self.autocast:
                pooled, normalized = self.forward(images)
            loss = self.objective(pooled, normalized.float(), labels)[0]
            self.optimizer.zero_grad()
            self.scaler.scale(loss).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            if self.objective.centre is not None:
                self.objective.centre.update_centres(pooled.detach(), labels)
            losses.append(loss.detach())
        return torch.stack(losses).mean().item()

    def _move_to_device(self, images: Tensor) -> Tensor:
        return images.to(self.device, non_blocking=True).contiguous(memory_format=self.memory_format)

    @torch.inference_mode()
    def embed_test_images(self) -> np.ndarray:
        self.network.eval()
        with self.autocast:
            features = [self.network(self._move_to_device(images))[1] for images, _ in self.test_loader]
        return nn.functional.normalize(torch.cat(features).float()).cpu().numpy()
