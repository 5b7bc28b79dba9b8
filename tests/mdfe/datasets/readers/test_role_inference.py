"""A role is recognised by its values, whatever the column or directory is called."""

import json
from pathlib import Path

import pytest
from PIL import Image

from mdfe.device.resources import hide_progress
from mdfe.errors import InputError
from mdfe.inference.identity_labels import infer_identity_labels
from mdfe.inference.retrieval import collect_image_paths
from tests.support.dataset_errors import apply_suggested_config_line, capture_read_error, count_identities, read_labels
from tests.support.dataset_writers import (
    DEFAULT_COUNTS,
    PHOTOS,
    TEST_PHOTOS,
    Photo,
    filter_by_split,
    get_crop_path,
    read_dataset_counts,
    write_images,
    write_lines,
    write_manifest,
)

TRAIN_PHOTOS = filter_by_split(PHOTOS, "train")
# Three cameras see 6, 8 and 10 different vehicles.
SINGLE_CAMERA = [Photo("train", v, 1 + (v > 6) + (v > 14), frame) for v in range(1, 25) for frame in (0, 1)]


def get_per_camera_identity_number(photo):
    return photo.vehicle - (0, 6, 14)[photo.camera - 1]


def write_manifest_with_columns(root, photos, **cells):
    return write_manifest(root, photos, ",".join(dict.fromkeys(["path", *cells])), **cells)


@pytest.mark.parametrize("name", ["cámara", "pole", "stream_id"])
def test_camera_column_of_any_name_is_refused(name):
    root = write_manifest("d", TEST_PHOTOS, f"path,identity,split,{name}", **{name: lambda p: p.camera})
    apply_suggested_config_line(root, f"'{name}' is not used.* camera")
    assert read_labels(root) == read_labels(write_manifest("e", TEST_PHOTOS))


@pytest.mark.parametrize("identity_column", ["identity", "track_id"])
def test_attributes_that_vary_within_an_identity_are_accepted(identity_column):
    cells = {
        identity_column: lambda p: p.identity,
        "weather": lambda p: ("sun", "rain")[p.frame],
        "checked": lambda p: bool(p.frame),
        "verified": lambda p: p.frame,
        "gain": lambda p: f"1.{p.frame}5",
        "seen": lambda p: f"2024-03-0{p.camera}",
        "shot": lambda p: f"{p.camera}{p.frame}",
    }
    assert count_identities(write_manifest_with_columns("d", TRAIN_PHOTOS, **cells)) == 24


@pytest.mark.parametrize("values", [("a", "b", "c"), ("train", "eval", "eval")])
def test_split_column_of_any_name_is_refused(values):
    names = dict(zip(("train", "query", "gallery"), values, strict=True))
    capture_read_error(
        write_manifest("d", PHOTOS, "path,identity,camera,teil", teil=lambda p: names[p.split]), "'teil'.* split"
    )


def test_suggested_splits_line_keeps_the_declared_splits():
    root = write_manifest("d", PHOTOS, split=lambda p: p.split[0])
    write_lines(root / "mdfe-dataset.yaml", "splits: {t: train, q: query}")
    capture_read_error(root, "splits: {t: train, q: query, g: ROLE}")


@pytest.mark.parametrize("values", [(0, 0, 1), ("", "q", "g")])
def test_suggested_flag_selects_the_queries(values):
    names = dict(zip(("train", "query", "gallery"), values, strict=True))
    cells = {"split": lambda p: "train" if p.split == "train" else "test", "kind": lambda p: names[p.split]}
    root = write_manifest("d", PHOTOS, "path,identity,camera,split,kind", **cells)
    apply_suggested_config_line(root, "'kind' is not used")
    assert read_dataset_counts(root) == DEFAULT_COUNTS


@pytest.mark.parametrize(
    ("name", "get_cell"), [("track_id", lambda p: f"{p.vehicle}{p.camera}"), ("target", lambda p: p.vehicle % 4)]
)
def test_identity_column_of_any_name_is_refused(name, get_cell):
    root = write_manifest_with_columns(
        "d", TRAIN_PHOTOS, camera=lambda p: p.camera, entity=lambda p: p.identity, **{name: get_cell}
    )
    apply_suggested_config_line(root, "'entity' is not used.* identity")
    assert count_identities(root) == 24


@pytest.mark.parametrize("name", ["id", "label", "vehicle_id"])
def test_numbers_that_count_each_cameras_vehicles_are_refused(name):
    root = write_manifest_with_columns(
        "d", SINGLE_CAMERA, camera=lambda p: p.camera, **{name: get_per_camera_identity_number}
    )
    apply_suggested_config_line(root, "occur in several cameras")
    assert count_identities(root) == 24


@pytest.mark.parametrize(
    "pattern",
    [
        "cam{camera}/{local}/{number}.jpg",
        "{local}_c{camera}_{number}.jpg",
        "exp{camera}/crops/car/{local}/{number}.jpg",
    ],
)
def test_paths_that_count_each_cameras_vehicles_are_refused(pattern):
    root = write_images(
        "d",
        SINGLE_CAMERA,
        lambda p: pattern.format(local=get_per_camera_identity_number(p), number=p.number, **p._asdict()),
    )
    apply_suggested_config_line(root, "", containing="video/identity" if "exp" in pattern else "per-camera")
    assert count_identities(root) == 24


