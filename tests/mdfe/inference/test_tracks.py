"""Track protocols of `mdfe.evaluate` against a plain implementation, and `--tracks` in `embed` and `retrieve`."""

import csv
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import cdist

import mdfe
from mdfe.datasets.dataset import ImageEntry, RetrievalTask
from mdfe.inference import distances
from mdfe.inference.embedder import generate_probe_images
from mdfe.inference.protocol import EvaluationProtocol, EvaluationSettings, TrackMatching
from mdfe.inference.tracks import GalleryRanker, build_track_retrieval_task
from mdfe.metrics import score
from tests.support.synthetic_features import rerank_dense

TRACK_PROTOCOLS = (EvaluationProtocol.IMAGE_TO_TRACK, EvaluationProtocol.TRACK_TO_TRACK)


class Frame(NamedTuple):
    path: str
    identity: str
    camera: str
    split: str
    track: str


def generate_frames(identity_count):
    """Each identity has four tracks of 1 to 5 gallery frames on three cameras. Two of them have a query frame too."""
    frames = []
    for identity in range(identity_count):
        for index, camera in enumerate("abcc"):
            track = f"t{identity}-{index}"
            splits = ["gallery"] * (1 + (identity + index) % 5) + ["query"] * (index in (0, 2))
            frames += [
                Frame(f"{track}/{number}.png", f"v{identity}", camera, split, track)
                for number, split in enumerate(splits)
            ]
    return frames


def compute_reference_scores(frames, vectors, protocol, matching, rerank=False):
    """Return each query's AP and camera, and the similarities of all true and all false pairs."""

    def list_tracks(split, member_splits):
        names = dict.fromkeys(frame.track for frame in frames if frame.split == split)
        return [
            [i for i, frame in enumerate(frames) if frame.track == name and frame.split in member_splits]
            for name in names
        ]

    def get_vectors(group):
        mean = vectors[group].astype(np.float64).mean(axis=0)
        return vectors[group] if matching == "nearest" else (mean / np.linalg.norm(mean))[None]

    gallery = list_tracks("gallery", ["gallery"])
    queries = [[index] for index, frame in enumerate(frames) if frame.split == "query"]
    if protocol == "track-to-track":
        queries = list_tracks("query", ["query", "gallery"])
    query_sets, gallery_sets = list(map(get_vectors, queries)), list(map(get_vectors, gallery))
    matrix = np.array([[cdist(left, right, "sqeuclidean").min() for right in gallery_sets] for left in query_sets])
    ranking = matrix
    if rerank:
        reranked = rerank_dense(np.vstack(query_sets), np.vstack(gallery_sets), lambda x: cdist(x, x, "sqeuclidean"))
        rows, columns = (np.cumsum([len(group) for group in sets])[:-1] for sets in (query_sets, gallery_sets))
        ranking = np.array([[cell.min() for cell in np.split(band, columns, 1)] for band in np.split(reranked, rows)])

    ap, true_similarities, false_similarities = [], [], []
    for row, group in enumerate(queries):
        query, hits = frames[group[0]], []
        for column in np.argsort(ranking[row], kind="stable"):
            track = frames[gallery[column][0]]
            is_hit = track.identity == query.identity
            if not (is_hit and (track.camera or track.track) == (query.camera or query.track)):
                hits.append(is_hit)
                (true_similarities if is_hit else false_similarities).append(1 - matrix[row, column] / 2)
        ap.append(100 * np.mean([sum(hits[:rank]) / rank for rank, hit in enumerate(hits, 1) if hit]))
    cameras = [frames[group[0]].camera for group in queries]
    return np.array(ap), np.array(cameras), np.array(true_similarities), np.sort(false_similarities)[::-1]


def build_task(frames, protocol):
    is_query = np.array([frame.split == "query" for frame in frames])
    draws = [(is_query.nonzero()[0], (~is_query).nonzero()[0])]
    return build_track_retrieval_task(
        RetrievalTask([ImageEntry(*frame[:3]) for frame in frames], draws),
        [frame.track for frame in frames],
        has_track_queries=protocol is EvaluationProtocol.TRACK_TO_TRACK,
        has_cameras=True,
    )


