"""Manifests and lists from text to keys, and the errors of invalid ones."""

import os
import shutil

import pytest

from mdfe.datasets.loading import read_dataset
from mdfe.errors import InputError
from mdfe.recipe import Recipe
from tests.support import lookalikes
from tests.support.commands import run_command, run_json_command, write_file
from tests.support.dataset_writers import prepare_split_from_directory


def get_split_keys(root, split="validation"):
    data = prepare_split_from_directory(root, split)
    return data.train_key, data.scored_key


@pytest.fixture
def manifest_root(tmp_path):
    lookalikes.write_manifest(tmp_path / "own")
    return tmp_path / "own"


def test_vehicleid_has_one_gallery_image_per_identity_and_three_lists(tmp_path):
    lookalikes.write_vehicleid(tmp_path)
    tests = read_dataset(tmp_path).tests
    assert list(tests) == ["800", "1600", "2400"]
    assert {(len(query), len(gallery)) for query, gallery in tests["2400"].draws} == {(12, 6)}
    assert len({tuple(gallery) for _, gallery in tests["2400"].draws}) == 10
    assert len(tests["2400"].swap_query_and_gallery().draws[0][0]) == 6


TEXT_VARIANTS = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces": lambda text: text.replace(",", " , "),
    "header case": lambda text: text.replace("path,identity", " Path ,IDENTITY").replace(",train", ",Train"),
    "other names": lambda text: text.replace("path,identity,camera,split", "File Name,vehicle_id,CamID,phase"),
    "other splits": lambda text: (
        text.replace(",train", ",training").replace("query", "probe").replace("gallery", "test")
    ),
    "row numbers": lambda text: "".join(
        f"{row or 'id'},{line}" for row, line in enumerate(text.replace("identity", "pid").splitlines(True))
    ),
    "empty rows": lambda text: text.replace("\n", "\n\n,,,\n"),
    "title": lambda text: "Our crops, March\n\n" + text,
    "backslashes": lambda text: text.replace("/", "\\"),
    "extra column": lambda text: text.replace("\n", ",note\n"),
    "quotes": lambda text: "".join('"' + line.replace(",", '","') + '"\n' for line in text.splitlines()),
    "sorted": lambda text: "\n".join([text.splitlines()[0], *text.splitlines()[:0:-1]]),
}


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_manifest_in_other_text_formats(manifest_root, variant):
    expected, path = get_split_keys(manifest_root), manifest_root / "manifest.csv"
    path.write_bytes(TEXT_VARIANTS[variant](path.read_text("utf-8")).encode())
    assert get_split_keys(manifest_root) == expected


@pytest.mark.parametrize("write_dataset", [lookalikes.write_vric, lookalikes.write_vehicleid])
def test_lists_in_other_text_formats(tmp_path, write_dataset):
    write_dataset(tmp_path / "d")
    expected = get_split_keys("d", "test")
    for path in tmp_path.glob("d/**/*.txt"):
        text = path.read_text().replace(" ", "\t").replace("\n", "\textra\r\n\r\n")
        path.write_bytes(f"\ufeffname identity\r\n{text}".encode())
    assert get_split_keys("d", "test") == expected


def test_identities_are_text():
    rows = "".join(f"{name}.jpg,{name},train\n" for name in ("007", "7", "NA"))
    assert [entry.identity for entry in read_dataset(write_file("m.csv", f"path,identity,split\n{rows}")).train] == [
        "007",
        "7",
        "NA",
    ]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda text: text.replace("cam 2,gallery", "cam 1,gallery").replace("cam 3,gallery", "cam 1,gallery"),
            "no query has a match",
        ),
        (lambda text: text.replace(",0003,", ",0001,"), "both training and test, such as '0001'"),
        (lambda text: text.replace(",gallery", ",galery", 1), "line 93: split 'galery'.*did you mean 'gallery'"),
        (lambda text: text.replace("cam 1", "", 1), "line 2: the camera is empty"),
        (lambda text: text.replace("camera", "cam_position"), "columns: {cam_position: camera}"),
        (lambda text: text.replace("identity", "who"), "columns: {who: identity}"),
        (lambda text: text.replace("identity,camera", "id,label"), "'id' and 'label' could both be the identity"),
        (lambda text: text.replace("camera", "Path"), "'path' appears twice"),
        (lambda text: text + text.splitlines()[1], "listed twice"),
        (lambda text: text.replace("0001,", "Ford, red,", 1), "more cells than the header"),
        (lambda text: text.replace(",query", ",gallery"), "both query and gallery"),
        (lambda text: text.replace("é", "\udce9"), "not UTF-8"),
    ],
)
def test_errors_of_a_manifest_are_named(manifest_root, edit, message):
    path = manifest_root / "manifest.csv"
    path.write_bytes(edit(path.read_text("utf-8")).encode(errors="surrogateescape"))
    with pytest.raises(InputError, match=message):
        prepare_split_from_directory(manifest_root, "test")


def test_too_few_identities_are_refused(manifest_root):
    with pytest.raises(InputError, match="a batch needs 16 identities"):
        prepare_split_from_directory(manifest_root, "validation").require_enough_identities(Recipe(batch_size=64))
    (manifest_root / "manifest.csv").write_text(
        "\n".join((manifest_root / "manifest.csv").read_text().splitlines()[:40])
    )
    with pytest.raises(InputError, match="validation holds out 20"):
        prepare_split_from_directory(manifest_root, "validation")


def test_every_missing_or_truncated_image_is_named(manifest_root):
    cut, missing = manifest_root / "crops é" / "0001 1.jpg", manifest_root / "crops é" / "0002 2.jpg"
    cut.write_bytes(cut.read_bytes()[:-60])
    missing.unlink()
    with pytest.raises(InputError, match=r"(?s)0001 1.jpg.*0002 2.jpg"):
        prepare_split_from_directory(manifest_root, "validation")
    message = run_command("mdfe.datasets", manifest_root, code=2).stderr
    assert str(cut) in message
    assert str(missing) in message


def test_command_describes_a_dataset(manifest_root):
    summary = run_json_command("mdfe.datasets", manifest_root)
    assert (summary["layout"], summary["train"]["images"], summary["query"]["identities"]) == ("manifest", 90, 6)


def test_directory_that_is_ambiguous_is_refused(tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="found no VeRi"):
        read_dataset(tmp_path / "empty")
    lookalikes.write_veri776(tmp_path / "a")
    lookalikes.write_vric(tmp_path / "b")
    with pytest.raises(InputError, match="several datasets"):
        read_dataset(tmp_path)
    shutil.rmtree(tmp_path / "a" / "image_query")
    with pytest.raises(InputError, match="image_query"):
        read_dataset(tmp_path / "a")


def test_edit_that_keeps_size_and_time_is_detected(manifest_root):
    data = prepare_split_from_directory(manifest_root, "validation")
    path = manifest_root / data.train.paths[0]
    status, content = path.stat(), bytearray(path.read_bytes())
    content[-20] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert prepare_split_from_directory(manifest_root, "validation").train_key != data.train_key
