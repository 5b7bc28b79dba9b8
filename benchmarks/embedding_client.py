"""The timed process of `benchmarks.embedding`: embeds a directory with `mdfe.load`, or with onnxruntime alone."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

ONNX_BATCH_SIZE = 16


def create_onnx_embedder(model_path: Path) -> Callable[[list[Path]], None]:
    import onnxruntime

    session = onnxruntime.InferenceSession(model_path)
    height, width = session.get_inputs()[0].shape[1:3]

    def embed_images(paths: list[Path]) -> None:
        for start in range(0, len(paths), ONNX_BATCH_SIZE):
            images = [Image.open(path).convert("RGB") for path in paths[start : start + ONNX_BATCH_SIZE]]
            pixels = [np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)) for image in images]
            session.run(None, {"images": np.stack(pixels)})

    return embed_images


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("image_directory", type=Path)
    parser.add_argument("--precision", default="auto")
    arguments = parser.parse_args()
    embed_images: Callable[[list[Path]], object]
    if arguments.model.suffix == ".onnx":
        embed_images = create_onnx_embedder(arguments.model)
    else:
        import mdfe

        embed_images = mdfe.load(arguments.model, precision=arguments.precision).embed
    paths = sorted(arguments.image_directory.iterdir())
    started_at = time.perf_counter()
    embed_images(paths)
    print(f"{time.perf_counter() - started_at:.2f} s after set-up")


if __name__ == "__main__":
    main()
