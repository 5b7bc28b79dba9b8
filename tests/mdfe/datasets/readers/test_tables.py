"""Lists, flag columns, boxes and name patterns, each compared with a manifest of the same images."""

import io
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from PIL import Image

from mdfe.datasets.decoding import decode_image
from mdfe.datasets.loading import read_dataset
from mdfe.datasets.split_data import prepare_split
from tests.support import dataset_writers
from tests.support.dataset_errors import apply_suggested_config_line, capture_read_error, read_labels
from tests.support.dataset_writers import (
    DEFAULT_COUNTS,
    PHOTOS,
    TEST_PHOTOS,
    filter_by_split,
    get_crop_path,
    read_dataset_counts,
    read_dataset_summary,
    score_dataset,
    write_images,
    write_lines,
    write_manifest,
)

FRAME_SIZE, CROP_SIZE = 64, 16


@pytest.fixture
def expected_scores():
    return pytest.approx(score_dataset(write_manifest("expected", TEST_PHOTOS)))


def write_table(path, header, rows, separator=","):
    write_lines(path, header, *(separator.join(map(str, row)) for row in rows))


def test_msmt17_trains_on_its_validation_list_unless_declared_unused():
    root = dataset_writers.write_msmt17(Path("d"), PHOTOS)
    assert read_dataset_counts(root) == DEFAULT_COUNTS
    write_lines(root / "mdfe-dataset.yaml", "numbering: per-split", "splits: {val: unused}")
    assert read_dataset_counts(root) == ((72, 24), *DEFAULT_COUNTS[1:])


def test_lists_that_divide_a_test_directory_decide(expected_scores):
    root = dataset_writers.make_split_directory_writer(dataset_writers.get_identity_path, ("train", "test", "test"))(
        Path("d"), PHOTOS
    )
    for split in ("train", "query", "gallery"):
        rows = [(dataset_writers.get_identity_path(p), p.vehicle, p.camera) for p in filter_by_split(PHOTOS, split)]
        write_table(root / f"{split}_list.txt", "path pid camid", rows, " ")
    assert (read_dataset_counts(root), score_dataset(root)) == (DEFAULT_COUNTS, expected_scores)


@pytest.mark.parametrize("file_name", ["Ebay_{}.txt", "{}-v2.tsv"])
def test_affixed_lists_decide_over_category_directories(file_name):
    def get_path(photo):
        return f"category_{photo.vehicle % 4}/{photo.number}.JPG"

    root = write_images("d", PHOTOS, get_path)
    for split, photos in (("train", filter_by_split(PHOTOS, "train")), ("test", TEST_PHOTOS), ("info", PHOTOS)):
        rows = [(PHOTOS.index(p), p.vehicle, p.vehicle % 4, get_path(p)) for p in photos]
        write_table(root / file_name.format(split), "image_id class_id super_class_id path", rows, " ")
    assert read_dataset_counts(root) == ((96, 24), (36, 6), (36, 6))
    assert read_dataset_summary(root)["unused"][:2] == [
        f"files: {file_name.format('info')}",
        f"columns of {file_name.format('test')}: image_id, super_class_id",
    ]


def test_mars_junk_is_ignored_and_its_distractors_never_match(expected_scores):
    root = dataset_writers.make_split_directory_writer(lambda p: f"{p.identity}/{p.mars}")(Path("d"), TEST_PHOTOS)
    write_images(root, filter_by_split(PHOTOS, "query"), lambda p: f"gallery/00-1/00-1C{p.camera}T{p.identity}F001.jpg")
    assert (read_dataset_counts(root)[2], score_dataset(root)) == ((24, 6), expected_scores)
    write_lines(root / "mdfe-dataset.yaml", "cameras: none")
    assert read_dataset_counts(root)[2] == (24, 6)
    write_images(root, filter_by_split(PHOTOS, "query")[:2], lambda p: f"query/0000/0000C{p.camera}T0001F001.jpg")
    assert read_dataset_counts(root)[1] == (12, 6)


def test_unknown_file_names_are_read_with_the_suggested_pattern(expected_scores):
    splits = ("image_train", "image_query", "image_gallery")
    root = dataset_writers.make_split_directory_writer(
        lambda p: f"2024030510{p.camera}{p.frame}_{p.camera}_{p.vehicle}.jpg", splits
    )(Path("d"), PHOTOS)
    apply_suggested_config_line(root, "its file name is not like")
    assert (read_dataset_counts(root), score_dataset(root)) == (DEFAULT_COUNTS, expected_scores)
    write_images(root, PHOTOS[:1], lambda p: "image_train/other.jpg")
    capture_read_error(root, "'other.jpg' does not match `names")


