"""Readers for the layouts of public datasets.

Each `is_*` function accepts a directory on one marker of the layout, so that an incomplete copy is reported as such
rather than read as another layout.
"""

import functools
import re
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

from mdfe.cli.formatting import format_count
from mdfe.datasets.dataset import Dataset, DatasetLabels, EntriesBySplit, ImageEntry, RetrievalTask, identify_benchmark
from mdfe.datasets.dataset_config import format_config_advice, format_config_mapping_line, read_dataset_config
from mdfe.datasets.readers.assembly import assemble_dataset
from mdfe.datasets.readers.directories import read_benchmark_directory_labels
from mdfe.datasets.readers.file_listing import (
    LowercaseNames,
    is_image,
    iter_image_paths,
    map_lowercase_names,
    normalize_label,
    normalize_path,
    read_text,
)
from mdfe.datasets.readers.label_files import read_text_sample
from mdfe.datasets.readers.names import MSMT17_NAME, parse_file_name_labels
from mdfe.datasets.splits import make_single_gallery_task
from mdfe.errors import InputError

VERI_DIRECTORIES = {"image_train": "train", "image_query": "query", "image_test": "gallery"}
VERI_TRACK_FILE, VERI_ATTRIBUTE_FILE = "test_track.txt", "train_label.xml"  # `annotations` reads these on demand.
MARKET_DIRECTORIES = {"bounding_box_train": "train", "query": "query", "bounding_box_test": "gallery"}
CITYFLOW_SPLITS = {"train": "train", "query": "query", "test": "gallery"}
CITYFLOW_FIELDS = ("imageName", "vehicleID", "cameraID")
VRIC_SPLITS = {"train": "train", "probe": "query", "gallery": "gallery"}
VEHICLEID_LISTS = {"train": "train_list.txt", **{size: f"test_list_{size}.txt" for size in ("800", "1600", "2400")}}
VERIWILD_SIZES = ("3000", "5000", "10000")
VERIWILD_INFO_FILE = "vehicle_info.txt"
_MSMT17_TRAIN_DIRECTORIES, _MSMT17_TEST_DIRECTORIES = ("train", "mask_train_v2"), ("test", "mask_test_v2")
# Each list's default role, and the directories that its paths may start at. The benchmark trains on `val` too.
MSMT17_LISTS = {
    "train": ("train", _MSMT17_TRAIN_DIRECTORIES),
    "val": ("train", _MSMT17_TRAIN_DIRECTORIES),
    "query": ("query", _MSMT17_TEST_DIRECTORIES),
    "gallery": ("gallery", _MSMT17_TEST_DIRECTORIES),
}
_LABELLED_LINE = re.compile(r"^\S+([ \t,;]+\d+){2}", re.MULTILINE)
_NUMERIC_STEM = re.compile(r"\d+([/\\]\d+)?")


def is_veri776(directory: Path, names: LowercaseNames) -> bool:
    """With `image_gallery` or `image_probe`, it is another dataset that has a directory per split."""
    return not names.keys().isdisjoint(VERI_DIRECTORIES) and names.keys().isdisjoint(("image_gallery", "image_probe"))


def read_veri776(root: Path, names: LowercaseNames) -> Dataset:
    """Read the directories, not the lists: in the common copy, the lists omit one identity."""
    labels = read_benchmark_directory_labels(root, names, VERI_DIRECTORIES)
    labels.label_files += [names[name] for name in (VERI_TRACK_FILE, VERI_ATTRIBUTE_FILE) if name in names]
    dataset = assemble_dataset("VeRi-776", "veri776", root, labels)
    if identify_benchmark(dataset.train, dataset.tests) == "VeRi-776" and dataset.cameras_from:
        return dataset
    note = "This has VeRi-776's layout but not all of its data, so scores do not compare with published ones."
    return replace(dataset, name="part of VeRi-776", layout="veri776-part", notes=[*dataset.notes, note])


def is_market(directory: Path, names: LowercaseNames) -> bool:
    return "bounding_box_test" in names and names.keys().isdisjoint(("train", "probe", "gallery"))


