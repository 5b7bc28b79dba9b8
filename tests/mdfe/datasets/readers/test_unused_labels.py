"""Whatever a reader does not use is reported, and refused if it could change the result."""

import json
import pickle
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

from mdfe.datasets import dataset
from mdfe.datasets.loading import read_dataset
from mdfe.datasets.readers import label_files
from mdfe.datasets.split_data import prepare_split
from mdfe.errors import InputError
from tests.support import dataset_writers
from tests.support.dataset_errors import apply_suggested_config_line, capture_read_error, count_identities, read_labels
from tests.support.dataset_writers import (
    DEFAULT_COUNTS,
    PHOTOS,
    TEST_PHOTOS,
    filter_by_split,
    get_identity_path,
    read_dataset_counts,
    read_dataset_summary,
    score_dataset,
    write_images,
    write_lines,
    write_manifest,
)

TRAIN_PHOTOS = filter_by_split(PHOTOS, "train")


def write_table(path, header, rows, separator=","):
    write_lines(
        path, *[header.replace(",", separator)] * bool(header), *(separator.join(map(str, row)) for row in rows)
    )


def make_table_writer(header, get_cells, photos=TRAIN_PHOTOS):
    return lambda path: write_table(path, header, [(get_identity_path(p), *get_cells(p)) for p in photos])


