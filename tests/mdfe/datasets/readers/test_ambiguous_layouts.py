"""Each input gives the correct labels, or an error with the cause and the config line that resolves it."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mdfe.datasets.decoding import decode_image
from mdfe.datasets.loading import open_dataset, read_dataset
from mdfe.datasets.readers.names import is_distractor, is_junk, parse_file_name_labels
from mdfe.datasets.split_data import prepare_split
from mdfe.errors import InputError
from tests.support import dataset_writers, lookalikes
from tests.support.commands import run_command
from tests.support.dataset_writers import (
    DEFAULT_COUNTS,
    PHOTOS,
    TEST_PHOTOS,
    Photo,
    filter_by_split,
    get_identity_path,
    make_split_directory_writer,
    read_dataset_counts,
    read_dataset_summary,
    score_dataset,
    write_images,
    write_lines,
    write_manifest,
)

TRAIN_PHOTOS = filter_by_split(PHOTOS, "train")


@pytest.fixture
def expected_scores():
    return score_dataset(write_manifest("twin", PHOTOS))


@pytest.fixture
def expected_scores_without_cameras():
    return score_dataset(write_manifest("plain twin", PHOTOS, "path,identity,split"))


def apply_config_advice(root, cause, **words):
    """Write the config line that the error message gives, with `words` replaced in it."""
    with pytest.raises(InputError, match=cause) as raised:
        score_dataset(root)
    line, path = re.search(r"write the line `(.*?)` into (.*?\.yaml)", str(raised.value)).groups()
    for old, new in words.items():
        line = line.replace(old, new)
    write_lines(path, line)


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("0123_c007_00012345_0.jpg", ("0123", "007")),
        ("-1_c3s2_000451_03.jpg", ("-1", "3")),
        ("0001_C2_f0046182.JPG", ("0001", "2")),
        ("12_c4.png", ("12", "4")),
        ("20240101_cam2_1.jpg", None),
        ("0001_c2a9f.jpg", None),
    ],
)
def test_labels_in_names(name, labels):
    assert parse_file_name_labels(name) == labels


def test_junk_and_distractors_are_distinguished_from_identities():
    assert [is_junk(name) for name in ("-1", "-001", "-1.0", "1", "-10")] == [True, True, True, False, False]
    assert [is_distractor(name) for name in ("0000_c1s1_000001_01.jpg", "0000_c001_1_0.jpg")] == [True, False]


def test_cameras_in_names_count_inside_identity_directories(expected_scores, expected_scores_without_cameras):
    root = make_split_directory_writer(lambda p: f"{p.identity}/{p.veri}")(Path("d"), PHOTOS)
    assert score_dataset(root) == expected_scores
    assert expected_scores["Rank1"] < expected_scores_without_cameras["Rank1"] == 100
    assert read_dataset_summary(root)["cameras_from"] == "file names"
    write_images(root, TEST_PHOTOS[-1:], lambda p: f"gallery/{p.identity}/extra.jpg").joinpath(
        f"gallery/0036/{TEST_PHOTOS[-1].veri}"
    ).unlink()
    apply_config_advice(root, "extra.jpg has no camera in its name")
    assert score_dataset(root) == expected_scores_without_cameras


def test_junk_is_ignored_and_distractors_never_match(expected_scores):
    decoys = [photo._replace(split="gallery", frame=5) for photo in filter_by_split(PHOTOS, "query")]
    root = dataset_writers.write_market(Path("d"), PHOTOS)
    write_images(root, decoys, lambda p: f"bounding_box_test/-1_c{p.camera}s1_{p.number}_01.jpg")
    assert (read_dataset_counts(root), score_dataset(root)) == (DEFAULT_COUNTS, expected_scores)
    for directory in ("bounding_box_test", "query"):
        write_images(root, decoys, lambda p, directory=directory: f"{directory}/0000_c{p.camera}s1_{p.number}_01.jpg")
    assert read_dataset_counts(root) == (*DEFAULT_COUNTS[:2], (36, 7))
    assert score_dataset(root) == score_dataset(
        write_manifest("m", PHOTOS + decoys, identity=lambda p: p.number if p in decoys else p.vehicle)
    )
    assert score_dataset(root)["Rank1"] == 0

    write_images("flat", TRAIN_PHOTOS, lambda p: p.market)
    write_images("flat", decoys, lambda p: f"0000_c{p.camera}s1_{p.number}_01.jpg")
    assert read_dataset_counts("flat") == ((76, 19), (10, 5), (32, 6))


def test_junk_in_a_manifest_is_ignored(expected_scores):
    junk = [photo._replace(vehicle=900 + photo.vehicle) for photo in PHOTOS[::5]]
    root = write_manifest("d", PHOTOS + junk, identity=lambda p: -1 if p in junk else p.identity)
    assert (read_dataset_counts(root), score_dataset(root)) == (DEFAULT_COUNTS, expected_scores)
    assert f"junk (identity -1): {len(junk)} images" in read_dataset_summary(root)["notes"][0]


@pytest.mark.parametrize("directory_names", [("north", "south"), ("2024-03-01", "2024-03-02")])
def test_top_directories_that_may_be_cameras_are_not_read_as_identities(directory_names):
    root = write_images("d", TRAIN_PHOTOS, lambda p: f"{directory_names[p.camera - 1]}/{p.identity}/{p.frame}.jpg")
    apply_config_advice(root, "top-level directories may be cameras")
    assert read_dataset_counts(root) == ((76, 19), (10, 5), (20, 5))
    assert score_dataset(root) == pytest.approx(
        score_dataset(write_manifest("m", TRAIN_PHOTOS, "path,identity,camera"))
    )


def test_directories_inside_identities_stay_part_of_them():
    root = write_images("d", TRAIN_PHOTOS, lambda p: f"c{p.identity}/track {p.vehicle}-{p.camera}/{p.frame}.jpg")
    apply_config_advice(root, "ambiguous which directory", **{"camera/identity": "identity"})
    assert read_dataset_counts(root) == ((76, 19), (20, 5), (20, 5))
    assert read_dataset_counts(
        write_images("e", TRAIN_PHOTOS, lambda p: f"car {p.identity}/track {p.number}/1.jpg")
    ) == read_dataset_counts(root)


def test_directories_that_disagree_with_the_names_are_refused(expected_scores):
    root = make_split_directory_writer(lambda p: f"batch {p.vehicle % 2}/{p.veri}")(Path("d"), PHOTOS)
    apply_config_advice(root, "do not agree")
    assert score_dataset(root) == expected_scores


def test_single_camera_counts_as_no_cameras():
    root = write_manifest("d", TRAIN_PHOTOS, "path,identity,camera", camera=lambda p: "gate")
    assert score_dataset(root) == score_dataset(write_manifest("m", TRAIN_PHOTOS, "path,identity"))
    assert "camera 'gate', so they count as having no cameras" in read_dataset_summary(root)["notes"][0]


def test_tracks_that_never_leave_their_camera_are_refused(expected_scores_without_cameras):
    root = write_manifest("d", PHOTOS, camera=lambda p: p.vehicle % 3)
    apply_config_advice(root, "no query has a match")
    assert score_dataset(root) == expected_scores_without_cameras
    unsplit = write_manifest("e", PHOTOS, "path,identity,camera", camera=lambda p: p.vehicle % 3)
    apply_config_advice(unsplit, "no test split can be made")
    assert read_dataset_counts(unsplit)[0][1] == 24


def test_numbering_that_restarts_can_be_declared(expected_scores_without_cameras):
    root = make_split_directory_writer(lambda p: f"{p.vehicle % 30}/{p.number}.jpg")(Path("d"), PHOTOS)
    apply_config_advice(root, "6 identities are in both training and test.*numbering restarts in each split")
    assert (read_dataset_counts(root), score_dataset(root)) == (DEFAULT_COUNTS, expected_scores_without_cameras)


def test_validation_directory_needs_a_declared_role(expected_scores_without_cameras):
    extra = [Photo("", 50, 1, frame) for frame in range(3)]
    root = write_images(
        make_split_directory_writer(get_identity_path)(Path("d"), PHOTOS),
        extra,
        lambda p: f"Val/{get_identity_path(p)}",
    )
    assert read_dataset_counts(root) == DEFAULT_COUNTS
    assert "'Val' is not used" in read_dataset_summary(root)["notes"][0]
    write_lines(root / "mdfe-dataset.yaml", "splits: {val: train}")
    assert read_dataset_counts(root)[0] == (99, 25)

    root = make_split_directory_writer(get_identity_path, ("train", "query", "val"))(Path("e"), PHOTOS)
    apply_config_advice(root, "'val' may be training images, or the test split", ROLE="gallery")
    assert score_dataset(root) == expected_scores_without_cameras
    root = make_split_directory_writer(get_identity_path, ("train", "asked, 01", "gallery"))(Path("f"), PHOTOS)
    apply_config_advice(root, "split 'asked, 01' is not known", ROLE="query")
    assert score_dataset(root) == expected_scores_without_cameras


def test_train_all_replaces_its_two_parts(expected_scores):
    root = make_split_directory_writer(lambda p: f"{p.identity}/{p.market}", ("train_all", "query", "gallery"))(
        Path("d"), PHOTOS
    )
    write_images(root, TRAIN_PHOTOS, lambda p: f"{'train' if p.frame else 'val'}/{p.identity}/{p.market}")
    write_images(root, TEST_PHOTOS, lambda p: f"multi-query/{p.identity}/{p.market}")
    assert (read_dataset_counts(root), score_dataset(root)) == (DEFAULT_COUNTS, expected_scores)


def test_test_split_without_queries_is_ranked_against_itself():
    root = make_split_directory_writer(lambda p: p.veri, ("train", "test", "test"))(Path("d"), PHOTOS)
    assert read_dataset_counts(root) == ((96, 24), (12, 6), (36, 6))
    assert "names no queries" in read_dataset_summary(root)["notes"][0]


def test_lists_label_flat_split_directories_and_may_have_a_split_column(expected_scores):
    root = make_split_directory_writer(lambda p: f"{p.number}.jpg", ("train", "test", "test"))(Path("d"), PHOTOS)
    for name, photos in (("train", TRAIN_PHOTOS), ("test", TEST_PHOTOS)):
        write_lines(
            root / f"{name}.csv",
            "image;label;cam;subset",
            *(f"{p.number}.jpg;{p.vehicle};{p.camera};{p.split}" for p in photos),
        )
    assert (read_dataset_counts(root), score_dataset(root)) == (DEFAULT_COUNTS, expected_scores)


def test_list_that_a_spreadsheet_has_saved_still_agrees_with_the_others(expected_scores):
    root = dataset_writers.write_split_lists_dataset(Path("d"), PHOTOS)
    rows = [f"{dataset_writers.get_crop_path(p)},{p.vehicle},{p.camera}.0" for p in filter_by_split(PHOTOS, "query")]
    write_lines(root / "query.csv", "path,id,camera", *rows)
    assert score_dataset(root) == expected_scores
    write_lines(root / "query.csv", "path,id,camera", *rows, "crops/other.jpg,1,1.0")
    with pytest.raises(InputError, match="in both training and test, such as '0001'"):
        read_dataset(root)


def test_lists_that_are_ambiguous_are_refused():
    root = dataset_writers.write_split_lists_dataset(Path("d"), PHOTOS)
    write_lines(root / "query.csv", "path,id", "crops/003112.jpg,0031")
    with pytest.raises(InputError, match=r"query\.csv has no cameras, while gallery\.csv has"):
        read_dataset(root)
    write_lines(root / "query.csv", "crops/003112.jpg,0031,1")
    with pytest.raises(InputError, match=r"query\.csv: no header"):
        read_dataset(root)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("numbring: per-split", "did you mean 'numbering'"),
        ("cameras: no", "cameras: 'no' is not known"),
        ("splits: {val: galery}", "did you mean 'gallery'"),
        ("splits: val", "expected names and roles"),
    ],
)
def test_errors_of_the_config_are_named(line, message):
    write_lines(write_manifest("d", TEST_PHOTOS) / "mdfe-dataset.yaml", line)
    with pytest.raises(InputError, match=message):
        read_dataset(Path("d"))


def test_config_in_the_wrong_directory_are_not_ignored():
    write_manifest("d/inner", TEST_PHOTOS)
    write_lines("d/mdfe-dataset.yaml", "cameras: none")
    with pytest.raises(InputError, match=r"move it into .*d/inner"):
        read_dataset(Path("d"))


def test_veriwild_has_a_test_per_list():
    root = dataset_writers.write_veriwild(Path("d"), PHOTOS)
    for end in (".txt", "_query.txt"):
        shutil.copyfile(root / f"train_test_split/test_3000{end}", root / f"train_test_split/test_10000{end}")
    dataset = read_dataset(root)
    assert (dataset.name, list(dataset.tests)) == ("VERI-Wild", ["3000", "10000"])
    write_lines(root / "train_test_split/vehicle_info.txt", "0001/000110;1")
    with pytest.raises(InputError, match=r"0001/000111\.jpg is not in vehicle_info"):
        read_dataset(root)


def test_cityflow_trains_and_validates_without_a_test_score():
    dataset = read_dataset(dataset_writers.write_cityflow(Path("d"), PHOTOS, ["train"]))
    assert read_dataset_counts("d") == ((96, 24), (0, 0), (0, 0))
    assert len(prepare_split(dataset, "validation", Path("cache")).scored.paths) == 80
    data = prepare_split(dataset, "test", Path("cache"), require_test=False)
    assert (len(data.train.paths), list(data.scored.paths), list(data.retrieval.draws)) == (96, [], [])
    with pytest.raises(InputError, match="no labelled query and gallery"):
        prepare_split(dataset, "test", Path("cache"))
    output = run_command("mdfe.datasets", "d").stdout
    assert "Identities come from the XML labels. Cameras come from the XML labels." in output
    assert "no test score" in output
    assert "No problem found" not in output


@pytest.mark.parametrize(
    ("photos", "limit"),
    [
        (TRAIN_PHOTOS[:12] + TEST_PHOTOS, "only 3 of the 8 training identities"),
        (TRAIN_PHOTOS[::4] + TEST_PHOTOS, "No training identity has two images"),
        (TRAIN_PHOTOS[:60] + TEST_PHOTOS, "validation holds out 20"),
    ],
)
def test_data_that_cannot_train_reports_a_limit(photos, limit):
    assert limit in read_dataset_summary(write_manifest("d", photos))["limits"][0]


def test_partial_veri_has_its_own_name():
    dataset = read_dataset(dataset_writers.write_veri776(Path("d"), PHOTOS))
    assert (dataset.name, dataset.layout, dataset.whole_benchmark) == ("part of VeRi-776", "veri776-part", False)


@pytest.mark.parametrize("workspace", ["runs", "my results", "."])
def test_workspace_and_the_cache_are_not_data(tmp_path, workspace):
    root = write_images(tmp_path / "d", TRAIN_PHOTOS, get_identity_path)
    expected = read_dataset(root)
    open_dataset(None, root / "any cache")
    for name in ("matches.png", "reports/a/curves.png", "mlflow-artifacts/a/1/artifacts/curves.png"):
        lookalikes.write_image(root / workspace / name)
    for name in ("matches.csv", "reports/a/index.html", "reports/a/curves.pdf"):
        write_lines(root / workspace / name, "")
    assert read_dataset(root).train == expected.train


def test_high_bit_depth_pixels_are_scaled_and_other_suffixes_are_not_dropped():
    grey = np.arange(256, dtype=np.uint8).reshape(16, 16)
    wide = (grey.astype(np.uint16) * 257).astype(">u2")
    root = write_images("d", TRAIN_PHOTOS, lambda p: f"train/{get_identity_path(p)}")
    (directory := root / "train/odd").mkdir()
    (directory / "grey.ppm").write_bytes(b"P5 16 16 65535 " + wide.tobytes())
    (directory / "ten bits.pgm").write_bytes(b"P5 16 16 1020 " + (wide // 257 * 4).astype(">u2").tobytes())
    (directory / "colour.ppm").write_bytes(b"P6 16 16 65535 " + wide.repeat(3).tobytes())
    Image.fromarray(grey / np.float32(255)).save(directory / "unit.tif")
    Image.fromarray(grey.astype(np.float32)).save(directory / "floats.tif")
    Image.fromarray(grey.astype(np.int32)).save(directory / "integers.tif")
    Image.fromarray(wide.astype(np.uint16)).save(directory / "wide.png")
    Image.fromarray(grey).save(directory / "web.jfif", "JPEG", quality=100)
    assert read_dataset_counts(root)[0] == (104, 25)
    for path in directory.iterdir():
        assert np.abs(decode_image(path, 16) - grey[..., None].astype(int)).max() <= 1, path

    Image.fromarray(grey).save(directory / "moving.gif")
    for name, values in (
        ("centred", grey / np.float32(128) - 1),
        ("bright", grey / np.float32(200)),
        ("deep", wide.astype(np.int32)),
    ):
        Image.fromarray(values).save(directory / f"{name}.tif")
    (problem,) = read_dataset_summary(root)["problems"]
    assert re.findall(r"odd/(\w+)\.", problem) == ["bright", "centred", "deep", "moving"]