def read_market(root: Path, names: LowercaseNames) -> Dataset:
    """Read Market-1501's layout, which DukeMTMC-reID and many vehicle datasets share."""
    return assemble_dataset(root.name, "market", root, read_benchmark_directory_labels(root, names, MARKET_DIRECTORIES))


def is_cityflow(directory: Path, names: LowercaseNames) -> bool:
    """VeRi-776 has the same directories and XML file, but also labels in its file names."""
    if "train_label.xml" not in names or "image_train" not in names:
        return False
    paths = iter_image_paths(directory / names["image_train"])
    return not any(parse_file_name_labels(path.rpartition("/")[2]) for path in paths)


def read_cityflow(root: Path, names: LowercaseNames) -> Dataset:
    """Read CityFlow's re-identification track, which usually has labels for the training images only."""
    has_test_labels = "query_label.xml" in names and "test_label.xml" in names
    labels = DatasetLabels({}, "the XML labels", "the XML labels")
    for split in CITYFLOW_SPLITS if has_test_labels else ["train"]:
        directory, file = names.get(f"image_{split}", f"image_{split}"), names[f"{split}_label.xml"]
        items = read_xml_items(root / file, CITYFLOW_FIELDS)
        labels.label_files.append(file)
        labels.splits[CITYFLOW_SPLITS[split]] = [
            ImageEntry(f"{directory}/{name}", item["vehicleID"], item["cameraID"]) for name, item in items.items()
        ]
        if unlisted_count := sum(name not in items for name in iter_image_paths(root / directory)):
            amount = format_count(unlisted_count, "image")
            labels.notes.append(f"Not used: {amount} of {directory}/ that {file} does not list.")
    if not has_test_labels:
        labels.notes.append("CityFlow's query and test images have no labels, so there is no test score.")
    return assemble_dataset("CityFlow", "cityflow", root, labels)


def read_xml_items(path: Path, required_fields: tuple[str, ...] = ("imageName",)) -> dict[str, dict[str, str]]:
    """Return the XML attributes of each `Item` in a label file of VeRi-776 or CityFlow, by `imageName`."""
    try:
        # Passed as text, because the parser rejects the declared encoding gb2312. The file holds only ASCII.
        document = ElementTree.fromstring(read_text(path).lstrip())
    except ElementTree.ParseError as error:
        raise InputError(f"{path}: not valid XML: {error}") from None
    items = {}
    for number, element in enumerate(document.iter("Item"), 1):
        item = {field: normalize_label(value) for field, value in element.items()}
        if missing_field := next((field for field in required_fields if not item.get(field)), None):
            raise InputError(f"{path}: item {number} has no {missing_field}")
        if (name := normalize_path(item["imageName"])) in items:
            raise InputError(f"{path}: {item['imageName']} is listed twice")
        items[name] = item
    if not items:
        raise InputError(f"{path}: lists no image")
    return items


def is_vric(directory: Path, names: LowercaseNames) -> bool:
    return any(f"vric_{split}.txt" in names for split in VRIC_SPLITS)


def read_vric(root: Path, names: LowercaseNames) -> Dataset:
    """Read a directory and a list for each of train, probe and gallery."""
    labels = DatasetLabels({}, "vric_*.txt", "vric_*.txt")
    for split, role in VRIC_SPLITS.items():
        directory, file = (names.get(name, name) for name in (f"{split}_images", f"vric_{split}.txt"))
        if role != "train" or (root / directory).exists():
            rows = _read_numeric_label_list(root, file, "NAME.jpg IDENTITY CAMERA", labels)
            labels.splits[role] = [ImageEntry(f"{directory}/{name}", *numbers) for name, numbers in rows.items()]
    return assemble_dataset("VRIC", "vric", root, labels)


def is_vehicleid(directory: Path, names: LowercaseNames) -> bool:
    return "train_test_split" in names


