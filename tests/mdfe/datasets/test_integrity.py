"""Duplicates across splits, long lists of unreadable files, and keys that depend on pixel conversions."""

import json
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mdfe.datasets.dataset import BENCHMARK_SIZES
from mdfe.datasets.integrity import assign_content_ids
from mdfe.datasets.loading import read_dataset
from mdfe.datasets.split_data import ImageSet
from mdfe.device.resources import hide_progress
from mdfe.errors import InputError
from mdfe.fingerprint.digests import hash_bytes, hash_values
from tests.support import dataset_writers
from tests.support.dataset_writers import (
    PHOTOS,
    prepare_split_from_directory,
    read_dataset_summary,
    write_lines,
    write_manifest,
)


def copy_training_image_into_split(root, split):
    data = prepare_split_from_directory(root, split)
    shutil.copyfile(root / data.train.paths[0], root / data.scored.paths[0])
    return data.scored.paths[0], data.train.paths[0]


def test_duplicate_across_training_and_validation_is_refused():
    root = write_manifest("d", PHOTOS)
    pair = " = ".join(copy_training_image_into_split(root, "validation"))
    with pytest.raises(InputError, match=f"(?s)1 validation image is also among the training images.*{pair}"):
        prepare_split_from_directory(root, "validation")
    assert pair in read_dataset_summary(root)["problems"][0]
    assert prepare_split_from_directory(root, "test").duplicate_count == 0


@pytest.mark.parametrize("write", [dataset_writers.write_veri776, dataset_writers.write_vric, write_manifest])
def test_whole_benchmark_keeps_its_test_split_and_validates_without_duplicates(monkeypatch, write):
    monkeypatch.setitem(BENCHMARK_SIZES, "VeRi-776", ((96,), 12, 24))
    root = write(Path("d"), PHOTOS)
    before = prepare_split_from_directory(root, "validation")
    copy, _ = copy_training_image_into_split(root, "validation")
    copy_training_image_into_split(root, "test")
    validation, test = prepare_split_from_directory(root, "validation"), prepare_split_from_directory(root, "test")
    assert validation.train_key == before.train_key
    assert copy not in validation.scored.paths
    assert set(validation.scored.hashes).isdisjoint(validation.train.hashes)
    assert (validation.duplicate_count, test.duplicate_count, len(test.scored.paths)) == (0, 1, 36)
    summary = read_dataset_summary(root)
    assert summary["problems"] == []
    assert sum("Copies of training images" in note for note in summary["notes"]) == 2


@pytest.mark.slow
def test_only_complete_veri_is_a_whole_benchmark():
    for directory, count, first, identities in (
        ("train", 37_778, 0, 576),
        ("query", 1_678, 576, 200),
        ("test", 11_579, 576, 200),
    ):
        Path(f"d/image_{directory}").mkdir(parents=True)
        for number in range(count):
            path = Path(f"d/image_{directory}/{first + 1 + number % identities:04d}_c00{number % 7}_{number:08d}_0.jpg")
            path.touch()
    dataset = read_dataset(Path("d"))
    assert (dataset.name, dataset.layout, dataset.whole_benchmark) == ("VeRi-776", "veri776", True)
    path.unlink()
    assert read_dataset(Path("d")).layout == "veri776-part"


def test_files_that_only_share_their_tail_are_not_duplicates(tmp_path):
    end = bytes(5000) + b"\xff\xd9"
    for name, start in zip("abc", (b"1", b"2", b"1"), strict=True):
        Path(name).write_bytes(start + end)
    first, second, third = assign_content_ids(tmp_path, "abc")
    assert first == third != second


def test_thousands_of_unreadable_files_give_a_short_message_and_a_list(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    write_lines("d/manifest.csv", "path,identity", *(f"{number}.jpg,{number // 4}" for number in range(5000)))
    with pytest.raises(InputError, match="5,000 images cannot be read") as raised:
        prepare_split_from_directory("d", "test")
    for message in (str(raised.value), *read_dataset_summary("d")["problems"]):
        assert len(message.splitlines()) < 30
        listed = Path(re.search(r"all are listed in (.*)", message)[1]).read_text().splitlines()
        assert {line.partition(": ")[0] for line in listed} == {f"{tmp_path}/d/{n}.jpg" for n in range(5000)}


@pytest.mark.parametrize(("scale", "rescaled"), [(1, True), (255, False)])
def test_only_a_file_that_was_once_clipped_changes_the_key(tmp_path, scale, rescaled):
    root = write_manifest(tmp_path / "d", PHOTOS)
    entries = read_dataset(root).train
    path = root / entries[0].path
    Image.fromarray(np.linspace(0, scale, 16, dtype=np.float32).reshape(4, 4)).save(path, "TIFF")
    # The hash cache entry of version 0.1.0.
    status = path.stat()
    cached_entry = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {hash_bytes(path.read_bytes())}"
    write_lines(f"cache/hashes/{hash_values(str(root))}.json", json.dumps({entries[0].path: cached_entry}))
    hashes = [hash_bytes((root / entry.path).read_bytes()) for entry in entries]
    for _ in ("hashed", "cached"):
        images = ImageSet.from_entries(root, entries, Path("cache"), hide_progress)
        assert images.hashes == hashes
        assert (images.key != hash_bytes("".join(hashes).encode())) == rescaled
        assert images[1:].key == hash_bytes("".join(hashes[1:]).encode())
