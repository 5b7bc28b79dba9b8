"""Time and peak memory of checking and planning on a synthetic VERI-Wild, compared with an earlier release."""

import argparse
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from benchmarks.common import run_in_subprocess

ROOT = Path(__file__).resolve().parents[1]
DEFAULT_FILE_COUNT, IMAGES_PER_IDENTITY, CAMERA_COUNT = 420_000, 10, 174
TEST_LISTS = (3000, 5000, 10000)


def write_veriwild(root: Path, file_count: int) -> None:
    """Write `file_count` distinct small JPEGs with VERI-Wild's lists, and a manifest of the same files."""
    jpegs = []
    for _ in range(997):
        Image.effect_noise((64, 64), 40).convert("RGB").save(buffer := io.BytesIO(), "JPEG")
        jpegs.append(buffer.getvalue())
    test_identity_counts = {size: size * file_count // DEFAULT_FILE_COUNT for size in TEST_LISTS}
    lists: dict[str, list[str]] = {"vehicle_info": ["id/image;Camera ID;Time;Model;Type;Color"]}
    manifest = ["path,identity,camera,split"]
    for number in range(file_count):
        identity, shot = divmod(number, IMAGES_PER_IDENTITY)
        name, camera = f"{identity:05d}/{number:06d}", (identity + shot // 2) % CAMERA_COUNT
        path, content = root / "images" / f"{name}.jpg", jpegs[number % len(jpegs)]
        if not shot:
            path.parent.mkdir(parents=True)
        path.write_bytes(content[:2] + b"\xff\xfe\x00\x0a%08d" % number + content[2:])
        lists["vehicle_info"].append(f"{name};{camera};2018-03-01 09:00:00;unknown;sedan;grey")
        tests = [
            f"test_{size}{'' if shot else '_query'}" for size in TEST_LISTS if identity < test_identity_counts[size]
        ]
        for list_name in tests or ["train_list"]:
            lists.setdefault(list_name, []).append(name)
        split = "train" if not tests else "gallery" if shot else "query"
        manifest.append(f"images/{name}.jpg,{identity:05d},{camera},{split}")
    (root / "train_test_split").mkdir()
    for list_name, lines in lists.items():
        (root / "train_test_split" / f"{list_name}.txt").write_text("\n".join(lines))
    (root / "all.csv").write_text("\n".join(manifest))


def measure_command_time_and_memory(checkout: Path, *arguments: str | Path) -> tuple[float, float]:
    """Return the seconds and peak megabytes of one command, in an empty workspace."""
    environment = {name: value for name, value in os.environ.items() if name != "MDFE_CACHE"}
    with tempfile.TemporaryDirectory() as working_directory:
        start_time = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", *arguments],
            cwd=working_directory,
            env=environment | {"PYTHONPATH": str(checkout)},
            stdout=subprocess.DEVNULL,
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
    if status:
        raise SystemExit(f"failed: {arguments}")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, metavar="DIR", help="the generated dataset; written if absent")
    parser.add_argument("--files", type=int, default=DEFAULT_FILE_COUNT, help="how many images to write")
    parser.add_argument("--release", type=Path, metavar="DIR", help="a checkout to compare with")
    parser.add_argument("--repeats", type=int, default=3, help="medians are shown; 0 only writes the files")
    arguments = parser.parse_args()
    root = arguments.directory.resolve()
    if not (root / "all.csv").exists():
        # In a subprocess, because a child's peak RSS starts at its parent's.
        run_in_subprocess(write_veriwild, root, arguments.files)
    with (root / "all.csv").open() as rows:
        file_count = sum(1 for _ in rows) - 1
    variants = {"VERI-Wild's lists": (ROOT, root), "a manifest": (ROOT, root / "all.csv")}
    if arguments.release:
        variants |= {
            f"{name}, the release": (arguments.release.resolve(), data) for name, (_, data) in variants.items()
        }
    commands = {"mdfe.datasets": ["mdfe.datasets"], "first --dry-run": ["search.run", "nla", "--dry-run", "--data"]}
    for label, command in commands.items() if arguments.repeats else ():
        rounds = [
            [measure_command_time_and_memory(checkout, *command, data) for checkout, data in variants.values()]
            for _ in range(arguments.repeats)
        ]
        for variant, runs in zip(variants, zip(*rounds, strict=True), strict=True):
            seconds, megabytes = map(statistics.median, zip(*runs, strict=True))
            print(
                f"{label}, {file_count:,} files, {variant}: {seconds:.1f} s, {megabytes:.0f} MB "
                f"({1e6 * seconds / file_count:.1f} µs and {1e6 * megabytes / file_count:.0f} bytes per file)",
                flush=True,
            )


if __name__ == "__main__":
    main()