def read_vehicleid(root: Path, names: LowercaseNames) -> Dataset:
    """Read one image directory, a training list and three test lists. There are no cameras."""
    list_directory, image_directory = names["train_test_split"], names.get("image", "image")
    labels = DatasetLabels({}, f"the lists in {list_directory}/")
    for split, file in VEHICLEID_LISTS.items():
        # A copy may lack the other lists, but the default test list must never change silently.
        if split == "800" or (root / list_directory / file).exists():
            rows = _read_numeric_label_list(root, f"{list_directory}/{file}", "NAME IDENTITY", labels)
            labels.splits[split] = [ImageEntry(f"{image_directory}/{name}", *numbers) for name, numbers in rows.items()]
    return assemble_dataset("VehicleID", "vehicleid", root, labels, _make_vehicleid_tests)


def _make_vehicleid_tests(splits: EntriesBySplit) -> dict[str, RetrievalTask]:
    return {size: make_single_gallery_task(entries) for size, entries in splits.items() if size != "train"}


def is_veriwild(directory: Path, names: LowercaseNames) -> bool:
    list_names = map_lowercase_names(directory / names["train_test_split"]) if "train_test_split" in names else {}
    prefixes = (VERIWILD_INFO_FILE, "train_list_start0", *(f"test_{size}" for size in VERIWILD_SIZES))
    return any(name.startswith(prefixes) for name in list_names)


def read_veriwild(root: Path, names: LowercaseNames) -> Dataset:
    """Read images/IDENTITY/IMAGE.jpg with a training list and three test lists, in either of the two releases."""
    list_directory, image_directory = root / names["train_test_split"], names.get("images", "images")
    list_names = map_lowercase_names(list_directory)
    is_second_release = "test_3000_id.txt" in list_names or "test_3000_id_query.txt" in list_names
    source = f"the lists in {list_directory.name}/"
    labels = DatasetLabels({}, source, source if is_second_release else VERIWILD_INFO_FILE)

    @functools.cache
    def read_cameras() -> dict[str, tuple[str, ...]]:
        file = list_names.get(VERIWILD_INFO_FILE, VERIWILD_INFO_FILE)
        return _read_numeric_label_list(root, f"{list_directory.name}/{file}", "ID/IMAGE CAMERA", labels)

    def read_entries(file: str) -> list[ImageEntry]:
        path, entries = list_directory / list_names.get(file, file), []
        # Copies mix the lists of both releases, so the line format is detected per list.
        has_cameras = (
            (is_second_release or VERIWILD_INFO_FILE not in list_names)
            and file in list_names
            and _LABELLED_LINE.search(read_text_sample(path)[0])
        )
        line_format = "ID/IMAGE.jpg LABEL CAMERA" if has_cameras else "ID/IMAGE"
        for name, cells in _read_numeric_label_list(
            root, f"{list_directory.name}/{path.name}", line_format, labels
        ).items():
            # The second release's training labels restart at 0, so the directory is the identity.
            identity, slash, _ = name.partition("/")
            if not slash or not (numbers := cells or read_cameras().get(name)):
                cause = f"is not in {VERIWILD_INFO_FILE}" if slash else "does not match ID/IMAGE"
                raise InputError(f"{path}: {name} {cause}")
            entries.append(ImageEntry(f"{image_directory}/{name}", sys.intern(identity), numbers[-1]))
        return entries

    train_files = sorted(("train_list.txt", "train_list_start0.txt"), reverse=is_second_release)
    if any(name.startswith("train_list") for name in list_names):
        labels.splits["train"] = read_entries(next(filter(list_names.__contains__, train_files), train_files[0]))
    for size in VERIWILD_SIZES:
        stem = f"test_{size}_id" if is_second_release else f"test_{size}"
        # A copy may lack the larger lists, but the default one must never change silently.
        if size == VERIWILD_SIZES[0] or f"{stem}.txt" in list_names or f"{stem}_query.txt" in list_names:
            labels.splits[f"query {size}"] = read_entries(f"{stem}_query.txt")
            labels.splits[f"gallery {size}"] = read_entries(f"{stem}.txt")
    read_cameras.cache_clear()
    return assemble_dataset("VERI-Wild", "veriwild", root, labels, _make_veriwild_tests)