def write_workbook(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as workbook:
        workbook.writestr(
            "xl/sharedStrings.xml", "".join(f"<si><t>{get_identity_path(p)}</t></si>" for p in TRAIN_PHOTOS)
        )


CONFLICTING_FILES = {
    "labels.csv": make_table_writer("path,identity", lambda p: [p.vehicle // 2]),
    "meta/where.tsv": make_table_writer("image,cam", lambda p: [p.camera]),
    "protocol.csv": make_table_writer("file,subset", lambda p: ["train" if p.vehicle < 20 else "test"]),
    "detections.csv": make_table_writer("path,xmin,ymin,xmax,ymax", lambda p: [2, 2, 9, 9]),
    "export.csv": make_table_writer("image,choice", lambda p: [f"{p.vehicle}-{p.camera}"]),
    "all.txt": make_table_writer("", lambda p: [p.vehicle, p.camera]),
    "keep.txt": make_table_writer("", lambda p: [], TRAIN_PHOTOS[::2]),
    "coco.json": lambda path: write_lines(
        path, json.dumps({"images": [{"file_name": get_identity_path(p)} for p in TRAIN_PHOTOS]})
    ),
    "ids.json": lambda path: write_lines(
        path, json.dumps({"train": ["0001", "0002", "0003"], "test": ["0004", "0005"]})
    ),
    "test_ids.txt": lambda path: write_lines(path, "0001", "0002", "0003"),
    "links.csv": lambda path: write_table(path, "id,plate", [(p.identity, p.vehicle // 2) for p in TRAIN_PHOTOS[::4]]),
    "stems.txt": lambda path: write_lines(path, *(f"{p.number} {p.vehicle}" for p in TRAIN_PHOTOS)),
    "gt/gt.txt": lambda path: write_lines(path, *(f"{frame},1,10,10,30,30,1" for frame in range(9))),
    "unicode.txt": lambda path: path.write_text(
        "\r\n".join(f"{get_identity_path(p)}\t1" for p in TRAIN_PHOTOS), "utf-16"
    ),
    "data.pkl": lambda path: path.write_bytes(pickle.dumps([get_identity_path(p) for p in TRAIN_PHOTOS])),
    "query_IDX.mat": lambda path: path.write_bytes(b"MATLAB 5.0 MAT-file\x8f\x01"),
    "Book1.xlsx": write_workbook,
    "0001/000110.xml": lambda path: write_lines(path, "<bndbox><xmin>3</xmin></bndbox>"),
}
HARMLESS_FILES = {
    "labels.csv": make_table_writer("path,identity", lambda p: [f"car {p.vehicle}"]),
    "attributes.csv": make_table_writer("path,colour,score", lambda p: ["red" if p.frame else "blue", f"0.{p.number}"]),
    "files.txt": make_table_writer("", lambda p: []),
    "vehicles.csv": lambda path: write_table(path, "id,make", [(p.identity, "Ford") for p in TRAIN_PHOTOS[::4]]),
    "train.txt": lambda path: write_lines(
        path, "Collected in March.", "See 0001/000110.jpg for an example of the light."
    ),
    "train_log.csv": lambda path: write_table(path, "epoch,loss", [(epoch, 1 / epoch) for epoch in range(1, 30)]),
    "space.yaml": lambda path: write_lines(path, "split: test", "vary: {r: [4, 8]}"),
}


@pytest.fixture(scope="module")
def identity_directories(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("identities"), TRAIN_PHOTOS, get_identity_path)


@pytest.mark.parametrize("name", CONFLICTING_FILES)
def test_file_that_could_change_the_labels_is_refused_until_ignored(identity_directories, name):
    root = Path(shutil.copytree(identity_directories, "d"))
    CONFLICTING_FILES[name](root / name)
    apply_suggested_config_line(root, re.escape(name), containing="unused")
    assert read_labels(root) == read_labels(identity_directories)
    assert read_dataset_summary(root)["unused"][0] == f"files: {name}"


@pytest.mark.parametrize("name", HARMLESS_FILES)
def test_file_that_changes_nothing_is_only_reported(identity_directories, name):
    root = Path(shutil.copytree(identity_directories, "d"))
    HARMLESS_FILES[name](root / name)
    assert read_labels(root) == read_labels(identity_directories)
    assert read_dataset_summary(root)["unused"][0] == f"files: {name}"


@pytest.mark.parametrize(
    "get_path", [lambda p: f"images/type {p.vehicle % 3}/{p.number}.jpg", dataset_writers.get_crop_path]
)
def test_suggested_line_makes_a_table_the_manifest(get_path):
    root = write_manifest("d", PHOTOS, path=get_path)
    expected = read_labels(root)
    (root / "annotations").mkdir()
    (root / "manifest.csv").rename(root / "annotations/Labels.csv")
    apply_suggested_config_line(root, "Labels.csv")
    assert read_labels(root) == expected


def test_suggested_line_makes_tables_the_lists():
    root = dataset_writers.make_split_directory_writer(
        lambda p: f"type {p.vehicle % 2 + 2 * (p.split == 'train')}/{p.number}.jpg"
    )(Path("d"), PHOTOS)
    for split in ("train", "query", "gallery"):
        rows = [
            (f"type {p.vehicle % 2 + 2 * (split == 'train')}/{p.number}.jpg", p.vehicle)
            for p in filter_by_split(PHOTOS, split)
        ]
        write_table(root / f"lists/{split}.txt", "", rows, "\t")
    apply_suggested_config_line(root, "lists/query.txt gives another identity")
    assert read_dataset_counts(root) == DEFAULT_COUNTS


def test_large_file_is_compared_by_samples_from_all_of_it(identity_directories, monkeypatch):
    monkeypatch.setattr(label_files, "SAMPLE_BYTES", 1600)
    monkeypatch.setattr(label_files, "MAX_COMPLETE_BYTES", 1600)
    root = Path(shutil.copytree(identity_directories, "d"))
    make_table_writer("path,identity", lambda p: [p.vehicle])(root / "labels.csv")
    assert count_identities(root) == 24
    make_table_writer("path,identity", lambda p: [min(p.vehicle, 21)])(root / "labels.csv")
    capture_read_error(root, "labels.csv gives another identity")


def test_table_given_by_name_may_have_alternatives_but_no_supplement():
    root = write_manifest("d", PHOTOS, "path,identity,split")
    write_table(
        root / "other.csv", "path,identity", [(dataset_writers.get_crop_path(p), p.vehicle // 2) for p in PHOTOS]
    )
    assert count_identities(root / "manifest.csv") == 30
    write_table(root / "cameras.csv", "path,camera", [(dataset_writers.get_crop_path(p), p.camera) for p in PHOTOS])
    capture_read_error(root / "manifest.csv", "cameras.csv gives another camera")


def test_cache_inside_the_dataset_is_not_a_label_file(identity_directories):
    root = Path(shutil.copytree(identity_directories, "d")).resolve()
    prepare_split(read_dataset(root), "test", root / "model/cache")
    assert not any(line.startswith("files") for line in read_dataset_summary(root)["unused"])


def test_public_dataset_keeps_its_own_files_and_a_whole_one_any(monkeypatch):
    root = dataset_writers.write_veri776(Path("d"), PHOTOS)
    write_lines(root / "name_train.txt", *(p.veri for p in TRAIN_PHOTOS[4:]))
    write_lines(root / "test_track.txt", *(f"0031_c001_t0001 {p.veri} " for p in TEST_PHOTOS))
    assert read_dataset_summary(root)["unused"][0] == "files: name_train.txt"
    write_lines(root / "keypoints.txt", *(f"{p.veri} 3 4 5" for p in TRAIN_PHOTOS))
    capture_read_error(root, "keypoints.txt")
    monkeypatch.setitem(dataset.BENCHMARK_SIZES, "VeRi-776", ((96,), 12, 24))
    assert read_dataset_counts(root) == DEFAULT_COUNTS


@pytest.mark.parametrize(
    ("header", "name", "get_cell"),
    [
        ("path,identity,split", "sensor", lambda p: p.camera),
        ("path,identity,split", "where", lambda p: f"cam{p.camera}"),
        ("path,identity,camera", "protocol", lambda p: p.split),
        ("path,label,camera,split", "plate", lambda p: p.identity),
        ("path,label,camera,split", "answer", lambda p: p.identity),
        ("path,camera,split,identity", "global_id", lambda p: p.identity),
    ],
)
def test_column_with_a_possible_role_is_used_by_the_suggested_line(header, name, get_cell):
    cells = {name: get_cell, "label": lambda p: p.vehicle % 2}
    if name == "global_id":
        cells["identity"] = lambda p: f"{p.identity}-{p.camera}"
    root = write_manifest("d", TEST_PHOTOS, f"{header},{name}", **cells)
    apply_suggested_config_line(root, f"the column '{name}' is not used")
    assert score_dataset(root) == score_dataset(write_manifest("e", TEST_PHOTOS))


def test_column_of_any_name_that_divides_the_test_split_is_refused():
    cells = {"split": lambda p: "train" if p.split == "train" else "test", "anchor": lambda p: int(p.split == "query")}
    root = write_manifest("d", PHOTOS, "path,identity,camera,split,anchor", **cells)
    apply_suggested_config_line(root, "'anchor' is not used")
    assert read_dataset_counts(root) == DEFAULT_COUNTS


def test_suggested_lines_keep_the_entries_that_are_already_declared():
    cells = {
        "who": lambda p: p.identity,
        "sensor": lambda p: p.camera,
        "step": lambda p: p.split.replace("query", "ask"),
    }
    root = write_manifest("d", TEST_PHOTOS, "path,who,sensor,split", **cells)
    apply_suggested_config_line(root, "is known to be the identity")
    apply_suggested_config_line(root, "replacing its `columns` line")
    assert read_labels(root) == read_labels(write_manifest("e", TEST_PHOTOS))


def test_columns_without_a_header_are_named_by_number():
    expected = read_labels(write_manifest("d", TEST_PHOTOS))
    write_table(
        "d/manifest.csv",
        "",
        [(p.camera, dataset_writers.get_crop_path(p), p.identity, p.split) for p in TEST_PHOTOS],
        ";",
    )
    write_lines("d/mdfe-dataset.yaml", "columns: {1: camera, 3: identity, 4: split}")
    assert read_labels("d") == expected


def test_ordinary_columns_are_only_reported():
    cells = {
        "colour": lambda p: ("red", "blue")[p.vehicle % 2],
        "type": lambda p: ("bus", "car")[p.vehicle % 2],
        "plate": lambda p: f"AB {p.vehicle}" if p.frame else "",
        "track_id": lambda p: f"{p.vehicle}{p.camera}",
        "camera_model": lambda p: f"M{p.frame}",
        "timestamp": lambda p: f"2024-03-05 10:0{p.frame}",
        "confidence": lambda p: f"0.{p.number}",
        "width": lambda p: 16,
        "height": lambda p: 16,
    }
    root = write_manifest("d", PHOTOS, f"path,identity,camera,split,frame,{','.join(cells)}", **cells)
    assert read_labels(root) == read_labels(write_manifest("e", PHOTOS))
    del cells["track_id"]  # It gives the tracks.
    assert read_dataset_summary(root)["unused"][0] == f"columns of manifest.csv: frame, {', '.join(cells)}"


@pytest.mark.parametrize(
    "pattern",
    [
        "cam{camera}_{frame}.jpg",
        "{frame}-C0{camera}.jpg",
        "{identity}_{camera}_00{frame}.jpg",
        "0{camera}-{identity}{frame}.jpg",
        "camera_{letter} {frame}.jpg",
    ],
)
def test_camera_field_is_used_by_the_suggested_line(pattern):
    def get_path(p):
        return f"{p.identity}/" + pattern.format(identity=p.identity, letter="_ab"[p.camera], **p._asdict())

    root = dataset_writers.make_split_directory_writer(get_path)(Path("d"), TEST_PHOTOS)
    apply_suggested_config_line(root, "could be the camera")
    assert score_dataset(root) == score_dataset(write_manifest("e", TEST_PHOTOS))
    write_lines(root / "mdfe-dataset.yaml", "names: unused")
    assert not read_dataset(root).cameras_from


def test_camera_directories_and_split_fields_in_a_manifest_are_not_ignored():
    root = write_manifest("d", TEST_PHOTOS, "path,identity,split", path=lambda p: f"cam_{p.camera}/{p.number}.jpg")
    apply_suggested_config_line(root, "could be the camera")
    expected = score_dataset(write_manifest("e", TEST_PHOTOS))
    assert score_dataset(root) == expected
    root = write_manifest("f", TEST_PHOTOS, "path,identity,camera", path=lambda p: f"{p.number}_{p.split}.jpg")
    apply_suggested_config_line(root, "could be the split")
    assert score_dataset(root) == expected


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("mdfe-dataset.yaml.txt", "cameras: none", "rename it to mdfe-dataset.yaml"),
        ("mdfe_dataset.yml", "cameras: none", "rename it to mdfe-dataset.yaml"),
        ("mdfe-dataset.yaml", "columns: {camra: camera}", "no column 'camra'; did you mean 'camera'"),
        ("mdfe-dataset.yaml", "columns: {camera: identity, split: identity}", "both 'camera' and 'split'"),
        ("mdfe-dataset.yaml", "columns: {camera: left}", "names only left of a box"),
        ("mdfe-dataset.yaml", "cameras: none\nCameras: none", "duplicate key"),
        ("mdfe-dataset.yaml", "names: '(?P<id>.)'", "the group 'id' is not known"),
        ("mdfe-dataset.yaml", "names: '(?P<identity>'", "invalid regular expression"),
        ("mdfe-dataset.yaml", "numbering: [global, per-video]", "keep one"),
        ("mdfe-dataset.yaml", "numbering: per-video", "needs several videos"),
        ("mdfe-dataset.yaml", "files: {absent.csv: manifest}", "absent.csv: No such file"),
        ("mdfe-dataset.yaml", "boxes: crop", "needs box columns"),
    ],
)
def test_declaration_without_effect_is_refused(name, text, cause):
    write_lines(write_manifest("d", TEST_PHOTOS[:14]) / name, text)
    capture_read_error("d", cause)


def test_unclosed_quote_does_not_swallow_rows():
    root = write_manifest(
        "d", TEST_PHOTOS, "path,identity,split,note", note=lambda p: '"wheel' if p == TEST_PHOTOS[-5] else ""
    )
    capture_read_error(root, "line 33: a quote is not closed")


# By role: column names, and how a row's cell follows from the photo.
ROLE_COLUMNS = {
    "camera": (["camera", "cam_no", "Camera Name", "sensor_id", "cctv", "view", "channel"], lambda p: f"k{p.camera}"),
    "split": (["split", "Subset", "usage", "protocol", "eval_split", "group"], lambda p: p.split),
    "identity": (["global_id", "true_label", "vehicle_id", "license_plate", "reid", "instance"], lambda p: p.identity),
}


def get_label_partitions(root):
    """Return the photos of each split, grouped by identity and by camera: labels matter only as groups."""
    labels = read_labels(root)
    groups = {}
    for split, entries in labels.items():
        for entry in entries:
            for key in (("split", split), ("identity", entry.identity), ("camera", entry.camera)):
                groups.setdefault(key, set()).add(Path(entry.path).stem)
    return {(role, name if role == "split" else "", frozenset(stems)) for (role, name), stems in groups.items()}


@pytest.fixture(scope="module")
def clean_dataset(tmp_path_factory):
    return write_manifest(tmp_path_factory.mktemp("clean"), PHOTOS)


@pytest.mark.parametrize("seed", range(120))
def test_addition_gives_the_true_labels_or_a_refusal_that_names_it(clean_dataset, seed):
    """The manifest lacks one true label, or has a second numbering instead, and the addition supplies the truth."""
    generator = np.random.default_rng(seed)
    root = Path("d")
    root.mkdir()
    (root / "crops").symlink_to(clean_dataset / "crops")
    columns = {
        "path": dataset_writers.get_crop_path,
        "label": lambda p: p.identity,
        "camera": lambda p: p.camera,
        "split": lambda p: p.split,
    }
    role, as_file = generator.choice([*ROLE_COLUMNS, "video"]), generator.random() < 0.5
    if role == "video":  # Numbers restart after every `period` vehicles, on each side of the split.
        period = generator.integers(2, 6)
        columns[generator.choice(["track_id", "id", "object_id", "label"])] = columns.pop("label")
        identity_name = next(reversed(columns))
        columns[identity_name] = lambda p: p.vehicle % period + 100 * (p.split != "train")
        name, get_cell = (
            generator.choice(["video", "seq", "Clip Name", "sceneId", "recording"]),
            lambda p: f"r{p.vehicle // period}",
        )
    else:
        name, get_cell = generator.choice(ROLE_COLUMNS[role][0]), ROLE_COLUMNS[role][1]
        if role == "identity":  # A second numbering: one label per vehicle and camera, or per pair of vehicles.
            columns["label"] = generator.choice([lambda p: f"{p.vehicle}/{p.camera}", lambda p: (p.vehicle - 1) // 2])
        else:
            del columns[role]
    added = {"path": dataset_writers.get_crop_path, name: get_cell}
    tables = {"manifest.csv": columns | ({} if as_file else added)}
    if as_file:
        name = generator.choice(["extra.csv", "meta/more.tsv", "annotations/v2.txt", "info.json"])
        tables[name] = added
    for file, cells in tables.items():
        rows = [[get(photo) for get in cells.values()] for photo in PHOTOS]
        if file.endswith(".json"):
            write_lines(root / file, json.dumps([dict(zip(cells, row, strict=True)) for row in rows], default=str))
        else:
            write_table(root / file, ",".join(cells), rows, generator.choice([",", ";", "\t"]))
    try:
        result = get_label_partitions(root)
    except InputError as error:
        result = str(error)
    if isinstance(result, str):
        assert name in result
    else:
        assert result == get_label_partitions(clean_dataset), tables
