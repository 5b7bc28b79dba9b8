"""A model as an ONNX graph from pixels to unit vectors, with its verification and latency."""

import copy
import json
import logging
import time
import warnings
from typing import Any, TypedDict

import numpy as np
import onnxruntime
import onnxscript  # noqa: F401 (the exporter imports it late; a missing package must be reported before any work)
import torch
from torch import Tensor, nn

from mdfe.datasets.decoding import FULL_RANGE
from mdfe.device.resources import count_usable_cores
from mdfe.inference.embedder import Embedder, compute_embeddings, generate_probe_images
from mdfe.models.network import InnerPooling

VERIFIED_BATCH_SIZES = (1, 7)
MIN_COSINE = {"float32": 0.9999, "float16": 0.999}
TIMED_BATCH_SIZES = (1, 32)
# Each batch size runs for `TIMING_SECONDS`, within these limits on the number of runs.
MIN_TIMED_RUNS, MAX_TIMED_RUNS, TIMING_SECONDS = 5, 50, 2.0


class Latency(TypedDict):
    batch_size: int
    runs: int
    median_seconds: float
    p10_seconds: float
    p90_seconds: float


class _EmbeddingModule(nn.Module):
    def __init__(self, model: Embedder, precision: str) -> None:
        super().__init__()
        self.network, self.flip = model.network, model.recipe.flip_test
        if precision == "float16":
            self.network = copy.deepcopy(model.network)
            self.network.backbone = _Float16Backbone(self.network.backbone)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:  # uint8 [N, H, W, 3] → [N, D]
        return compute_embeddings(self.network, images.float(), self.flip)


class _Float16Backbone(nn.Module):
    """Runs `backbone` in float16. Pooling and the layers after it stay in float32, as under autocast."""

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone: Any = backbone.half()
        if hasattr(backbone, "fc_norm"):  # `Network` applies a transformer's `fc_norm` after the pooling.
            self.fc_norm = self.backbone.fc_norm.float()
        for module in backbone.modules():
            if isinstance(module, InnerPooling):
                module.float().register_forward_hook(lambda module, inputs, output: output.half())

    def forward(self, x: Tensor) -> Tensor:
        return self.backbone(x.half()).float()

    def forward_features(self, x: Tensor) -> Tensor:
        return self.backbone.forward_features(x.half()).float()


def convert_to_onnx(model: Embedder, precision: str = "float32") -> bytes:
    """Return the serialised graph of `model` (float32, on the CPU), with its backbone in `precision`."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # The exporter warns about torch's internals.
        program = torch.onnx.export(
            _EmbeddingModule(model, precision),
            (torch.from_numpy(generate_probe_images(2, model.recipe.input_size)),),
            input_names=["images"],
            output_names=["vectors"],
            dynamic_shapes=[{0: "N"}],
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces with local paths.
    program.model.metadata_props["pixel_range"] = str(model.pixel_range or FULL_RANGE)
    program.model.metadata_props["keep_aspect"] = json.dumps(model.recipe.keep_aspect)
    return program.model_proto.SerializeToString()


def create_session(graph: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = count_usable_cores()  # The default ignores cgroup limits.
    options.log_severity_level = 3  # Errors only.
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def compute_min_onnx_cosine(
    session: onnxruntime.InferenceSession, model: Embedder, precision: str = "float32"
) -> float:
    """Return the lowest cosine between the graph's vectors and those of `model`, on probe images."""
    batches = [generate_probe_images(size, model.recipe.input_size) for size in VERIFIED_BATCH_SIZES]
    pairs = [(session.run(None, {"images": batch})[0], model.embed(batch)) for batch in batches]
    if precision == "float16":
        # On a CPU, onnxruntime computes most float16 operators in float32, which would hide an overflow on a GPU.
        with torch.no_grad():
            pairs.append((_EmbeddingModule(model, precision)(torch.from_numpy(batches[0])).numpy(), pairs[0][1]))
    products = np.concatenate([np.vecdot(actual.astype(np.float64), expected) for actual, expected in pairs])
    return float(np.min(1 - abs(1 - products)))  # A product above 1 means a vector that is not normalised.


def measure_latency(session: onnxruntime.InferenceSession, batch_size: int) -> Latency:
    """Time `session.run` alone, on images that are already decoded, after one warm-up run."""
    _, height, width, channels = session.get_inputs()[0].shape
    inputs = {"images": np.random.default_rng(0).integers(0, 256, (batch_size, height, width, channels), np.uint8)}
    session.run(None, inputs)
    durations: list[float] = []
    while len(durations) < MIN_TIMED_RUNS or (len(durations) < MAX_TIMED_RUNS and sum(durations) < TIMING_SECONDS):
        started_at = time.perf_counter()
        session.run(None, inputs)
        durations.append(time.perf_counter() - started_at)
    p10, median, p90 = np.percentile(durations, (10, 50, 90)).tolist()
    return {
        "batch_size": batch_size,
        "runs": len(durations),
        "median_seconds": median,
        "p10_seconds": p10,
        "p90_seconds": p90,
    }
