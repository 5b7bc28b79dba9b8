"""The image cache: resuming, concurrent writers and changed files."""

import fcntl
import itertools
import os
import threading
from pathlib import Path

import numpy as np
import pytest

from mdfe.datasets import cache as cache_module
from mdfe.datasets import integrity
from mdfe.datasets.cache import get_cache_path, load_cached_pixels
from mdfe.datasets.decoding import decode_image
from mdfe.errors import InputError
from tests.support import lookalikes
from tests.support.dataset_writers import prepare_split_from_directory
from tests.support.lookalikes import write_image


@pytest.fixture
def manifest_root(tmp_path):
    lookalikes.write_manifest(tmp_path / "own")
    return tmp_path / "own"


def test_cache_resumes_and_is_built_once_for_concurrent_trials(manifest_root, monkeypatch):
    images, cache, decoded = prepare_split_from_directory(manifest_root, "test").train, Path("cache"), []
    expected = np.stack([decode_image(manifest_root / path, 16) for path in images.paths])
    load_cached_pixels(images, 16, cache)
    os.truncate(get_cache_path(images, 16, cache), 50 * 16 * 16 * 3 + 7)

    def record_decode(source, *arguments):
        decoded.append(source)
        return decode_image(source, *arguments)

    monkeypatch.setattr(cache_module, "decode_image", record_decode)
    trials = [threading.Thread(target=load_cached_pixels, args=(images, 16, cache)) for _ in range(4)]
    for trial in trials:
        trial.start()
    for trial in trials:
        trial.join()
    pixels = load_cached_pixels(images, 16, cache)
    assert len(decoded) == 40
    assert isinstance(pixels, np.memmap)
    assert np.array_equal(pixels, expected)


def test_cache_is_correct_when_a_lock_does_not_exclude_a_second_writer(manifest_root, monkeypatch):
    images, cache = prepare_split_from_directory(manifest_root, "test").train, Path("cache")
    expected = np.stack([decode_image(manifest_root / path, 16) for path in images.paths])
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)  # As between two nodes whose locks are node-local.
    monkeypatch.setattr(integrity, "CHUNK_SIZE", 8)
    second_results = []

    def run_second_writer_midway(chunks, total, label):
        for index, chunk in enumerate(chunks):
            if index == 3:
                second_results.append(np.array(load_cached_pixels(images, 16, cache)))
            yield chunk

    def raise_interrupt_midway(chunks, total, label):
        yield from itertools.islice(chunks, 2)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        load_cached_pixels(images, 16, cache, raise_interrupt_midway)
    assert np.array_equal(load_cached_pixels(images, 16, cache, run_second_writer_midway), expected)
    assert np.array_equal(second_results, [expected])
    assert get_cache_path(images, 16, cache).stat().st_size == expected.nbytes


def test_cache_file_is_not_trusted_by_its_length(manifest_root):
    """Version 0.2.0 could leave wrong pixels in a file of the full length."""
    images, cache = prepare_split_from_directory(manifest_root, "test").train, Path("cache")
    expected = np.stack([decode_image(manifest_root / path, 16) for path in images.paths])
    path = get_cache_path(images, 16, cache)
    path.parent.mkdir(parents=True)
    path.write_bytes(expected[::-1].tobytes())
    assert np.array_equal(load_cached_pixels(images, 16, cache), expected)


def test_image_that_changes_after_planning_is_not_cached(manifest_root):
    images = prepare_split_from_directory(manifest_root, "validation").train
    write_image(manifest_root / images.paths[3], "another")
    with pytest.raises(InputError, match="changed since the run began"):
        load_cached_pixels(images, 16, Path("cache"))