def _make_veriwild_tests(splits: EntriesBySplit) -> dict[str, RetrievalTask]:
    return {
        size: RetrievalTask.from_query_and_gallery(splits[f"query {size}"], splits[f"gallery {size}"])
        for size in VERIWILD_SIZES
        if f"query {size}" in splits
    }


def is_msmt17(directory: Path, names: LowercaseNames) -> bool:
    """Other datasets have lists of the same names, so the first line must have MSMT17's format."""
    files = [names[name] for split in MSMT17_LISTS if (name := f"list_{split}.txt") in names]
    if not files or names.keys().isdisjoint(_MSMT17_TRAIN_DIRECTORIES + _MSMT17_TEST_DIRECTORIES):
        return False
    cells = read_text_sample(directory / files[0])[0].lstrip().partition("\n")[0].replace("\\", "/").split()
    return len(cells) == 2 and cells[0].count("/") == 1 and bool(MSMT17_NAME.match(cells[0].partition("/")[2]))


def read_msmt17(root: Path, names: LowercaseNames) -> Dataset:
    """Read either version: a training and a test directory, four lists, and cameras in the file names."""
    declared_roles = read_dataset_config(root).splits
    labels = DatasetLabels({}, "list_*.txt", scopes=("per-split",))
    for split, (default_role, directories) in MSMT17_LISTS.items():
        file = names.get(f"list_{split}.txt", f"list_{split}.txt")
        role = declared_roles.get(split) or declared_roles.get(f"list_{split}") or default_role
        directory = next((names[name] for name in directories if name in names), None)
        if role == "unused" or directory is None or (split == "val" and file.lower() not in names):
            continue
        rows = _read_numeric_label_list(root, file, "PATH IDENTITY", labels)
        # Zero-padded like the directory names, so that identities sort as they do without the lists.
        entries = (ImageEntry(f"{directory}/{path}", identity.zfill(4)) for path, (identity,) in rows.items())
        labels.splits.setdefault(role, []).extend(entries)
        if split == "val" and role == "train":
            line = format_config_mapping_line(root, "splits", {"val": "unused"})
            labels.notes.append(f"{file} is trained on too. To exclude it, {format_config_advice(root, line)}")
    return assemble_dataset("MSMT17", "msmt17", root, labels)


def _read_numeric_label_list(
    root: Path, file: str, line_format: str, labels: DatasetLabels
) -> dict[str, tuple[str, ...]]:
    """Return the numbers that follow each image in `file`, and record the file and its unused columns in `labels`.

    `line_format` has one word per column. Lines above the first row are a title or header.
    """
    path, has_unused_columns = root / file, False
    column_count = len(line_format.split())
    rows: dict[str, tuple[str, ...]] = {}
    parse_numbers = functools.cache(_normalize_integer_cells)  # Labels repeat, so their rows share one tuple.
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        cells = line.replace('"', "").replace(",", " ").replace(";", " ").split(None, column_count)
        if not cells or cells[0][0] == "#":
            continue
        if _NUMERIC_STEM.fullmatch(cells[0]):
            name = cells[0].replace("\\", "/") + ".jpg"
        elif is_image(cells[0]):
            name = normalize_path(cells[0])
        elif rows or (len(cells) >= column_count > 1 and cells[1].isdecimal()):
            name = ""
        else:
            continue
        if not name or len(cells) < column_count or (numbers := parse_numbers(*cells[1:column_count])) is None:
            raise InputError(f"{path}: line {line_number}: expected `{line_format}`, not `{line.strip()[:80]}`")
        if name in rows:
            raise InputError(f"{path}: line {line_number}: {name} is listed twice")
        has_unused_columns = has_unused_columns or len(cells) > column_count
        rows[name] = numbers
    if not rows:
        raise InputError(f"{path}: no line has the format `{line_format}`")
    labels.label_files.append(file)
    if has_unused_columns:
        labels.unused.append(f"columns of {file}: those after {line_format}")
    return rows


def _normalize_integer_cells(*cells: str) -> tuple[str, ...] | None:
    """Return the `cells` without leading zeros, or None if one is not a number."""
    return tuple(sys.intern(str(int(cell))) for cell in cells) if all(map(str.isdecimal, cells)) else None
