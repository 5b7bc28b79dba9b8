import csv
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mdfe
from mdfe.errors import InputError
from mdfe.inference.contact_sheet import MATCH_COLOURS
from mdfe.io.tensor_file import deserialize_tensors, serialize_tensors
from tests.support import lookalikes
from tests.support.commands import run_command, run_json_command, write_file

SMALL_RECIPE = "pretrained: no\nwidth: 0.125\nimage_size: 32\npadding: 2\nepochs: 3\nmilestones: [1]\nlr: 1e-3\n"


@pytest.fixture(scope="module")
def final_training(tmp_path_factory):
    directory = tmp_path_factory.mktemp("final")
    lookalikes.write_veri776(directory / "VeRi")
    arguments = (write_file(directory / "tiny.yaml", SMALL_RECIPE), "--data", directory / "VeRi")
    return directory, arguments, run_json_command("mdfe.train", *arguments, "--output", directory / "model")


def test_evaluate_repeats_the_trainings_scores(final_training, command):
    directory, _, result = final_training
    actual = run_json_command("mdfe.evaluate", result["model"], "--data", directory / "VeRi")
    assert [actual[name] for name in ("mAP", "Rank1", "mPSO")] == [result[name] for name in ("mAP", "Rank1", "mPSO")]
    assert actual["inference_seconds"] > 0
    assert "--data is missing" in command("mdfe.evaluate", result["model"], code=2)[1]


def test_evaluate_covers_vehicleids_lists_and_the_swapped_protocol(final_training, tmp_path, command):
    lookalikes.write_vehicleid(tmp_path / "d")
    lookalikes.write_image(
        tmp_path / "d" / "image" / f"00{lookalikes.TEST_IDENTITIES[0]}0.jpg", lookalikes.TEST_IDENTITIES[1]
    )  # An image of another identity, so that some query is misranked.
    normal, _ = command("mdfe.evaluate", final_training[2]["model"], "--data", "d")
    assert [test["test"] for test in normal["tests"]] == ["800", "1600", "2400"]
    assert all(test["mAP"] == test["mPSO"] for test in normal["tests"])
    swapped, _ = command(
        "mdfe.evaluate",
        final_training[2]["model"],
        "--data=d",
        "--protocol=swapped",
        "--ap=trapezoid",
        "--test-list=2400",
    )
    assert len(swapped["tests"]) == 1
    assert swapped["mAP"] != swapped["mPSO"]


def test_training_resumes_to_the_same_model_and_overwrites_no_other(final_training, command):
    _, arguments, result = final_training
    command("mdfe.train", *arguments, "--set", "epochs=1")
    assert "Resuming after epoch 1, from" in command("mdfe.train", *arguments, "--output", "again")[1]
    assert Path("again/model.safetensors").read_bytes() == Path(result["model"]).read_bytes()
    assert "another recipe" in command("mdfe.train", *arguments, "--output", "again", "--set", "r=2", code=2)[1]
    assert len(json.loads(Path("again/history.json").read_text())["history"]) == 3


def test_retrieve_frames_true_and_false_matches(final_training, command):
    directory, _, result = final_training
    queries = sorted((directory / "VeRi" / "image_query").glob("0*.jpg"))[:2]
    command("mdfe.retrieve", result["model"], "--query", *queries, "--gallery", directory / "VeRi" / "image_test")
    rows = list(csv.DictReader(Path("runs/matches.csv").read_text().splitlines()))
    assert len(rows) == 20
    for row in rows:
        query, match = Path(row["query"]).name, Path(row["match"]).name
        assert row["correct"] == str(query[:4] == match[:4])
        assert query != match
    colours = {colour for _, colour in Image.open("runs/matches.png").getcolors(10**6)}
    assert MATCH_COLOURS[False] in colours
    assert (MATCH_COLOURS[True] in colours) == any(row["correct"] == "True" for row in rows)


def test_the_python_api_embeds_paths_and_images(final_training):
    image = next((final_training[0] / "VeRi" / "image_test").glob("0*.jpg"))
    vectors = mdfe.load(final_training[2]["model"]).embed([image, Image.open(image)])
    assert vectors.shape == (2, 256)
    np.testing.assert_allclose(vectors[0] @ vectors[1], 1, atol=1e-4)


def test_a_model_that_is_damaged_or_does_not_match_is_refused(final_training):
    content = Path(final_training[2]["model"]).read_bytes()
    tensors, metadata = deserialize_tensors(content)
    del tensors["neck.weight"]
    for corrupt_content, message in (
        (content[:-5], "damaged"),
        (serialize_tensors(tensors, metadata), "missing"),
        (serialize_tensors({}, {"format": 2}), "upgrade"),
    ):
        Path("bad.safetensors").write_bytes(corrupt_content)
        with pytest.raises(InputError, match=message):
            mdfe.load("bad.safetensors")


@pytest.mark.slow
def test_embed_and_retrieve_from_its_file_as_commands(final_training):
    directory, _, result = final_training
    images, queries = directory / "VeRi" / "image_test", directory / "VeRi" / "image_query"
    assert run_json_command("mdfe.embed", result["model"], images, "--to", "g.npz")["images"] == 18
    actual = run_command(
        "mdfe.retrieve", result["model"], "--query", queries, "--gallery", "g.npz", "--rerank", "--top=2"
    )
    assert "re-ranked" in actual.stdout
    assert len(Path("runs/matches.csv").read_text().splitlines()) == 1 + 6 * 2
