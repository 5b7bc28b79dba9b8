"""One set of photos, written in any layout. A photo's bytes do not depend on its path."""

import functools
import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet
from PIL import Image

from mdfe.datasets.cache import load_cached_pixels
from mdfe.datasets.loading import read_dataset
from mdfe.datasets.split_data import ImageSet, fill_cameras_and_require_matches, get_default_test_task, prepare_split
from mdfe.datasets.summary import summarize_and_validate_dataset
from mdfe.device.resources import hide_progress
from mdfe.inference.evaluation import evaluate_features

DEFAULT_COUNTS = (96, 24), (12, 6), (24, 6)


class Photo(NamedTuple):
    split: str
    vehicle: int
    camera: int
    frame: int

    @property
    def identity(self):
        return f"{self.vehicle:04d}"

    @property
    def number(self):
        return f"{self.vehicle:04d}{self.camera}{self.frame}"

    @property
    def veri(self):
        return f"{self.identity}_c00{self.camera}_0000000{self.frame}_0.jpg"

    @property
    def market(self):
        return f"{self.identity}_c{self.camera}s2_00000{self.frame}_01.jpg"

    @property
    def mars(self):
        return f"{self.identity}C{self.camera}T000{self.camera}F00{self.frame}.jpg"

    @property
    def duke(self):
        return f"{self.identity}_c{self.camera}_f000000{self.frame}.jpg"


PHOTOS = [
    Photo(split, vehicle, camera, frame)
    for split, vehicles, frames in (
        ("train", range(1, 25), (0, 1)),
        ("query", range(31, 37), (2,)),
        ("gallery", range(31, 37), (0, 1)),
    )
    for vehicle in vehicles
    for camera in (1, 2)
    for frame in frames
]
TEST_PHOTOS = [photo for photo in PHOTOS if photo.split != "train"]


@functools.cache
def encode_jpeg(vehicle, camera, frame):
    """The camera changes the pixels much more than the frame does, so ignoring cameras raises the scores."""
    seeds = ((abs(vehicle),), (abs(vehicle), camera, 0), (abs(vehicle), camera, frame, 1))
    layers = [np.random.default_rng([len(seed), *seed]).random((3, 3, 3)) for seed in seeds]
    pixels = np.tensordot((90, 155, 10), layers, 1).astype(np.uint8)
    Image.fromarray(pixels).resize((16, 16)).save(file := io.BytesIO(), "JPEG", quality=95)
    return file.getvalue()


def write_images(root, photos, get_path):
    for photo in photos:
        path = Path(root, get_path(photo))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode_jpeg(*photo[1:]))
    return Path(root)


def write_lines(path, *rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(f"{row}\n" for row in rows))


def filter_by_split(photos, split):
    return [photo for photo in photos if photo.split == split]


def map_splits_to_directory_names(*directories):
    return dict(zip(("train", "query", "gallery"), directories, strict=True))


def get_crop_path(photo):
    return f"crops/{photo.number}.jpg"


def write_manifest(root, photos, header="path,identity,camera,split", **changes):
    def format_cell(photo, column):
        return str(changes[column](photo) if column in changes else getattr(photo, column))

    changes = {"path": get_crop_path} | changes
    rows = (",".join(format_cell(photo, column) for column in header.split(",")) for photo in photos)
    write_lines(Path(root, "manifest.csv"), header, *rows)
    return write_images(root, photos, changes["path"])


def write_veri776(root, photos):
    write_lines(root / "train_label.xml", '<?xml version="1.0" encoding="gb2312" ?>')
    return write_images(
        root, photos, lambda p: f"image_{map_splits_to_directory_names('train', 'query', 'test')[p.split]}/{p.veri}"
    )


def write_market(root, photos, spelling="market"):
    directories = map_splits_to_directory_names("bounding_box_train", "query", "bounding_box_test")
    write_images(root, photos[-2:], lambda p: f"gt_bbox/{p.market}")
    return write_images(root, photos, lambda p: f"{directories[p.split]}/{getattr(p, spelling)}")


def write_vric(root, photos):
    parts = map_splits_to_directory_names("train", "probe", "gallery")
    for split in {photo.split for photo in photos}:
        write_lines(
            root / f"vric_{parts[split]}.txt",
            *(f"M_{p.number}.jpg {p.vehicle} {p.camera}" for p in filter_by_split(photos, split)),
        )
    return write_images(root, photos, lambda p: f"{parts[p.split]}_images/M_{p.number}.jpg")


def write_vehicleid(root, photos):
    for name, split_photos in (
        ("train_list", filter_by_split(photos, "train")),
        ("test_list_800", filter_by_split(photos, "query") + filter_by_split(photos, "gallery")),
    ):
        if split_photos:
            write_lines(root / "train_test_split" / f"{name}.txt", *(f"{p.number} {p.vehicle}" for p in split_photos))
    return write_images(root, photos, lambda p: f"image/{p.number}.jpg")