def test_pattern_can_give_every_label(expected_scores):
    root = write_images("d", TEST_PHOTOS, lambda p: f"{p.split}-images of {p.camera}/v{p.identity} ({p.frame}).jpg")
    write_lines(root / "mdfe-dataset.yaml", r"names: '(?P<split>\w+)-images of (?P<camera>\d)/v(?P<identity>\d+)'")
    assert score_dataset(root) == expected_scores


@pytest.mark.parametrize(
    ("header", "format_cells"),
    [
        ("split,is_query,is_gallery", lambda train, query: ("train", "", "") if train else ("val", query, not query)),
        ("split,Is Query", lambda train, query: ("train" if train else "test", "YES" if query else "no")),
        ("split,gallery", lambda train, query: ("train", "nan") if train else ("test", float(not query))),
        ("isQuery,isGallery", lambda train, query: (int(query), int(not train and not query))),
        ("is_train,query", lambda train, query: (train, query)),
    ],
)  # fmt: skip
def test_flag_columns_divide_the_test_split(header, format_cells):
    expected = read_labels(write_manifest("d", PHOTOS))
    rows = [
        (p.identity, get_crop_path(p), p.camera, *format_cells(p.split == "train", p.split == "query")) for p in PHOTOS
    ]
    write_table("d/df.csv", f"label,path,camera,{header}", rows)
    assert read_labels("d/df.csv") == expected


def test_image_may_be_both_query_and_gallery():
    root = write_manifest(
        "d",
        TEST_PHOTOS,
        "path,identity,camera,is_query,is_gallery",
        is_query=lambda p: p.frame == 1,
        is_gallery=lambda p: True,
    )
    assert read_dataset_counts(root)[1:] == ((12, 6), (36, 6))
    assert score_dataset(root) == pytest.approx(score_dataset(write_manifest("e", TEST_PHOTOS, split=lambda p: "test")))


@pytest.mark.parametrize(
    ("header", "get_flag", "cause"),
    [
        ("split,is_query", lambda p: p.frame == 0, "the split is 'train', but the row is flagged"),
        ("split,is_query", lambda p: p.split == "gallery", "the split is 'gallery', but is_query"),
        ("camera,is_query", lambda p: p.split == "query", "may be training or test images"),
        ("camera,is_query", lambda p: "maybe" if p.frame else 1, "'is_query' is not used, but could have the role"),
    ],
)
def test_ambiguous_flags_are_refused(header, get_flag, cause):
    capture_read_error(write_manifest("d", PHOTOS, f"path,identity,{header}", is_query=get_flag), cause)


def write_frames(root, photos, get_name=lambda photo: photo.number):
    """Paste each photo into a frame, and return the frame's path and the corner of the photo in it, by photo."""
    frames, positions = {}, {}
    for index, photo in enumerate(photos):
        path = f"frames/{get_name(photo)}.png"
        # Boxes touch all four edges, so only one box format keeps them all inside the frames.
        left, top = 24 * photo.frame, 48 * (photo.camera - 1) + (index % 5 if photo.camera == 1 else 0)
        frame = frames.setdefault(path, Image.new("RGB", (FRAME_SIZE, FRAME_SIZE), (200, 30, 30)))
        frame.paste(Image.open(io.BytesIO(dataset_writers.encode_jpeg(*photo[1:]))), (left, top))
        positions[photo] = path, left, top
    Path(root, "frames").mkdir(parents=True)
    for path, frame in frames.items():
        frame.save(Path(root, path))
    return positions


def write_box_table(root, positions, header, format_box):
    rows = [
        (path, p.identity, p.camera, p.split, *format_box(x, y, CROP_SIZE)) for p, (path, x, y) in positions.items()
    ]
    write_table(Path(root, "manifest.csv"), f"path,label,camera,split,{header}", rows)


BOX_FORMATS = {
    "x_1,x_2,y_1,y_2": lambda x, y, size: (x, x + size, y, y + size),
    "xmin,ymin,xmax,ymax": lambda x, y, size: (x + 0.2, y, x + size, y + size - 0.2),
    "x0,y0,x1,y1": lambda x, y, size: (x, y, x + size, y + size),
    "bb_left,bb_top,bb_width,bb_height": lambda x, y, size: (x, y, size, size),
    "x,y,w,h": lambda x, y, size: (x, y, size, size),
    "X,Y,Width,Height": lambda x, y, size: (x + size / 2, y + size / 2, size, size),
    "bbox": lambda x, y, size: (f'"[{x}, {y}, {size}, {size}]"',),
    "box": lambda x, y, size: (f"{x} {y} {x + size} {y + size}",),
}


@pytest.mark.parametrize("header", BOX_FORMATS)
def test_boxes_crop_whole_frames(expected_scores, header):
    write_box_table("d", write_frames("d", TEST_PHOTOS), header, BOX_FORMATS[header])
    assert score_dataset("d") == expected_scores


