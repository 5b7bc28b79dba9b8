"""Directories with the layout and irregularities of each dataset, filled with generated images."""

import zlib

import numpy as np
from PIL import Image

TRAIN_IDENTITIES, TEST_IDENTITIES = (
    [f"{n:04d}" for n in range(1, 80) if n % 3 != 0][:30],
    [f"{n:04d}" for n in range(3, 19, 3)],
)


def write_image(path, identity="", **options):
    """Images of one identity share a colour."""
    path.parent.mkdir(parents=True, exist_ok=True)
    colour = np.random.default_rng(zlib.crc32(identity.encode())).integers(30, 220, 3)
    noise = np.random.default_rng(zlib.crc32("/".join(path.parts[-2:]).encode())).integers(-25, 25, (18, 24, 3))
    Image.fromarray((colour + noise).astype(np.uint8)).save(path, **options)


def write_system_files(directory):
    for name in ("._0001_c001_00000001_0.jpg", ".DS_Store", "Thumbs.db", "__MACOSX/x.jpg"):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(b"\0\5\26\7")


def write_veri776(root):
    for directory, identities, cameras in (
        ("train", TRAIN_IDENTITIES, "123"),
        ("test", TEST_IDENTITIES, "123"),
        ("query", TEST_IDENTITIES, "1"),
    ):
        for identity in identities:
            for camera in cameras:
                write_image(root / f"image_{directory}" / f"{identity}_c00{camera}_00012345_0.jpg", identity)
        write_system_files(root / f"image_{directory}")
    (root / "name_train.txt").write_text("0001_c001_00012345_0.jpg\n")
    items = (  # As in the common copy, the XML omits one identity.
        f'<Item imageName="{identity}_c00{camera}_00012345_0.jpg" vehicleID="{identity}" cameraID="c00{camera}" '
        f'colorID="{int(identity) % 3 + 1}" typeID="{int(identity) % 2 + 1}" />'
        for identity in TRAIN_IDENTITIES[1:]
        for camera in "123"
    )
    (root / "train_label.xml").write_text(
        f'<?xml version="1.0" encoding="gb2312" ?><TrainingImages><Items>{"".join(items)}</Items></TrainingImages>'
    )
    tracks = (f"{identity}_c00{camera}" for identity in TEST_IDENTITIES for camera in "123")
    (root / "test_track.txt").write_text("".join(f"{track}_t0001 {track}_00012345_0.jpg \n" for track in tracks))
    write_image(root / "YongtaiPoint_Google.jpg")
    return (90, 30), (6, 6), (18, 6)


def write_vric(root):
    for part, identities, cameras in (
        ("train", TRAIN_IDENTITIES, "123"),
        ("probe", TEST_IDENTITIES, "1"),
        ("gallery", TEST_IDENTITIES, "2"),
    ):
        rows = [(f"MVI_{identity}_{camera}.jpg", identity, camera) for identity in identities for camera in cameras]
        for name, identity, _ in rows:
            write_image(root / f"{part}_images" / name, identity)
        lines = (f"{name} {int(identity)} {camera}\n" for name, identity, camera in rows)
        (root / f"vric_{part}.txt").write_text("".join(lines))
    return (90, 30), (6, 6), (6, 6)


def write_vehicleid(root):
    (root / "train_test_split").mkdir(parents=True)
    lists = {
        "train_list": TRAIN_IDENTITIES,
        "test_list_800": TEST_IDENTITIES[:3],
        "test_list_1600": TEST_IDENTITIES[2:],
        "test_list_2400": TEST_IDENTITIES,
    }
    for name, identities in lists.items():
        rows = [(f"00{identity}{shot}", identity) for identity in identities for shot in "012"]
        for image, identity in rows:
            write_image(root / "image" / f"{image}.jpg", identity)
        lines = (f"{image} {int(identity)}\n" for image, identity in rows)
        (root / "train_test_split" / f"{name}.txt").write_text("".join(lines))
    return (90, 30), (6, 3), (3, 3)


def write_manifest(root):
    lines = ["path,identity,camera,split"]
    for identity in TRAIN_IDENTITIES + TEST_IDENTITIES:
        for camera in "123":
            write_image(root / "crops é" / f"{identity} {camera}.jpg", identity)
            split = "train" if identity in TRAIN_IDENTITIES else "query" if camera == "1" else "gallery"
            lines.append(f"crops é/{identity} {camera}.jpg,{identity},cam {camera},{split}")
    (root / "manifest.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return (90, 30), (6, 6), (12, 6)


def write_identity_directories(root):
    for identity in TRAIN_IDENTITIES + TEST_IDENTITIES:
        for name in ("a.jpg", "b.JPG", "later/c.png"):
            write_image(root / f"car {identity}" / name, identity)
    write_system_files(root)
    return (87, 29), (21, 7), (21, 7)