def write_veriwild(root, photos, is_second_release=False):
    directory = root / "train_test_split"
    files = (
        map_splits_to_directory_names("train_list_start0", "test_3000_id_query", "test_3000_id")
        if is_second_release
        else map_splits_to_directory_names("train_list", "test_3000_query", "test_3000")
    )
    write_lines(
        directory / "vehicle_info.txt",
        "id/image;Camera ID;Time;Model",
        *(f"{p.identity}/{p.number};{p.camera};2018-03-01 09:00:00;A B" for p in photos),
    )
    for split in {photo.split for photo in photos}:
        split_photos = filter_by_split(photos, split)
        rest = {
            p: f".jpg {p.vehicle - min(split_photos).vehicle} {p.camera}" if is_second_release else ""
            for p in split_photos
        }
        write_lines(directory / f"{files[split]}.txt", *(f"{p.identity}/{p.number}{rest[p]}" for p in split_photos))
    return write_images(root, photos, lambda p: f"images/{p.identity}/{p.number}.jpg")


def write_msmt17(root, photos, directories=("train", "test")):
    """Labels restart at 0 in the test split, and each training identity's frame 1 on camera 2 is in list_val.txt."""
    rows = {}
    for directory, side in zip(
        directories, (filter_by_split(photos, "train"), [p for p in photos if p.split != "train"]), strict=True
    ):
        labels = {vehicle: label for label, vehicle in enumerate(sorted({p.vehicle for p in side}))}
        for p in side:
            label = labels[p.vehicle]
            path = f"{label:04d}/{label:04d}_{p.camera}0{p.frame}_0{p.camera}_0303morning_0015_0.jpg"
            write_images(root, [p], lambda _, path=f"{directory}/{path}": path)
            split = "val" if (p.split, p.camera, p.frame) == ("train", 2, 1) else p.split
            rows.setdefault(split, []).append(f"{path} {label}")
    for split, split_rows in rows.items():
        write_lines(root / f"list_{split}.txt", *split_rows)
    return root


def write_mixed_veriwild(root, photos):
    """Write the first release's training list with the later release's test lists."""
    write_veriwild(root, photos, is_second_release=True)
    if training := filter_by_split(photos, "train"):
        (root / "train_test_split/train_list_start0.txt").unlink()
        write_lines(root / "train_test_split/train_list.txt", *(f"{p.identity}/{p.number}" for p in training))
    return root


def write_parquet(root, photos):
    columns = {
        "path": [get_crop_path(p) for p in photos],
        "label": [p.identity for p in photos],
        "camera": [float(p.camera) for p in photos],
        "split": pyarrow.array([p.split for p in photos]).dictionary_encode(),
    }
    write_images(root, photos, get_crop_path)
    pyarrow.parquet.write_table(pyarrow.table(columns), root / "manifest.parquet")
    return root


def write_cityflow(root, photos, labelled=("train", "query", "gallery")):
    parts = map_splits_to_directory_names("train", "query", "test")
    for split in labelled:
        items = (
            f'<Item cameraID="c00{p.camera}" imageName="{p.number}.jpg" vehicleID="{p.identity}"/>'
            for p in filter_by_split(photos, split)
        )
        write_lines(
            root / f"{parts[split]}_label.xml",
            '<?xml version="1.0" encoding="gb2312"?>',
            "<Images><Items>",
            *items,
            "</Items></Images>",
        )
    return write_images(root, photos, lambda p: f"image_{parts[p.split]}/{p.number}.jpg")


def write_split_lists_dataset(
    root, photos, header="path,id,camera", files=("train.csv", "query.csv", "gallery.csv"), separator=","
):
    width = len(header.split(separator)) if header else 2
    for split in {photo.split for photo in photos}:
        rows = (
            separator.join([get_crop_path(p), p.identity, str(p.camera)][:width])
            for p in filter_by_split(photos, split)
        )
        write_lines(root / map_splits_to_directory_names(*files)[split], *[header][: bool(header)], *rows)
    return write_images(root, photos, get_crop_path)


def make_split_directory_writer(get_path, splits=("train", "query", "gallery")):
    return lambda root, photos: write_images(
        root, photos, lambda p: f"{map_splits_to_directory_names(*splits)[p.split]}/{get_path(p)}"
    )


def make_unsplit_writer(get_path):
    return lambda root, photos: write_images(root, photos, get_path)


def get_identity_path(photo):
    return f"{photo.identity}/{photo.number}.jpg"


