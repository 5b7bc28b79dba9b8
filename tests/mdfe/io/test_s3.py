"""The storage on an S3 server that fails."""

import random
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mdfe.errors import InputError
from mdfe.io import s3
from mdfe.io.storage import open_storage
from reports.analysis.ranking import analyze_study
from search.execution.model_export import export_model
from search.storage.result_store import ResultStore
from tests.support.commands import write_file
from tests.support.driver import plan_run
from tests.support.recording import save_study
from tests.support.study_records import create_grid_study

pytestmark = pytest.mark.slow


@pytest.fixture
def server(monkeypatch):
    import boto3

    from tests.support.s3_server import S3Server

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")  # Without boto3's own retries, which take seconds.
    monkeypatch.delenv(s3.REACHED_VARIABLE, raising=False)
    monkeypatch.setattr(s3, "MAX_BACKOFF_SECONDS", 0.1)
    server = S3Server()
    server.bucket, endpoint = uuid.uuid4().hex, f"127.0.0.1:{server.port}"
    server.uri = f"s3://id:secret@{server.bucket}/store?endpoint_override={endpoint}&scheme=http&region=us-east-1"
    server.client = boto3.Session("id", "secret").client("s3", endpoint_url=f"http://{endpoint}")
    server.client.create_bucket(Bucket=server.bucket)
    yield server
    server.stop()


def connect_to_server(server):
    storage = open_storage(server.uri)
    assert not storage.exists("nothing")
    return storage


def test_every_call_is_retried_through_an_outage(server):
    storage = connect_to_server(server)
    for call, expected in (
        (lambda: storage.write_file("a/one", b"1"), None),
        (lambda: storage.create_file("a/two", b"22"), True),
        (lambda: storage.read_file("a/one"), b"1"),
        (lambda: storage.exists("a/one"), True),
        (lambda: storage.delete_file("a/one"), None),
        (lambda: storage.list_file_sizes("a"), {"two": 2}),
    ):
        server.stop()
        threading.Timer(0.3, server.start).start()
        assert call() == expected


def test_a_wrong_address_fails_at_once_but_a_worker_waits_and_a_long_outage_is_waited_for_once(server, monkeypatch):
    monkeypatch.setattr(s3, "OUTAGE_TIMEOUT_SECONDS", 0.3)
    server.select_failure_mode = lambda method, target: "refuse"
    with pytest.raises(OSError, match=r"^S3: .*503"):
        open_storage(server.uri).read_file("a")
    monkeypatch.setenv(s3.REACHED_VARIABLE, "1")
    storage = open_storage(server.uri)
    with pytest.raises(OSError, match="was unavailable"):
        storage.read_file("a")
    with pytest.raises(OSError, match=r"^S3: .*503"):
        storage.read_file("a")


def test_an_interrupted_upload_leaves_no_object(server):
    storage = connect_to_server(server)

    def raise_interrupt(**_):
        raise KeyboardInterrupt

    storage._client.meta.events.register("before-send.s3.PutObject", raise_interrupt)
    for upload in (storage.write_file, storage.create_file):
        with pytest.raises(KeyboardInterrupt):
            upload("one", b"content")
    assert server.client.list_objects_v2(Bucket=server.bucket)["KeyCount"] == 0


@pytest.mark.parametrize("stored", [b"", b"damaged"])
def test_an_empty_or_invalid_object_is_replaced(server, stored):
    """Version 0.2.0 left an empty object if it was interrupted while an upload opened."""
    storage = connect_to_server(server)
    server.client.put_object(Bucket=server.bucket, Key="store/a/b/one", Body=stored)
    assert (storage.exists("a/b/one"), storage.read_file("a/b/one", 3)) == (bool(stored), stored[:3] or None)
    assert (list(storage.list_file_sizes("a/b")), storage.list_subdirectories("a")) == (
        ["one"] if stored else [],
        ["b"],
    )
    assert storage.create_file("a/b/one", b"content", lambda: storage.read_file("a/b/one") != b"damaged")
    assert storage.read_file("a/b/one") == b"content"


@pytest.mark.parametrize("attempt_count", ["1", "2"])
def test_a_writer_whose_response_is_lost_still_knows_that_it_won(server, monkeypatch, attempt_count):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", attempt_count)
    storage, failure_modes = connect_to_server(server), ["lose"]
    server.select_failure_mode = lambda method, target: (
        failure_modes.pop() if method == "PUT" and failure_modes else None
    )
    assert (storage.create_file("one", b"same"), failure_modes, storage.create_file("one", b"same")) == (
        True,
        [],
        False,
    )


@pytest.mark.parametrize("stored", [None, b"damaged"])
def test_a_writer_loses_if_another_uploads_between_its_check_and_its_upload(server, stored):
    first, second, second_results = connect_to_server(server), connect_to_server(server), []
    if stored:
        first.write_file("one", stored)

    def create_object(storage, content):
        return storage.create_file("one", content, lambda: storage.read_file("one") != b"damaged")

    first._client.meta.events.register(
        "before-send.s3.PutObject", lambda **_: second_results.append(create_object(second, b"second"))
    )
    assert (create_object(first, b"first"), second_results, first.read_file("one")) == (False, [True], b"second")


def test_a_wrong_uri_is_refused_with_its_cause(server):
    for uri, cause in (
        (server.uri.replace(server.bucket, "missing"), "NoSuchBucket"),
        (server.uri + "&regoin=x", "unknown URI option 'regoin'"),
        (server.uri.replace("secret", "sec/ret"), "%2F"),
        ("gs://bucket/store", "neither a directory nor s3://"),
    ):
        with pytest.raises(InputError, match=cause):
            ResultStore(uri)


@pytest.mark.parametrize("seed", range(3))
def test_exactly_one_writer_wins_though_requests_and_responses_are_lost(server, seed):
    writers, generator = [connect_to_server(server) for _ in range(3)], random.Random(seed)
    server.select_failure_mode = lambda method, target: generator.choices([None, "refuse", "lose"], [30, 1, 1])[0]
    contents = [b"same", b"same", b"other"]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda storage, content: storage.create_file("one", content), writers, contents))
    assert sum(results) == 1
    assert writers[0].read_file("one") == contents[results.index(True)]


def test_a_model_is_exported_from_a_store_on_s3(server):
    run = plan_run(write_file("a.yaml", "base: {epochs: 1}")).run_jobs()
    storage = open_storage(server.uri)
    for path in Path("runs/store").glob("*/*"):
        storage.write_file(path.relative_to("runs/store").as_posix(), path.read_bytes())
    analysis = analyze_study(run.study.create_record())
    local, remote = (
        export_model(analysis.study, analysis.winner, None, store, Path(output_directory)).path.read_bytes()
        for store, output_directory in ((run.controller.store, "local"), (ResultStore(server.uri), "remote"))
    )
    assert remote == local


def test_a_study_on_s3_is_listed_read_and_deleted_from_another_machine(server, command):
    store = ResultStore(server.uri)
    store.initialize()
    save_study(create_grid_study(2, seeds=1), "head", store.files)
    options = "--output=laptop", f"--storage={server.uri}"
    assert [entry["trials"] for entry in command("search.list", *options)[0]["studies"]] == [2]
    assert command("search.export", "made_up", *options)[0]["provenance"]["experiment"] == "made_up (crops)"
    command("search.clean", "--study=made_up", *options)
    assert [item["Key"] for item in server.client.list_objects_v2(Bucket=server.bucket)["Contents"]] == [
        "store/format.json"
    ]
