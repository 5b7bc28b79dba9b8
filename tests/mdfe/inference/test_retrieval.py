import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import mdfe
from mdfe.inference.identity_labels import infer_identity_labels
from mdfe.inference.model_file import read_model, write_model
from mdfe.inference.retrieval import Embeddings, find_matches
from tests.support import lookalikes
from tests.support.networks import SMALL_RECIPE, build_calibrated_network
from tests.support.synthetic_features import generate_clustered_features, rerank_dense


def test_embedding_file_and_directory_give_equal_matches(model, veri, command):
    root = Path(shutil.copytree(veri.dataset.root, "data")).resolve()
    command("mdfe.embed", model, "data/image_test", "--to", "out/g.npz")
    arrays = np.load("out/g.npz")
    assert arrays["paths"].tolist() == sorted(map(str, root.glob("image_test/0*.jpg")))
    np.testing.assert_array_equal(arrays["vectors"], mdfe.load(model).embed(arrays["paths"]))

    retrieve_arguments = ("mdfe.retrieve", model, "--query", "data/image_query", "--top", 100, "--gallery")
    result = command(*retrieve_arguments, "data/image_test")[0]
    assert len(result["matches"]) == 6 * 17
    assert sum(match["correct"] for match in result["matches"]) == 6 * 2
    assert command(*retrieve_arguments, "out/g.npz")[0] == result
    reranked = command(*retrieve_arguments, "out/g.npz", "--rerank")[0]
    assert (reranked["rerank"], "reranked_distance" in reranked["matches"][0]) == (True, True)
    shutil.rmtree("data/image_test")
    assert command(*retrieve_arguments, "out/g.npz")[0]["matches"] == result["matches"]


def test_embedding_file_of_another_model_or_corrupt_is_rejected(model, veri, command):
    image = veri.train.root / veri.train.paths[0]
    command("mdfe.embed", model, image, "--to", "g.npz")
    retrieve_arguments = ("mdfe.retrieve", "other.safetensors", "--query", image, "--gallery")
    for change, code in (({"seed": 1}, 2), ({"flip_test": True}, 2), ({"image_size": 48}, 2), ({"lr": 1}, 0)):
        recipe = replace(SMALL_RECIPE, **change)
        tensors = build_calibrated_network(recipe).state_dict() if recipe.seed else read_model(model).tensors
        write_model(Path("other.safetensors"), tensors, recipe, veri.dataset.name, veri.train.hashes)
        assert ("another model" in command(*retrieve_arguments, "g.npz", code=code)[1]) == bool(code)
    np.savez("plain.npz", vectors=np.zeros((1, 256)))
    Path("cut.npz").write_bytes(Path("g.npz").read_bytes()[:200])
    Path("empty.npz").touch()
    for name in ("plain.npz", "cut.npz", "empty.npz"):
        assert "not written by mdfe.embed" in command(*retrieve_arguments, name, code=2)[1]
    assert ".npz" in command("mdfe.embed", model, image, "--to", image, code=2)[1]


@pytest.mark.parametrize("rerank", [False, True])
@pytest.mark.parametrize(("spread", "clusters"), [(1e-4, 1), (1e-4, 3), (30, 1)])
def test_matches_are_in_float64_order(spread, clusters, rerank):
    features, _ = generate_clustered_features(200, 32, [spread], clusters)
    paths = [Path(str(index)) for index in range(200)]
    queries, gallery = Embeddings(paths[:20], features[:20], ""), Embeddings(paths[20:], features[20:], "")
    expected = cdist(queries.vectors, gallery.vectors)
    if rerank:
        expected = rerank_dense(
            queries.vectors, gallery.vectors, lambda features: cdist(features, features, "sqeuclidean")
        )
    result = [[int(match.path.name) - 20 for match in row] for row in find_matches(queries, gallery, {}, 10, rerank)]
    assert result == np.argsort(expected, axis=1)[:, :10].tolist()


def infer_identities(queries, gallery, source="auto"):
    directory = Path("g").resolve()
    directory.mkdir(exist_ok=True)
    paths = [Path(name).resolve() for name in queries], [directory / name for name in gallery]
    labels = infer_identity_labels(*paths, directory, source)[0]
    return [labels[path].identity if path in labels else None for path in (*paths[0], *paths[1])]


@pytest.mark.parametrize(
    "names", [("red van", "blue"), ("0001", "2019"), ("car 7", "mazda_3"), ("AB-123-CD", "B MW 12")]
)
def test_directory_names_are_identities(names):
    queries = [f"q/{names[0]}/3.jpg", "q/4.jpg", f"train/{names[0]}/5.jpg"]
    gallery = [f"{names[0]}/1.jpg", f"{names[1]}/later/1.jpg", "2.jpg"]
    assert infer_identities(queries, gallery) == [names[0], None, None, *names, None]
    assert set(infer_identities(queries, gallery, "none")) == {None}


@pytest.mark.parametrize(
    "name",
    [
        *("train", "Query", "bounding_box_test", "val2", "cam_a", "Camera 2", "c001", "day1", "video_03", "images"),
        *("2024-01-05", "20240105", "2024_01", "05.01.2024", "5 Jan 2024", "2024-01-05T10-00", "14h30", "Monday"),
    ],
)
def test_split_date_and_camera_names_are_identities_only_with_the_option(name):
    paths = [f"q/{name}/3.jpg"], [f"{name}/1.jpg", "x/2.jpg"]
    assert set(infer_identities(*paths)) == {None}
    assert infer_identities(*paths, "folders") == [name, name, "x"]


def test_file_names_give_identities_except_junk_and_dates():
    gallery = ["a/0002_c1s1_000451_03.jpg", "a/-1_c1s1_000451_03.jpg", "a/0000_c1s1_000451_03.jpg"]
    query, query_distractor, true_match, junk, distractor = infer_identities(
        ["0002_c2s1_1_1.jpg", "0000_c2s1_1_1.jpg"], gallery
    )
    assert (query, true_match, junk) == ("0002", "0002", None)
    assert distractor not in (None, query_distractor)
    assert set(infer_identities(["20240105_c1_1.jpg"], ["20240105_c2_1.jpg", "20240106_c2_1.jpg"])) == {None}


@pytest.mark.parametrize(("names", "is_labelled"), [(("7", "8"), True), (("2024-01-05", "2024-01-06"), False)])
@pytest.mark.parametrize("gallery", ["d", "d/gallery"])
def test_split_subdirectories_are_identities_unless_named_like_dates(model, command, gallery, names, is_labelled):
    for name in names:
        lookalikes.write_image(Path("d/query", name, "1.jpg"), name)
        lookalikes.write_image(Path("d/gallery", name, "2.jpg"), name)
    matches = command("mdfe.retrieve", model, "--query", "d/query", "--gallery", gallery)[0]["matches"]
    expected = [
        Path(match["query"]).parent.name == Path(match["match"]).parent.name if is_labelled else None
        for match in matches
    ]
    assert [match["correct"] for match in matches] == expected != []