@pytest.mark.parametrize("rerank", [False, True])
@pytest.mark.parametrize("matching", TrackMatching)
@pytest.mark.parametrize("protocol", TRACK_PROTOCOLS)
def test_track_scores_and_thresholds_equal_the_plain_version(protocol, matching, rerank, monkeypatch):
    monkeypatch.setattr(distances, "BLOCK_ROWS", 2)  # A query track then spans up to four blocks.
    monkeypatch.setattr(distances, "BLOCK_VALUES", 1)
    frames, generator = generate_frames(14), np.random.default_rng(0)
    centers = generator.normal(size=(14, 16))
    vectors = np.array([centers[int(frame.identity[1:])] + 1.5 * generator.normal(size=16) for frame in frames])
    vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)
    task = build_task(frames, protocol)
    ranker = GalleryRanker(vectors, task, EvaluationSettings(protocol, matching, rerank=rerank))

    ap, _, true_similarities, false_similarities = compute_reference_scores(frames, vectors, protocol, matching, rerank)
    assert 10 < ap.mean() < 95
    scores, thresholds = ranker.evaluate_queries()
    np.testing.assert_allclose(scores.ap, ap)
    for threshold, inverse_rate in zip(thresholds, (100, 1000), strict=True):
        expected = false_similarities[len(false_similarities) // inverse_rate]
        assert threshold["similarity"] == pytest.approx(expected, abs=1e-6)
        assert threshold["true_matches"] == pytest.approx(100 * np.mean(true_similarities > expected))
    all_rows, selected_rows = (
        np.vstack([block for _, block in ranker.iter_reranked_blocks(0, positions)])
        for positions in (np.arange(len(ap)), np.array([3, 20]))
    )
    np.testing.assert_allclose(selected_rows, all_rows[[3, 20]], atol=1e-12)


@pytest.mark.parametrize("spread", [1, 1e-2, 1e-4])
@pytest.mark.parametrize("cluster_count", [1, 3])
@pytest.mark.parametrize("matching", TrackMatching)
def test_tight_clusters_get_the_scores_and_thresholds_of_float64(matching, cluster_count, spread):
    frames, generator = generate_frames(14), np.random.default_rng(1)
    clusters, centers = generator.normal(size=(cluster_count, 64)), generator.normal(size=(14, 64))
    identities = np.array([int(frame.identity[1:]) for frame in frames])
    offsets = centers[identities] + 2.5 * generator.normal(size=(len(frames), 64))
    vectors = clusters[identities % cluster_count] + spread * offsets
    vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)
    is_query = np.array([frame.split == "query" for frame in frames])
    task = build_task(frames, EvaluationProtocol.TRACK_TO_TRACK)
    ranker = GalleryRanker(vectors, task, EvaluationSettings(EvaluationProtocol.TRACK_TO_TRACK, matching))
    (query, gallery), (identity_codes, camera_codes) = task.items.draws[0], task.items.label_codes
    exact, rounded = (
        np.vstack([block for _, block in ranker.iter_euclidean_blocks(query, gallery, dtype)])
        for dtype in (np.float64, np.float32)
    )
    if matching is TrackMatching.NEAREST:
        assert np.abs(rounded - exact).max() <= distances.estimate_max_float32_error(vectors, vectors[~is_query])

    scores, thresholds = ranker.evaluate_queries()
    expected = score(exact, *(codes[items] for codes in (identity_codes, camera_codes) for items in (query, gallery)))
    np.testing.assert_array_equal(scores.ap, expected.ap)
    false_distances = np.sort(exact[identity_codes[query, None] != identity_codes[gallery]])
    expected_distance = false_distances[len(false_distances) // 100]
    assert 2 * (1 - thresholds[0]["similarity"]) == pytest.approx(expected_distance, rel=1e-5, abs=0)


def write_frames(frames, columns=Frame._fields):
    for frame, pixels in zip(frames, generate_probe_images(len(frames), 32), strict=True):
        (path := Path("data", frame.path)).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    if columns:
        with Path("data/manifest.csv").open("w") as file:
            csv.writer(file).writerows([columns, *([getattr(frame, name) for name in columns] for frame in frames)])
    return [Path("data", frame.path).resolve() for frame in frames]


@pytest.mark.parametrize(
    ("protocol", "matching", "has_cameras"),
    [("image-to-track", "mean", True), ("track-to-track", "nearest", True), ("image-to-track", "nearest", False)],
)
def test_evaluate_scores_the_tracks_of_a_manifest(model, command, protocol, matching, has_cameras):
    frames = [frame if has_cameras else frame._replace(camera="") for frame in generate_frames(3)]
    paths = write_frames(frames, [name for name in Frame._fields if has_cameras or name != "camera"])
    ap, cameras, *_ = compute_reference_scores(
        frames, mdfe.load(model, "cpu", "float32").embed(paths), protocol, matching
    )
    options = ["--protocol", protocol, "--precision", "float32"] + ["--track-matching", matching] * (matching != "mean")
    result, stderr = command("mdfe.evaluate", model, "--data", "data", *options)
    assert (result["mAP"], result["protocol"], result["track_matching"]) == (
        pytest.approx(ap.mean()),
        protocol,
        matching,
    )
    assert f"{protocol} protocol (tracks matched by their {matching}" in stderr
    expected = [(camera, 3, pytest.approx(ap[cameras == camera].mean())) for camera in "ac" * has_cameras]
    assert [(row["camera"], row["queries"], row["mAP"]) for row in result["cameras"]] == expected


def test_only_image_queries_may_have_no_track(model, command):
    write_frames([frame._replace(track=frame.track * (frame.split == "gallery")) for frame in generate_frames(2)])
    arguments = ("mdfe.evaluate", model, "--data", "data", "--protocol")
    assert command(*arguments, "image-to-track")[0]["unmatched"] == 0
    assert "4 images have no track" in command(*arguments, "track-to-track", code=2)[1]
    assert "--track-matching needs" in command(*arguments, "normal", "--track-matching", "mean", code=2)[1]


def test_veri_query_is_counted_once_in_its_track():
    entries = [ImageEntry(f"image_{path}.jpg", "1", "c1") for path in ("query/b", "test/a", "test/b")]
    task = RetrievalTask.from_query_and_gallery(entries[:1], entries[1:])
    assert build_track_retrieval_task(task, ["t"] * 3, has_track_queries=True, has_cameras=True).image_indices == [
        [1, 2],
        [1, 2],
    ]


def test_veri_tracks_of_one_image_score_as_images(model, veri, command):
    arguments = ("mdfe.evaluate", model, "--data", veri.dataset.root, "--precision", "float32", "--protocol")
    assert command(*arguments, "image-to-track")[0]["mAP"] == command(*arguments, "normal")[0]["mAP"]


def test_embed_and_retrieve_use_the_mean_vector_of_each_directory(model, command):
    frames = generate_frames(2)
    vectors = mdfe.load(model, "cpu", "float32").embed(write_frames(frames, columns=()))
    names = sorted({frame.track for frame in frames})
    means = np.array([vectors[[frame.track == name for frame in frames]].mean(axis=0) for name in names])
    means /= np.linalg.norm(means, axis=1, keepdims=True)

    result = command("mdfe.embed", model, "data", "--tracks", "--precision", "float32", "--to", "tracks.npz")[0]
    assert (result["images"], result["tracks"]) == (len(frames), 8)
    assert np.load("tracks.npz")["tracks"].tolist() == names
    np.testing.assert_allclose(np.load("tracks.npz")["vectors"], means, atol=1e-5)

    command("mdfe.embed", model, "data", "--precision", "float32", "--to", "images.npz")
    retrieve = ("mdfe.retrieve", model, "--precision", "float32", "--query")
    order = np.argsort(-means[1:] @ means[0]) + 1  # The query's own track is excluded.
    for gallery in ("data", "tracks.npz", "images.npz"):
        result = command(*retrieve, f"data/{names[0]}", "--tracks", "--gallery", gallery)[0]
        assert (result["protocol"], result["track_matching"]) == ("track-to-track", "mean")
        assert [match["match_track"] for match in result["matches"]] == [names[index] for index in order]
        assert [match["similarity"] for match in result["matches"]] == pytest.approx(means[order] @ means[0], abs=1e-4)
        assert {match["correct"] for match in result["matches"]} == {None}  # A track's directory is not an identity.

    result = command(*retrieve, f"data/{frames[0].path}", "--gallery", "tracks.npz")[0]
    expected = [names[index] for index in np.argsort(-means[1:] @ vectors[0]) + 1]
    assert (result["protocol"], [match["match_track"] for match in result["matches"]]) == ("image-to-track", expected)


def test_retrieve_marks_tracks_by_the_identities_of_their_dataset(model, command):
    write_frames(generate_frames(2))
    matches = command("mdfe.retrieve", model, "--query", "data/t0-2", "--gallery", "data", "--tracks")[0]["matches"]
    # t0-3 has the query's identity and camera.
    expected = {"t0-0": True, "t0-1": True} | {f"t1-{index}": False for index in range(4)}
    assert {match["match_track"]: match["correct"] for match in matches} == expected
