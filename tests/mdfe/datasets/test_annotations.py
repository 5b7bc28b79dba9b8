"""Tracks, and the cameras and attributes of the training images."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from mdfe.datasets.annotations import MISSING_CODE, find_image_tracks, read_tracks
from mdfe.datasets.loading import open_dataset, read_dataset
from mdfe.datasets.split_data import prepare_split
from mdfe.errors import InputError
from tests.support import lookalikes
from tests.support.dataset_writers import (
    PHOTOS,
    TEST_PHOTOS,
    get_crop_path,
    prepare_split_from_directory,
    read_dataset_summary,
    write_images,
    write_lines,
    write_manifest,
    write_split_lists_dataset,
)

PHOTOS_BY_PATH = {get_crop_path(photo): photo for photo in PHOTOS}
COLUMNS = "path,identity,camera,split"


def read_test_tracks(root):
    dataset = read_dataset(Path(root).resolve())
    entries = dataset.tests["test"].images
    return dict(zip((entry.path for entry in entries), read_tracks(dataset, entries), strict=True))


def find_tracks(*sources):
    """Return each image's track by relative path, and the description of the source."""
    paths = sorted(
        path.resolve()
        for source in map(Path, sources)
        for path in ([source] if source.suffix == ".jpg" else (source if source.is_dir() else source.parent).rglob("*"))
        if path.suffix == ".jpg" and not path.name.startswith(".") and "__MACOSX" not in path.parts
    )
    tracks = find_image_tracks(paths, list(map(Path, sources)))
    return {
        str(path.relative_to(Path.cwd())): name for path, name in zip(paths, tracks.names, strict=True)
    }, tracks.source


def assert_same_partition(actual, expected):
    actual, expected = np.array(list(actual)), np.array(list(expected))
    np.testing.assert_array_equal(actual[:, None] == actual, expected[:, None] == expected)


@pytest.fixture(scope="module")
def veri_root(tmp_path_factory):
    lookalikes.write_veri776(root := tmp_path_factory.mktemp("veri"))
    return root


def test_veri_tracks_cover_the_gallery_and_the_queries(veri_root):
    tracks = read_test_tracks(veri_root)
    assert tracks == {path: f"{Path(path).name[:9]}_t0001" for path in tracks}
    assert {path.partition("/")[0] for path in tracks} == {"image_query", "image_test"}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text.partition("\n")[2], "2 images have no track in test_track.txt, such as .*0003_c001"),
        (lambda text: text + "other " + text.split()[1], "line 19: 0003_c001_00012345_0.jpg is also in the track"),
        (lambda text: text.partition(" ")[2], "line 1: expected `TRACK IMAGE"),
    ],
)
def test_invalid_veri_track_file_raises_only_when_tracks_are_read(veri_root, edit, message):
    root = Path(shutil.copytree(veri_root, "d"))
    (root / "test_track.txt").write_text(edit((root / "test_track.txt").read_text()))
    assert prepare_split_from_directory(root).scored_key == prepare_split_from_directory(veri_root).scored_key
    with pytest.raises(InputError, match=message):
        read_test_tracks(root)


@pytest.mark.parametrize(
    ("column", "get_cell"),
    [
        ("track", lambda photo: f"{photo.vehicle}-{photo.camera}"),
        ("Track ID", lambda photo: photo.vehicle),
        ("tracklet", lambda photo: photo.camera),
    ],
    ids=["unique", "numbered per camera", "numbered per identity"],
)
def test_track_column_gives_one_identity_and_camera_per_track_and_changes_no_key(column, get_cell):
    root = write_manifest("d", PHOTOS, f"{COLUMNS},{column}", **{column: get_cell})
    tracks = read_test_tracks(root)
    assert_same_partition(tracks.values(), (str(PHOTOS_BY_PATH[path][1:3]) for path in tracks))
    assert not any(column in line for line in read_dataset_summary(root)["unused"])
    data, expected = prepare_split_from_directory(root), prepare_split_from_directory(write_manifest("e", PHOTOS))
    assert (data.train_key, data.scored_key) == (expected.train_key, expected.scored_key)


def test_track_column_of_any_name_is_used_once_declared():
    root = write_manifest("d", TEST_PHOTOS, f"{COLUMNS},tag", tag=lambda photo: photo.number)
    with pytest.raises(InputError, match=r"has no tracks.*columns: \{NAME: track\}"):
        read_test_tracks(root)
    write_lines(root / "mdfe-dataset.yaml", "columns: {tag: track}")
    assert read_test_tracks(root) == {get_crop_path(photo): photo.number for photo in TEST_PHOTOS}


def test_missing_track_value_is_not_a_track():
    root = write_manifest("d", TEST_PHOTOS, f"{COLUMNS},track", track=lambda p: "#N/A" if p.frame == 2 else p.camera)
    dataset = read_dataset(root)
    assert len(set(read_tracks(dataset, dataset.splits["gallery"]))) == 12
    with pytest.raises(InputError, match="12 images have no track in the column 'track' of manifest"):
        read_tracks(dataset, dataset.splits["query"])


