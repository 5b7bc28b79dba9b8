"""Embedding images as unit vectors with a network that is optimised for inference, and measuring the cost."""

import copy
import time
from collections.abc import Iterable
from contextlib import nullcontext
from os import PathLike
from typing import TypedDict

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models.resnet import Bottleneck

from mdfe.datasets.decoding import PixelRange, decode_image
from mdfe.datasets.geometry import ImageSize
from mdfe.device.float32 import disable_tf32
from mdfe.device.resources import ProgressWrapper, hide_progress, map_in_threads, split_range
from mdfe.errors import InputError
from mdfe.models.network import Network, create_autocast_context
from mdfe.recipe import Recipe

GPU_BATCH_SIZE = 128
# On a CPU, throughput is highest while a batch's activations fit in the cache.
CPU_BATCH_PIXELS = 4 * 256 * 256
# Early in training, a network maps all images to nearly the same vector, and 16-bit rounding exceeds their differences.
MIN_FEATURE_SPREAD = 0.1
SPREAD_PROBE_COUNT = 4
TIMING_REPEATS = 2
TIMED_IMAGE_COUNT = 128

ImageInput = str | PathLike[str] | Image.Image | np.ndarray


class Embedder:
    def __init__(self, network: Network, recipe: Recipe, precision: str, *, force_precision: bool = False) -> None:
        """Unless `force_precision` is set, a network with collapsed features runs in float32 instead of `precision`."""
        self.recipe, self.precision = recipe, precision
        self.network = fold_batch_norms(network, precision)
        self.device = network.mean.device
        is_gpu = self.device.type == "cuda"
        self.batch_size = GPU_BATCH_SIZE if is_gpu else max(1, CPU_BATCH_PIXELS // recipe.input_size.area)
        self.pixel_range: PixelRange | None = None  # For 16-bit files; None if unknown.
        self.has_collapsed_features = False
        if not force_precision:
            probe_images = torch.from_numpy(generate_probe_images(SPREAD_PROBE_COUNT, recipe.input_size))
            vectors = self.embed_batches([probe_images], SPREAD_PROBE_COUNT)
            spread = np.linalg.norm(vectors - vectors.mean(axis=0), axis=1).mean()
            self.has_collapsed_features = bool(spread < MIN_FEATURE_SPREAD)
        if self.has_collapsed_features and precision != "float32":
            self.network, self.precision = fold_batch_norms(network, "float32"), "float32"

    def embed(self, images: Iterable[ImageInput], progress: ProgressWrapper = hide_progress) -> np.ndarray:
        """Embed files, Pillow images or uint8 RGB arrays [H, W, 3] as float32 unit vectors [N, D].

        The dot product of two rows is their cosine similarity.
        """
        if isinstance(images, str | PathLike | Image.Image) or (isinstance(images, np.ndarray) and images.ndim == 3):
            raise TypeError("embed takes a list of images; put a single image in brackets")
        image_list = list(images)

        def load_batch(indices: range) -> Tensor:
            pixels = [_load_pixels(image_list[index], self.recipe.input_size, self.pixel_range) for index in indices]
            return torch.from_numpy(np.stack(pixels))

        batch_indices = split_range(len(image_list), self.batch_size)
        batches = progress(map_in_threads(load_batch, batch_indices), len(batch_indices), "Embedding")
        return self.embed_batches(batches, len(image_list))

    @torch.inference_mode()
    def embed_batches(self, batches: Iterable[Tensor], image_count: int) -> np.ndarray:
        """Embed batches of uint8 [B, H, W, 3] that hold `image_count` images in total."""
        features = torch.empty(image_count, self.network.channels, device=self.device)
        start = 0
        with disable_tf32() if self.has_collapsed_features else nullcontext():
            for batch in batches:
                pixels = batch.to(self.device, non_blocking=True)
                with create_autocast_context(self.device, self.precision):
                    vectors = compute_embeddings(self.network, pixels, self.recipe.flip_test)
                features[start : start + len(batch)] = vectors
                start += len(batch)
        return features.cpu().numpy()


def compute_embeddings(network: Network, pixels: Tensor, flip: bool) -> Tensor:
    """Return unit vectors. With `flip`, the features of the horizontally flipped image are added first."""
    vectors = network(pixels)[1]
    return functional.normalize(vectors + network(pixels.flip(2))[1] if flip else vectors)


def generate_probe_images(count: int, size: int | ImageSize) -> np.ndarray:
    """Return deterministic low-frequency noise, uint8 [count, H, W, 3], for running a network without a dataset."""
    generator = np.random.default_rng(0)
    noise = generator.integers(0, 128, (count, 1, 1, 3)) + generator.integers(0, 128, (count, 6, 6, 3))
    return np.stack([_load_pixels(image, size) for image in noise.astype(np.uint8)])


def _load_pixels(image: ImageInput, size: int | ImageSize, pixel_range: PixelRange | None = None) -> np.ndarray:
    if isinstance(image, str | PathLike | Image.Image):
        return decode_image(image, size, pixel_range=pixel_range)
    array = np.asarray(image)
    if array.dtype != np.uint8 or array.shape[2:] != (3,) or not array.size:
        raise InputError(f"an image array must be uint8 RGB [height, width, 3], not {array.dtype} {list(array.shape)}")
    return decode_image(Image.fromarray(array), size)


@torch.no_grad()
def fold_batch_norms(network: Network, precision: str) -> Network:
    """Return an eval-mode copy whose ResNet batch norms are folded into convolutions with weights in `precision`."""
    # Folding replaces parameters and never modifies one in place, so the copy can share them.
    shared_parameters = {id(tensor): tensor for tensor in network.parameters()}
    folded = copy.deepcopy(network, shared_parameters).eval()
    dtype = getattr(torch, precision)
    blocks = [module for module in folded.backbone.modules() if type(module) is Bottleneck]
    for block in blocks:
        for number in "123":
            _fold_batch_norm(block, f"conv{number}", f"bn{number}", dtype)
        if isinstance(block.downsample, nn.Sequential) and len(block.downsample) == 2:
            _fold_batch_norm(block.downsample, "0", "1", dtype)
    if isinstance(folded.backbone, nn.Sequential) and [*dict(folded.backbone.named_children())][:2] == ["conv1", "bn1"]:
        _fold_batch_norm(folded.backbone, "conv1", "bn1", dtype)
    return folded


def _fold_batch_norm(parent: nn.Module, convolution_name: str, norm_name: str, dtype: torch.dtype) -> None:
    convolution, norm = getattr(parent, convolution_name), getattr(parent, norm_name)
    is_foldable = isinstance(convolution, nn.Conv2d) and convolution.bias is None and type(norm) is nn.BatchNorm2d
    if not (is_foldable and norm.affine and norm.track_running_stats):
        return
    scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
    convolution.weight = nn.Parameter((convolution.weight * scale[:, None, None, None]).to(dtype), False)
    convolution.bias = nn.Parameter((norm.bias - norm.running_mean * scale).to(dtype), False)
    setattr(parent, norm_name, nn.Identity())


class InferenceCost(TypedDict):
    flops: int  # Of convolutions and matrix products for one image. A multiply-add counts as two.
    image_seconds: float


def measure_inference_cost(embedder: Embedder, batch: Tensor) -> InferenceCost:
    """Return FLOPs and the best of `TIMING_REPEATS` times, per image of `batch` (uint8 [B, H, W, 3])."""
    durations = []
    for _ in range(TIMING_REPEATS):
        started_at = time.perf_counter()
        embedder.embed_batches([batch], len(batch))  # Synchronises with the device.
        durations.append(time.perf_counter() - started_at)
    with create_autocast_context(embedder.device, embedder.precision):
        flops = count_flops(embedder.network, batch[:1].to(embedder.device), embedder.recipe.flip_test)
    return {"flops": flops, "image_seconds": min(durations) / len(batch)}


def count_flops(network: Network, pixels: Tensor, flip: bool) -> int:
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        compute_embeddings(network, pixels, flip)
    return counter.get_total_flops()
