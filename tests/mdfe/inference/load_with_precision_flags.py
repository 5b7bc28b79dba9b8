"""Load the model in argv[1] under each way of setting torch's float32 precision, and check vectors and flags."""

import sys

import numpy as np
import torch

import mdfe
from mdfe.device.float32 import disable_tf32
from mdfe.inference.embedder import generate_probe_images

backends = torch.backends
CUDA_OPERATORS = (backends.cudnn.conv, backends.cuda.matmul)
OPERATORS = (*CUDA_OPERATORS, backends.cudnn.rnn, backends.mkldnn.conv, backends.mkldnn.matmul)


def embed_probe_images():
    return mdfe.load(sys.argv[1], device="cpu", precision="float32").embed(generate_probe_images(2, 32))


def assert_load_preserves_precision_flags(expected_vectors):
    precisions = [operator.fp32_precision for operator in OPERATORS]
    np.testing.assert_array_equal(embed_probe_images(), expected_vectors)
    with disable_tf32():
        assert {operator.fp32_precision for operator in CUDA_OPERATORS} <= {"ieee", "none"}
    assert [operator.fp32_precision for operator in OPERATORS] == precisions


if __name__ == "__main__":
    vectors = embed_probe_images()
    for owner, precision in (
        (backends, "ieee"),
        (backends, "tf32"),
        (backends.cudnn.conv, "ieee"),
        (backends.cuda.matmul, "tf32"),
        (backends.mkldnn.conv, "bf16"),
    ):
        previous_precision, owner.fp32_precision = owner.fp32_precision, precision
        assert_load_preserves_precision_flags(vectors)
        owner.fp32_precision = previous_precision
    torch.set_float32_matmul_precision("medium")
    assert_load_preserves_precision_flags(vectors)
    assert torch.get_float32_matmul_precision() == "medium"