def test_column_of_any_name_in_which_numbers_restart_is_a_video():
    root = write_manifest_with_columns(
        "d", SINGLE_CAMERA, id=get_per_camera_identity_number, camera=lambda p: p.frame, tour=lambda p: p.camera
    )
    apply_suggested_config_line(root, "'tour' is not used.* video")
    apply_suggested_config_line(root, "occur in several videos")
    assert count_identities(root) == 24


def test_identity_that_changes_colour_between_cameras_is_refused():
    cells = {"id": lambda p: p.vehicle, "camera": lambda p: p.camera, "colour": lambda p: (p.vehicle + p.camera) % 5}
    apply_suggested_config_line(write_manifest_with_columns("d", TRAIN_PHOTOS, **cells), "occur in several cameras")
    assert count_identities("d") == 48


def test_video_directories_are_videos_for_any_identity_column():
    root = write_manifest_with_columns(
        "d", TRAIN_PHOTOS, path=lambda p: f"video_{p.camera}/{p.number}.jpg", label=lambda p: p.vehicle
    )
    apply_suggested_config_line(root, "occur in several videos")
    assert count_identities(root) == 48


def test_numbered_directories_deep_inside_an_identity_are_accepted():
    assert (
        count_identities(write_images("d", TRAIN_PHOTOS, lambda p: f"{p.identity}/images/{p.camera}/{p.frame}.jpg"))
        == 24
    )


def test_videos_inside_track_directories_are_not_merged():
    root = write_images("d", TRAIN_PHOTOS, lambda p: f"track_{p.vehicle}/video{p.camera}/{p.frame}.jpg")
    assert count_identities(root) == 48


@pytest.mark.parametrize("value", ["#Н/Д", "#¡VALOR!", "not available", "no_id", "UNK", "-999", "np.nan", "NA"])
def test_rare_missing_value_is_not_a_vehicle(value):
    root = write_manifest("d", TRAIN_PHOTOS, identity=lambda p: value if p in TRAIN_PHOTOS[::40] else p.identity)
    apply_suggested_config_line(root, "missing value")
    assert count_identities(root) == 24


def test_integer_that_is_also_written_as_a_float_is_one_identity():
    assert count_identities(write_manifest("d", TRAIN_PHOTOS, identity=lambda p: f"{p.vehicle}{'.0' * p.frame}")) == 24


def write_frames(header, format_box):
    """Each 64×48 frame has the box 20×30 at (x, y) = (30 + camera, 2 + frame)."""
    Path("d/crops").mkdir(parents=True)
    for photo in TEST_PHOTOS:
        Image.new("RGB", (64, 48)).save(f"d/{get_crop_path(photo)}")
    rows = (
        f"{get_crop_path(p)};{p.identity};{p.camera};{p.split};{format_box(30 + p.camera, 2 + p.frame)}"
        for p in TEST_PHOTOS
    )
    write_lines("d/manifest.csv", f"path;identity;camera;split;{header}", *rows)
    return {f"{get_crop_path(p)}#xywh={30 + p.camera},{2 + p.frame},20,30" for p in TEST_PHOTOS}


@pytest.mark.parametrize(
    ("header", "format_box"),
    [
        ("links;oben;rechts;unten", lambda x, y: f"{x};{y};{x + 20};{y + 30}"),
        ("BX;BY;Width;Height", lambda x, y: f"{x};{y};20;30"),
        ("min_row;min_col;max_row;max_col", lambda x, y: f"{y};{x};{y + 30};{x + 20}"),
        ("x_start;x_stop;y_start;y_stop", lambda x, y: f"{x};{x + 20};{y};{y + 30}"),
        ("seen;bbox_0;bbox_1;bbox_2;bbox_3", lambda x, y: f"2024-03-05T10:00;{x};{y};{x + 20};{y + 30}"),
        ("coords", lambda x, y: [x, y, x + 20, y + 30]),
        ("region", lambda x, y: json.dumps({"height": 30, "top": y, "left": x, "width": 20})),
        ("x1;y1;x2;y2;x3;y3;x4;y4", lambda x, y: f"{x};{y};{x + 20};{y};{x + 20};{y + 30};{x};{y + 30}"),
        ("polygon", lambda x, y: [x, y, x + 20, y, x + 20, y + 30, x, y + 30]),
    ],
)
def test_box_of_any_name_is_used_by_the_suggested_line(header, format_box):
    expected = write_frames(header, format_box)
    apply_suggested_config_line("d", "may be the vehicle's box")
    assert {entry.path for entries in read_labels("d").values() for entry in entries} == expected


def test_keys_of_a_box_cell_give_its_format():
    write_frames("bbox", lambda x, y: {"left": 20, "top": 4, "width": 50, "height": 40})
    assert {entry.path.partition("#")[2] for entry in read_labels("d")["query"]} == {"xywh=20,4,44,40"}


@pytest.mark.parametrize("argument", ["d", "d/crops", "d/manifest.csv"])
def test_embedding_and_retrieval_use_the_boxes_of_a_dataset(argument):
    expected = write_frames("x1;y1;x2;y2", lambda x, y: f"{x};{y};{x + 20};{y + 30}")
    paths = collect_image_paths([Path(argument)], hide_progress)
    assert set(paths) == {Path("d", reference).resolve() for reference in expected}
    assert infer_identity_labels(paths, paths, Path("d/crops").resolve(), "auto")[0].keys() == set(paths)


def test_embedding_refuses_ambiguous_boxes():
    write_frames("coords", lambda x, y: [x, y, x + 20, y + 30])
    with pytest.raises(InputError, match="may be the vehicle's box"):
        collect_image_paths([Path("d/crops")], hide_progress)
