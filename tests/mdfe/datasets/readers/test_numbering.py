"""Track numbers, missing values and row numbers are never taken for global identities."""

from pathlib import Path

import numpy as np
import pytest

from mdfe.datasets.loading import read_dataset
from mdfe.datasets.splits import describe_missing_cameras
from mdfe.recipe import Recipe
from mdfe.training.sampler import IdentitySampler, describe_epoch_coverage, estimate_images_per_epoch
from tests.support.dataset_errors import apply_suggested_config_line, capture_read_error, count_identities, read_labels
from tests.support.dataset_writers import (
    PHOTOS,
    TEST_PHOTOS,
    filter_by_split,
    get_crop_path,
    read_dataset_summary,
    write_images,
    write_lines,
    write_manifest,
)

TRAIN_PHOTOS = filter_by_split(PHOTOS, "train")
TRACKS_PER_VIDEO = 8


def get_video(photo):
    return (photo.vehicle - 1) // TRACKS_PER_VIDEO


def get_track(photo):
    return (photo.vehicle - 1) % TRACKS_PER_VIDEO + 1


def write_track_manifest(identity_column, group_column, first_track=1, **cells):
    cells = {
        identity_column: lambda p: get_track(p) + first_track - 1,
        group_column: lambda p: f"junction-{get_video(p)}",
    } | cells
    return write_manifest("d", TRAIN_PHOTOS, ",".join(dict.fromkeys(["path", *cells])), **cells)


@pytest.mark.parametrize(
    ("identity_column", "video_column"), [("track_id", "video"), ("objectId", "Sequence Name"), ("trackid", "source")]
)
def test_track_numbers_that_start_at_one_in_each_video_are_separate_identities(identity_column, video_column):
    root = write_track_manifest(identity_column, video_column)
    assert count_identities(root) == 24
    assert "Track numbers restart in each video" in read_dataset_summary(root)["notes"][0]
    write_lines(root / "mdfe-dataset.yaml", "numbering: global")
    assert count_identities(root) == TRACKS_PER_VIDEO


@pytest.mark.parametrize(
    ("identity_column", "group_column", "first_track"),
    [("track_id", "video", 5), ("track_id", "camera", 1), ("id", "clip", 5), ("vehicle_id", "scene_id", 1)],
)
def test_numbers_that_may_restart_are_refused_until_their_scope_is_declared(identity_column, group_column, first_track):
    root = write_track_manifest(identity_column, group_column, first_track)
    apply_suggested_config_line(root, f"8 identities from the column '{identity_column}' .* occur in several")
    assert count_identities(root) == 24
    assert read_dataset_summary(root)["problems"] == []


def test_directories_are_videos_for_a_table_of_tracks():
    root = write_manifest(
        "d", TRAIN_PHOTOS, "path,track", path=lambda p: f"day {get_video(p)}/{p.number}.jpg", track=get_track
    )
    apply_suggested_config_line(root, "occur in several videos")
    assert count_identities(root) == 24


@pytest.mark.parametrize(
    ("header", "get_path"),
    [
        ("path,track_id,drive", get_crop_path),
        ("path,track_id", lambda p: f"north{get_video(p)}_{get_track(p)}_{p.number}.jpg"),
    ],
)
def test_video_of_any_name_is_found_by_its_values(header, get_path):
    root = write_manifest("d", TRAIN_PHOTOS, header, path=get_path, track_id=get_track, drive=get_video)
    apply_suggested_config_line(root, "is not used, but could .* video")
    assert count_identities(root) == 24


def test_category_directories_are_not_identities():
    root = write_images(
        "d", TRAIN_PHOTOS, lambda p: f"{'abcdef'[p.vehicle % 6]}/440{p.identity}_{2 * p.camera + p.frame}.jpg"
    )
    apply_suggested_config_line(root, "could be the identity")
    assert count_identities(root) == 24


def test_scopes_combine():
    def get_split(photo):
        return "train" if photo.split == "train" else "test"

    root = write_manifest(
        "d", PHOTOS, "path,id,video,split", id=get_track, video=lambda p: get_video(p) % 3, split=get_split
    )
    apply_suggested_config_line(root, "occur in several videos")
    apply_suggested_config_line(root, "in both training and test")
    assert count_identities(root) == 30


