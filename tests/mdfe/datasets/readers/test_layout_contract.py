"""Properties that every layout must have."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from mdfe.datasets.loading import READERS
from mdfe.errors import InputError
from tests.support import dataset_writers, lookalikes
from tests.support.dataset_writers import (
    DEFAULT_COUNTS,
    PHOTOS,
    TEST_PHOTOS,
    WITH_CAMERAS,
    WITHOUT_CAMERAS,
    WITHOUT_SPLITS,
    Photo,
    prepare_split_from_directory,
    read_dataset_counts,
    read_dataset_summary,
    score_dataset,
)

LAYOUT_VARIANTS = (
    WITH_CAMERAS | WITHOUT_CAMERAS | WITHOUT_SPLITS | {"vehicleid": ("vehicleid", dataset_writers.write_vehicleid)}
)


def get_validation_keys(root):
    data = prepare_split_from_directory(root, "validation")
    return data.train_key, data.scored_key


def test_every_reader_is_under_the_contract():
    layouts = {layout.removesuffix("-part") for layout, _ in LAYOUT_VARIANTS.values()}
    assert READERS.keys() == layouts


@pytest.mark.parametrize("variant", LAYOUT_VARIANTS)
def test_contract_of_every_layout(tmp_path, variant):
    layout, write = LAYOUT_VARIANTS[variant]
    root = write(tmp_path / "unzipped" / "My Data", PHOTOS)
    for directory in [root, *(path for path in root.iterdir() if path.is_dir())]:
        lookalikes.write_system_files(directory)
    summary = read_dataset_summary(root.parent)
    assert (summary["layout"], summary["root"], summary["problems"]) == (layout, str(root), [])
    assert summary["identities_from"]
    assert not summary["whole_benchmark"]
    assert bool(summary["cameras_from"]) == (variant in WITH_CAMERAS | WITHOUT_SPLITS)
    if variant not in WITHOUT_SPLITS:
        assert read_dataset_counts(root) == (((96, 24), (30, 6), (6, 6)) if variant == "vehicleid" else DEFAULT_COUNTS)

    photos_by_content = {dataset_writers.encode_jpeg(*photo[1:]): photo for photo in PHOTOS}
    for split in ("validation", "test"):
        data = prepare_split_from_directory(root, split)
        trained, scored = (
            [photos_by_content[(root / path).read_bytes()] for path in part.paths] for part in (data.train, data.scored)
        )
        assert {photo.vehicle for photo in trained}.isdisjoint(photo.vehicle for photo in scored)
        assert split == "test" or len({photo.vehicle for photo in scored}) == 20
        assert len(data.retrieval.draws) == (10 if layout == "vehicleid" else 1)
        # The labels group the files exactly as the truth does.
        truths = [
            (data.labels, [photo.vehicle for photo in trained]),
            (data.retrieval.label_codes[0], [photo.vehicle for photo in scored]),
        ]
        truths += [(data.retrieval.label_codes[1], [photo.camera for photo in scored])] * bool(summary["cameras_from"])
        for labels, truth in truths:
            assert np.array_equal(np.equal.outer(labels, labels), np.equal.outer(truth, truth))

    before = get_validation_keys(root)
    root = Path(shutil.move(root, tmp_path / "moved"))
    tested, trained = (
        prepare_split_from_directory(root, "test").scored.paths[0],
        prepare_split_from_directory(root, "validation").train.paths[0],
    )
    lookalikes.write_image(root / tested, "another")
    assert get_validation_keys(root) == before
    lookalikes.write_image(root / trained, "another one")
    assert get_validation_keys(root)[0] != before[0]

    shutil.copyfile(root / trained, root / tested)
    with pytest.raises(InputError, match=f"{tested} = {trained}"):
        prepare_split_from_directory(root, "test")
    assert f"{tested} = {trained}" in read_dataset_summary(root)["problems"][0]


@pytest.mark.parametrize(
    "variant", [variant for variant in LAYOUT_VARIANTS if variant not in (*WITHOUT_SPLITS, "cityflow")]
)
def test_every_layout_may_hold_only_a_test_split(tmp_path, variant):
    write = LAYOUT_VARIANTS[variant][1]
    root = write(tmp_path / "test only", TEST_PHOTOS)
    assert score_dataset(root) == score_dataset(write(tmp_path / "whole", PHOTOS))
    assert "no training images" in read_dataset_summary(root)["limits"][0]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("forms", [WITH_CAMERAS, WITHOUT_CAMERAS, WITHOUT_SPLITS], ids=["cameras", "none", "unsplit"])
def test_one_dataset_scores_the_same_in_every_layout(tmp_path, forms, seed):
    generator = np.random.default_rng(seed)
    vehicles = sorted(generator.choice(np.arange(1000, 9000), 16, replace=False).tolist())
    tested = set(generator.choice(vehicles, 8, replace=False))
    photos = [
        Photo(("gallery" if frame else "query") if vehicle in tested else "train", vehicle, camera, frame)
        for vehicle in vehicles
        for camera in (1, 2, 3)
        for frame in range(generator.integers(2, 4) if camera < 3 else generator.integers(3))
    ]
    roots = [write(tmp_path / str(number), photos) for number, (_, write) in enumerate(forms.values())]
    expected, trained = score_dataset(roots[0]), prepare_split_from_directory(roots[0], "test").train_key
    assert 5 < expected["mAP"] < 99
    for variant, root in zip(forms, roots, strict=True):
        assert score_dataset(root) == pytest.approx(expected, abs=1e-6), variant
        assert prepare_split_from_directory(root, "test").train_key == trained, variant
