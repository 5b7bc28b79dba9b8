"""Run `FEATURES.npy MODULE ARGUMENT...` with row `i` of the array as the vector of each image named `i.jpg`."""

import runpy
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np

from mdfe.inference.embedder import Embedder

if __name__ == "__main__":
    features, sys.argv = np.load(sys.argv[1], mmap_mode="r"), sys.argv[2:]

    def lookup_vectors(embedder: Embedder, paths: list[Path], progress: object = None) -> np.ndarray:
        return np.asarray(features[[int(path.stem) for path in paths]])

    with patch.object(Embedder, "embed", lookup_vectors):
        runpy.run_module(sys.argv[0], run_name="__main__")