@pytest.mark.parametrize(
    ("pattern", "refusal_count"),
    [
        ("video_{video}/track_{track}/{number}.jpg", 0),
        ("MOT17-0{video}/{track}/{number}.jpg", 0),
        ("cam{video}/track_{track}/{number}.jpg", 1),
        ("junction {video}/{track}/{number}.jpg", 1),
        ("clip{video}/{track}_{number}.jpg", 2),
        ("junction {video}/{track}_{number}.jpg", 2),
        ("junction {video}/id{track}_{number}.jpg", 2),
    ],
)
def test_tracks_in_directories_are_never_merged(pattern, refusal_count):
    root = write_images(
        "d", TRAIN_PHOTOS, lambda p: pattern.format(video=get_video(p), track=get_track(p), number=p.number)
    )
    for _ in range(refusal_count):
        apply_suggested_config_line(
            root, "", containing="video/identity" if pattern.startswith("junction {video}/{track}/") else ""
        )
    assert count_identities(root) == 24


@pytest.mark.parametrize(
    "value", ["#N/A", "NaN", "nan", "NULL", "None", "n/a", "<NA>", "#VALUE!", "\\N", "-", "Unknown", "NA", ""]
)
def test_missing_identity_is_not_a_vehicle(value):
    unlabelled = TRAIN_PHOTOS[::7]
    root = write_manifest("d", PHOTOS, identity=lambda p: value if p in unlabelled else p.identity)
    apply_suggested_config_line(root, "missing value|the identity is empty")
    assert read_labels(root) == read_labels(write_manifest("e", [p for p in PHOTOS if p not in unlabelled]))


def test_missing_camera_is_not_a_camera():
    capture_read_error(
        write_manifest("d", TEST_PHOTOS, camera=lambda p: "#N/A" if p == TEST_PHOTOS[3] else p.camera),
        "missing value '#N/A'",
    )
    assert not read_dataset(write_manifest("e", TEST_PHOTOS, camera=lambda p: "#N/A")).cameras_from


def test_identity_that_a_spreadsheet_has_rounded_is_refused():
    capture_read_error(write_manifest("d", TEST_PHOTOS, identity=lambda p: "2.02403E+13"), "a spreadsheet has rounded")


def test_id_that_is_unique_per_row_is_not_the_identity():
    cells = {
        "id": TRAIN_PHOTOS.index,
        "choice": lambda p: f"vehicle {p.vehicle}",
        "annotator": lambda p: 1,
        "label": lambda p: p.identity,
    }
    assert count_identities(write_manifest("d", TRAIN_PHOTOS, "id,label,path", **cells)) == 24
    root = write_manifest("e", TRAIN_PHOTOS, "annotator,choice,id,path", **cells)
    apply_suggested_config_line(root, "the column 'id' is unique per row")
    assert count_identities(root) == 24


def test_score_without_cameras_gets_a_note():
    root = write_manifest("d", PHOTOS, camera=lambda p: p.camera if p.split == "train" else -1)
    assert describe_missing_cameras(read_dataset(root), "validation") == []
    assert any("neighbouring frames count as matches" in note for note in read_dataset_summary(root)["notes"])
    assert describe_missing_cameras(read_dataset(Path(write_manifest("e", TEST_PHOTOS)))) == []


def test_epoch_that_omits_many_images_is_reported():
    (note,) = describe_epoch_coverage(np.array([300, 300, 300] + [3] * 37), [Recipe(), Recipe(lr=0.1)])
    assert "about 188 of the 1,011 training images (19%)" in note
    assert describe_epoch_coverage(np.full(40, 8), [Recipe()]) == []


@pytest.mark.parametrize("seed", range(12))
def test_estimate_of_images_per_epoch_agrees_with_the_sampler(seed):
    generator = np.random.default_rng(seed)
    image_counts = generator.zipf(generator.uniform(1.3, 2), generator.integers(40, 200)).clip(1, 400)
    instances, step_count = generator.choice([2, 4]), generator.choice([0, 0, 150])
    labels = np.repeat(np.arange(len(image_counts)), image_counts)
    batches = IdentitySampler(labels, 32, instances).sample_epoch(generator, step_count)
    estimate = estimate_images_per_epoch(image_counts, 32, instances, step_count)
    assert estimate == pytest.approx(len(np.unique(batches)), rel=0.05)