# By variant name: the layout that is reported, and the writer.
WITH_CAMERAS = {
    "manifest": ("manifest", write_manifest),
    "manifest of named files": (
        "manifest",
        functools.partial(write_manifest, header="path,identity,split", path=lambda p: f"x/{p.duke}"),
    ),
    "veri776": ("veri776-part", write_veri776),
    "market": ("market", write_market),
    "duke": ("market", functools.partial(write_market, spelling="duke")),
    "vric": ("vric", write_vric),
    "veriwild": ("veriwild", write_veriwild),
    "later veriwild": ("veriwild", functools.partial(write_veriwild, is_second_release=True)),
    "mixed veriwild": ("veriwild", write_mixed_veriwild),
    "msmt17": ("msmt17", write_msmt17),
    "msmt17 v2": ("msmt17", functools.partial(write_msmt17, directories=("mask_train_v2", "mask_test_v2"))),
    "mars names": (
        "folders",
        make_split_directory_writer(lambda p: f"{p.identity}/{p.mars}", ("bbox_train", "query", "bbox_test")),
    ),
    "parquet": ("manifest", write_parquet),
    "cityflow": ("cityflow", write_cityflow),
    "lists": ("lists", write_split_lists_dataset),
    "text lists": (
        "lists",
        functools.partial(
            write_split_lists_dataset,
            header="img pid camid",
            files=("list_train.txt", "Probe.txt", "TEST.txt"),
            separator=" ",
        ),
    ),
    "named files in identity directories": (
        "folders",
        make_split_directory_writer(lambda p: f"car {p.vehicle}/{p.veri}"),
    ),
    "named files in camera directories": (
        "folders",
        make_split_directory_writer(lambda p: f"gate {p.camera}/{p.market}"),
    ),
    "flat splits": (
        "folders",
        make_split_directory_writer(lambda p: p.duke.upper(), ("Training", "PROBE", "test_images")),
    ),
    "wrapped splits": (
        "folders",
        make_split_directory_writer(lambda p: f"images/{p.veri}", ("train", "test/query", "test/gallery")),
    ),
    "cameras in identity directories": (
        "folders",
        make_split_directory_writer(lambda p: f"{p.identity}/cam{p.camera}/{p.frame}.jpg"),
    ),
}
WITHOUT_CAMERAS = {
    "manifest without cameras": ("manifest", functools.partial(write_manifest, header="path,identity,split")),
    "zeros for cameras": ("manifest", functools.partial(write_manifest, camera=lambda p: 0)),
    "minus ones for cameras": ("manifest", functools.partial(write_manifest, camera=lambda p: -1)),
    "lists without cameras": ("lists", functools.partial(write_split_lists_dataset, header="path,id")),
    "lists without headers": (
        "lists",
        functools.partial(
            write_split_lists_dataset, header="", files=("train.txt", "query.txt", "gallery.txt"), separator=" "
        ),
    ),
    "identity directories": ("folders", make_split_directory_writer(get_identity_path)),
}
WITHOUT_SPLITS = {
    "manifest without splits": ("manifest", functools.partial(write_manifest, header="path,identity,camera")),
    "flat names": ("folders", make_unsplit_writer(lambda p: f"{p.identity}_c{p.camera}_{p.frame}.jpg")),
    "named files by identity": ("folders", make_unsplit_writer(lambda p: f"{p.vehicle}/{p.market}")),
    "camera, then identity": (
        "folders",
        make_unsplit_writer(lambda p: f"cam_{'_abc'[p.camera]}/{p.identity}/{p.frame}.jpg"),
    ),
    "identity, then camera": (
        "folders",
        make_unsplit_writer(lambda p: f"{p.identity}/Camera {p.camera}/{p.frame}.jpg"),
    ),
}


def prepare_split_from_directory(root, split="test"):
    return prepare_split(read_dataset(Path(root).resolve()), split, Path("cache"))


def read_dataset_summary(root):
    return summarize_and_validate_dataset(read_dataset(Path(root).resolve()), hide_progress)


def read_dataset_counts(root):
    summary = read_dataset_summary(root)
    return tuple((summary[part]["images"], summary[part]["identities"]) for part in ("train", "query", "gallery"))


def score_images(images, retrieval):
    """Return the scores of a model whose feature is the image at 3×3 pixels."""
    features = load_cached_pixels(images, 3, Path("cache")).reshape(len(images.paths), -1).astype(np.float32) - 128
    return evaluate_features(features / np.linalg.norm(features, axis=1)[:, None], retrieval)["scores"]


def score_dataset(root):
    dataset = read_dataset(Path(root).resolve())
    test = get_default_test_task(dataset)
    images = ImageSet.from_entries(dataset.root, test.images, Path("cache"), hide_progress)
    return score_images(images, fill_cameras_and_require_matches(test, images))