@pytest.mark.parametrize("source", ["d", "d/crops", "d/manifest.csv"])
def test_unlabelled_images_get_tracks_from_a_table(source):
    write_manifest("d", TEST_PHOTOS, "path,track,camera", track=lambda photo: photo.vehicle)
    tracks, description = find_tracks(source)
    assert tracks == {f"d/{get_crop_path(photo)}": f"{photo.camera}/{photo.vehicle}" for photo in TEST_PHOTOS}
    assert description == f"the track column of {Path('d/manifest.csv').resolve()}"


def test_unlabelled_images_get_tracks_from_directories():
    write_images("d", TEST_PHOTOS, lambda photo: f"video_{photo.camera}/track_{photo.vehicle}/{photo.frame}.jpg")
    tracks, _ = find_tracks("d")
    assert tracks == {path: str(Path(path).parent.relative_to("d")) for path in tracks}
    assert set(find_tracks("d/video_1/track_31")[0].values()) == {"track_31"}
    assert list(find_tracks(*list(tracks)[:2])[0].values()) == ["0.jpg", "1.jpg"]


def test_veri_directory_needs_its_track_file(veri_root):
    root = Path(shutil.copytree(veri_root, "d"))
    tracks, _ = find_tracks("d/image_test")
    assert tracks == {path: f"{Path(path).name[:9]}_t0001" for path in tracks}
    (root / "test_track.txt").unlink()
    with pytest.raises(InputError, match="image_test is not one track"):
        find_tracks("d/image_test")
    with pytest.raises(InputError, match=r"test_track\.txt is missing"):
        read_test_tracks(root)


def test_table_without_a_track_column_is_refused():
    write_manifest("d", TEST_PHOTOS)
    with pytest.raises(InputError, match="none of the columns path, identity, camera, split is known to be the track"):
        find_tracks("d/manifest.csv")


@pytest.mark.parametrize("split", ["validation", "test"])
def test_cameras_and_declared_attributes_align_with_the_training_images(split):
    colours = ("red", "blue", "")
    root = write_manifest("d", PHOTOS, f"{COLUMNS},Colour", Colour=lambda photo: colours[photo.vehicle % 3])
    with pytest.raises(InputError, match=r"declares `attributes`.*columns: \{NAME: attribute\}"):
        prepare_split_from_directory(root, split).hash_train_metadata(["attributes"])
    write_lines(root / "mdfe-dataset.yaml", "columns: {colour: attribute}")
    data = prepare_split_from_directory(root, split)
    photos = [PHOTOS_BY_PATH[path] for path in data.train.paths]
    assert data.train_cameras.codes.tolist() == [photo.camera - 1 for photo in photos]
    assert list(data.train_attributes) == ["colour"]
    colour = data.train_attributes["colour"]
    assert [(*colour.names, "")[code] for code in colour.codes] == [colours[photo.vehicle % 3] for photo in photos]


def test_attributes_are_merged_across_lists():
    root = write_split_lists_dataset(Path("d"), PHOTOS)
    rows = (root / "train.csv").read_text().splitlines()
    write_lines(
        root / "train.csv", f"{rows[0]},type", *(f"{row},{'bus' if ',0001,' in row else 'car'}" for row in rows[1:])
    )
    write_lines(root / "mdfe-dataset.yaml", "columns: {type: attribute}")
    assert prepare_split_from_directory(root).train_attributes["type"].codes.tolist() == [0] * 4 + [1] * 92


def test_veri_attributes_come_from_the_xml_which_may_omit_images(veri_root):
    data = prepare_split_from_directory(veri_root)
    identities = [int(Path(path).name[:4]) for path in data.train.paths]
    for name, class_count in (("colour", 3), ("type", 2)):
        expected = [MISSING_CODE if identity == 1 else identity % class_count for identity in identities]
        labels = data.train_attributes[name]
        assert [int(labels.names[code]) - 1 if code >= 0 else code for code in labels.codes] == expected


def test_metadata_changes_only_the_hash_of_its_own_kind():
    def hash_metadata(**cells):
        root = write_manifest("d", PHOTOS, f"{COLUMNS},type", **{"type": lambda photo: photo.vehicle % 2} | cells)
        write_lines(root / "mdfe-dataset.yaml", "columns: {type: attribute}")
        data = prepare_split_from_directory(root)
        return np.array([data.train_key, *map(data.hash_train_metadata, ([], ["cameras"], ["attributes"]))])

    original = hash_metadata()
    assert original[1] == ""
    assert (hash_metadata(camera=lambda photo: 3 - photo.camera) != original).tolist() == [False, False, True, False]
    assert (hash_metadata(type=lambda photo: photo.vehicle % 3) != original).tolist() == [False, False, False, True]


def test_cameras_are_refused_if_the_training_images_have_none():
    with pytest.raises(InputError, match="declares `cameras`, but the training images have none"):
        prepare_split_from_directory(write_manifest("d", PHOTOS, "path,identity,split")).hash_train_metadata(
            ["cameras"]
        )


def test_demo_has_attributes_and_tracks():
    data = prepare_split(open_dataset(None, Path("cache")), "test", Path("cache"))
    assert {name: len(labels.names) for name, labels in data.train_attributes.items()} == {"colour": 5, "type": 3}
    assert len(set(read_tracks(data.dataset, data.retrieval.images))) == 40 * 3
