"""Export a model to ONNX with its normalisation, verify its vectors in onnxruntime, and measure its latency."""

import argparse

from mdfe.cli import command_line
from mdfe.cli.formatting import format_count
from mdfe.errors import InputError
from mdfe.inference import model_options


def export_onnx(arguments: argparse.Namespace) -> command_line.CommandResult:
    from mdfe.cli.console import print_message
    from mdfe.device.resources import count_usable_cores
    from mdfe.io.atomic_write import write_atomically

    if arguments.onnx.is_dir() or arguments.onnx.suffix.lower() == ".safetensors":
        raise InputError(f"--onnx {arguments.onnx}: name a file such as model.onnx")
    try:
        import mdfe.inference.onnx_export as onnx_export
    except ModuleNotFoundError as error:
        raise InputError(f"{error.name} is missing; pip install onnx onnxruntime onnxscript") from None
    from mdfe.inference.model_file import load_model

    precision = arguments.precision
    model = load_model(arguments.model, "cpu", "float32", arguments.parts, arguments.pixel_range)
    if precision == "float16" and model.has_collapsed_features:
        raise InputError(
            f"--precision float16: the vectors of {arguments.model} are nearly parallel, as in a barely trained model, "
            "so float16 rounding would change their ranking; export it in float32"
        )
    graph = onnx_export.convert_to_onnx(model, precision)
    session = onnx_export.create_session(graph)
    cosine, min_cosine = (
        onnx_export.compute_min_onnx_cosine(session, model, precision),
        onnx_export.MIN_COSINE[precision],
    )
    if not cosine >= min_cosine:
        print_message(
            f"Nothing was written: the {precision} graph's vectors differ from the model's "
            f"(cosine {cosine:.6f}, required {min_cosine})."
        )
        return {"onnx": None}, False
    write_atomically(arguments.onnx, graph)
    size, feature_count = model.recipe.input_size, model.network.channels
    print_message(
        f"{arguments.onnx} ({precision}): `images`, uint8 RGB [N, {size.height}, {size.width}, 3], "
        f"to unit `vectors`, float32 [N, {feature_count}]"
    )
    if size.keep_aspect:
        print_message("Resize images with their aspect ratio preserved, then centre them and pad with black.")
    print_message(f"onnxruntime agrees with torch to a cosine of {cosine:.6f}.")

    thread_count = count_usable_cores()
    print_message(f"Latency in onnxruntime on this CPU with {format_count(thread_count, 'thread')}, without decoding:")
    latencies = []
    for batch_size in onnx_export.TIMED_BATCH_SIZES:
        latencies.append(latency := onnx_export.measure_latency(session, batch_size))
        print_message(
            f"  Batch {batch_size}: median {1000 * latency['median_seconds']:.2f} ms, 10th to 90th percentile "
            f"{1000 * latency['p10_seconds']:.2f} to {1000 * latency['p90_seconds']:.2f} ms over {latency['runs']} runs"
        )
    return {
        "onnx": arguments.onnx,
        "image_size": model.recipe.image_size,
        "keep_aspect": size.keep_aspect,
        "features": feature_count,
        "cosine": cosine,
        "precision": precision,
        "threads": thread_count,
        "latency": latencies,
    }, True


def build_parser() -> argparse.ArgumentParser:
    parser = command_line.create_parser("mdfe.export", __doc__)
    model_options.add_model_options(parser)
    model_options.add_pixel_range_option(parser)
    parser.add_argument("--onnx", type=command_line.parse_path, required=True, metavar="FILE", help="the output file")
    parser.add_argument(
        "--precision",
        choices=("float32", "float16"),
        default="float32",
        help="of the backbone's weights and arithmetic (default: float32)",
    )
    return parser


if __name__ == "__main__":
    command_line.run_command(build_parser(), export_onnx)