def test_frame_may_hold_several_boxes(expected_scores):
    positions = write_frames("d", TEST_PHOTOS, lambda photo: photo.identity)
    write_box_table(
        "d", positions, "cx,cy,w,h", lambda x, y, size: np.array([x + size / 2, y + size / 2, size, size]) / FRAME_SIZE
    )
    assert (score_dataset("d"), read_dataset_summary("d")["problems"]) == (expected_scores, [])
    reference = read_dataset(Path("d")).tests["test"].images[0].path
    assert np.array_equal(
        decode_image(Path("d", reference), 16), decode_image(Path("expected", get_crop_path(TEST_PHOTOS[0])), 16)
    )


def test_moving_a_box_changes_the_key():
    positions, keys = write_frames("d", filter_by_split(PHOTOS, "train")[:8]), set()
    for offset in (0, 1):
        write_box_table(
            "d", positions, "x1,y1,x2,y2", lambda x, y, size, offset=offset: (x + offset, y, x + size, y + size)
        )
        keys.add(prepare_split(read_dataset(Path("d")), "test", Path("cache"), require_test=False).train_key)
    assert len(keys) == 2


@pytest.mark.parametrize(
    ("header", "format_box", "cause"),
    [
        ("x1,y1,x2,y2", lambda x, y, size: np.array([x, y, x + size, y + size]) / FRAME_SIZE, "fractions of the image"),
        ("bbox_0,bbox_1,bbox_2,bbox_3", BOX_FORMATS["x0,y0,x1,y1"], "may be the vehicle's box"),
        ("gt_x1,gt_y1,gt_x2,gt_y2", BOX_FORMATS["x0,y0,x1,y1"], "may be the vehicle's box"),
    ],
)
def test_ambiguous_boxes_are_refused_with_a_suggested_line(expected_scores, header, format_box, cause):
    write_box_table("d", write_frames("d", TEST_PHOTOS), header, format_box)
    apply_suggested_config_line("d", cause)
    assert score_dataset("d") == expected_scores


@pytest.mark.parametrize(
    ("last_box", "cause"),
    [(("", 0, 9, 9), "line 37: .* four numbers"), ((9, 0, 9, 9), "line 37: .* contains no pixel")],
)
def test_invalid_box_is_named(last_box, cause):
    positions = write_frames("d", TEST_PHOTOS)
    boxes = iter([(1, 1, 20, 20)] * (len(TEST_PHOTOS) - 1) + [last_box])
    write_box_table("d", positions, "x1,y1,x2,y2", lambda *_: next(boxes))
    capture_read_error("d", cause)


@pytest.mark.parametrize("source_size", [CROP_SIZE, 90], ids=["as cut", "resized"])
@pytest.mark.parametrize("header", ["x_1,x_2,y_1,y_2", "x,y,w,h", "bbox"])
def test_crops_may_record_their_source_box(header, source_size):
    expected = read_labels(write_manifest("d", TEST_PHOTOS))
    positions = {p: (get_crop_path(p), 7 * index, 3 * index) for index, p in enumerate(TEST_PHOTOS)}
    write_box_table("d", positions, header, lambda x, y, _: BOX_FORMATS[header](x, y, source_size))
    assert read_labels("d") == expected
    assert header.replace(",", ", ") in read_dataset_summary("d")["unused"][0]


def test_parquet_nulls_are_missing_values_and_embedded_images_are_refused():
    columns = {"path": ["a.jpg", "b.jpg", "c.jpg"], "pid": [7.0, 7.0, None], "split": ["train"] * 3}
    pyarrow.parquet.write_table(pyarrow.table(columns), "m.parquet")
    apply_suggested_config_line("m.parquet", "line 3: the identity is empty")
    assert [entry.identity for entry in read_dataset(Path("m.parquet")).train] == ["7", "7"]
    pyarrow.parquet.write_table(pyarrow.table({"image": [{"bytes": b"1", "path": "a.jpg"}], "label": [1]}), "m.parquet")
    capture_read_error("m.parquet", "'image' embeds the images")
    write_lines("m.parquet", "path,identity")
    capture_read_error("m.parquet", "cannot be read as Parquet")


@pytest.mark.parametrize(
    ("name", "mode"),
    [("v.tgz", "w:gz"), ("v.tar.bz2", "w:bz2"), ("v.txz", "w:xz"), ("download", "w"), ("v.bin", "w:gz")],
)
def test_archive_is_refused_with_advice_to_unpack(name, mode):
    with tarfile.open(name, mode) as archive:
        archive.add(write_manifest("d", TEST_PHOTOS[:2]))
    capture_read_error(name, "unpack the archive")
    shutil.rmtree("d")
    if name.startswith("v.t"):
        capture_read_error(".", f"the archive {name}; unpack it")
