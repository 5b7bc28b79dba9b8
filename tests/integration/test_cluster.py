"""On a real Ray cluster in a private network: a head, and workers with logical GPUs."""

import contextlib
import json
import os
import re
import shutil
import sys
import time
from pathlib import Path

import pytest

from tests.support import lookalikes, private_network
from tests.support.commands import (
    ROOT,
    extract_code_blocks,
    get_trial_scores,
    list_mlflow_runs,
    require_programs,
    run_command,
    start_command,
    wait_for_exit,
    wait_until,
    write_file,
)
from tests.support.driver import train_in_process
from tests.support.private_network import HEAD_ADDRESS, RAY_EXECUTABLE

SPACE = "name: forks\nbase: {epochs: 20, milestones: [10]}\nvary: {milestones: [[10], [15]]}\nseeds: 4\n"
S3_OUTAGE_SECONDS = 10  # Longer than boto3's own retries, which back off for at most 3 s in total.
TINY = ["--set=pretrained=false", "--set=width=0.125", "--set=image_size=32", "--set=padding=2", "--set=epochs=2"]


def mark_as_cluster_test(test):
    return pytest.mark.slow(require_programs("unshare", "nsenter", "ip", "ss", root=True)(test))


@pytest.fixture(scope="module")
def local_reference(tmp_path_factory):
    """The space, and its result on one machine."""
    directory = tmp_path_factory.mktemp("local_reference")
    space = write_file(directory / "forks.yaml", SPACE)
    return space, train_in_process(space, "--output", directory / "runs")


@pytest.fixture(scope="module")
def shared_head(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        with contextlib.chdir(tmp_path_factory.mktemp("head")):
            started = stack.enter_context(private_network.start_cluster())
        yield started


@pytest.fixture
def cluster(shared_head):
    """A cluster without workers."""
    Path("runs").mkdir()
    yield shared_head
    shared_head.remove_workers()


def start_search(cluster, *arguments, **options):
    env = cluster.env | {"PYTHONPATH": str(ROOT)} | options.pop("env", {})
    return start_command(
        "search.run",
        *arguments,
        "--address",
        HEAD_ADDRESS,
        "--json",
        prefix=cluster.network.get_command_prefix(),
        env=env,
        **options,
    )


def list_stored_files(pattern):
    return list(Path("store").glob(pattern))


@mark_as_cluster_test
def test_a_cluster_with_a_late_worker_and_a_submitted_job_give_the_local_scores(cluster, local_reference, command):
    space, expected = local_reference
    hidden = [Path("runs").resolve(), os.environ["MDFE_CACHE"]]
    process = start_search(cluster, space, "--storage", "store", "--seeds=2", env={"MDFE_JOIN_TIMEOUT": "600"})
    while "waiting 600 s" not in process.stderr.readline():
        assert process.poll() is None
    first = cluster.add_worker(hidden)
    first_actor = wait_until(lambda: cluster.find_actors().get(first))
    wait_until(lambda: list_stored_files("checkpoints/*"))
    first_actor.suspend()  # Otherwise it could finish the study before the second worker has started.
    late = cluster.add_worker(hidden)
    wait_until(lambda: cluster.find_actors().keys() == {first, late})
    wait_until(lambda: list((cluster.home / late).glob("images/*.uint8")))
    first_actor.resume()
    actual_scores = get_trial_scores(json.loads(wait_for_exit(process).stdout))
    assert actual_scores == {
        (row, seed): values for (row, seed), values in get_trial_scores(expected).items() if seed < 2
    }
    assert [len(list((cluster.home / name).glob("images/*.uint8"))) for name in (first, late)] == [2, 2]

    for package in ("mdfe", "search", "reports"):
        shutil.copytree(ROOT / package, f"job/{package}")
    shutil.copy(space, "job")
    directory = Path.cwd()
    job = f"python -m search.run forks.yaml --seeds 1 --output {directory}/runs/job --storage {directory}/job-store"
    cluster.network.run_shell(
        f"cd {directory}/job && {RAY_EXECUTABLE} job submit --working-dir . -- {job}", env=os.environ | cluster.env
    )
    submitted, _ = command("search.run", space, "--seeds=1", "--output=runs/job", "--storage=job-store")
    assert submitted["epochs_trained"] == 0
    assert get_trial_scores(submitted).items() <= get_trial_scores(expected).items()


@mark_as_cluster_test
def test_the_documented_commands_for_an_own_cluster_work(tmp_path):
    lookalikes.write_manifest(tmp_path / "data")
    for package in ("mdfe", "search", "reports", "spaces"):
        shutil.copytree(ROOT / package, f"checkout/{package}")
    script = "".join(extract_code_blocks("sh", [ROOT / "docs" / "clusters.md"]))
    for documented, replacement in {
        "ray start": "ray start --disable-usage-stats --object-store-memory=100000000 --num-cpus=1",
        "--head": "--head --node-ip-address=127.0.0.1",
        "HEAD:6379": f"{HEAD_ADDRESS} --node-ip-address=127.0.0.2 --num-gpus=1 --dashboard-agent-listen-port=0",
        "run nla": f"run nla --seeds=1 {' '.join(TINY)}",
        "/data/VeRi": f"{tmp_path}/data",
        "/shared/": f"{tmp_path}/",
    }.items():
        assert documented in script
        script = script.replace(documented, replacement)
    with private_network.create_private_home({}) as home, private_network.create_private_network() as network:
        environment = os.environ | private_network.get_ray_environment(home)
        # Ray's daemons would hold a pipe open.
        script = f"exec > output.txt 2>&1; set -e; cd checkout; ray get-auth-token --generate\n{script}"
        assert network.run_shell(script, check=False, env=environment).returncode == 0, Path("output.txt").read_text()
    assert (
        len(list_mlflow_runs("checkout/runs")) == len(list_mlflow_runs()) == len(list_stored_files("results/*")) == 10
    )


@mark_as_cluster_test
def test_workers_killed_before_a_fork_during_a_write_and_during_a_trial_change_no_score(cluster, local_reference):
    space, expected = local_reference

    def suspend_checkpoint_writer():
        for name, actor in cluster.find_actors().items():
            for _ in range(3000):
                with contextlib.suppress(OSError):
                    if any(
                        re.search(r"checkpoints/.*partial", str(fd.readlink()))
                        for fd in Path(f"/proc/{actor.pid}/fd").iterdir()
                    ):
                        actor.suspend()
                        if list_stored_files("checkpoints/*.partial"):
                            return name
                        actor.resume()
        return None

    workers = [cluster.add_worker() for _ in range(2)]
    process = start_search(cluster, space, "--storage", "store")
    wait_until(lambda: len(cluster.find_actors()) == 2)
    assert not list_stored_files("checkpoints/*")
    cluster.kill_worker(workers[0])
    cluster.kill_worker(wait_until(suspend_checkpoint_writer, max_interval=0.02))
    last = cluster.add_worker()
    result_count = len(list_stored_files("results/*"))
    wait_until(lambda: len(list_stored_files("results/*")) > result_count)
    fork_count = len(list_stored_files("checkpoints/*.fork"))
    wait_until(lambda: len(list_stored_files("checkpoints/*.fork")) > fork_count)
    cluster.kill_worker(last)
    cluster.add_worker()
    result = wait_for_exit(process)
    assert result.stderr.count("its worker was lost") >= 3
    assert get_trial_scores(json.loads(result.stdout)) == get_trial_scores(expected)
    assert [run.info.status for run in list_mlflow_runs()] == ["FINISHED"] * 8


@mark_as_cluster_test
def test_storage_and_dataset_errors_are_reported_before_training(cluster, tmp_path):
    space, data = write_file("a.yaml", "name: a"), tmp_path / "data"
    lookalikes.write_manifest(data)
    shutil.copytree(data, "other")
    for path in Path("other").glob("*/0001*.jpg"):
        lookalikes.write_image(path, "another")
    for worker, arguments, message in (
        ({"hidden": [tmp_path / "runs", data]}, [], "does not share the storage"),
        (None, ["--storage=store"], "cannot read the dataset"),
        ({"replaced": {data: tmp_path / "other"}}, ["--storage=store"], "is different"),
    ):
        if worker:
            cluster.remove_workers()
            cluster.add_worker(**worker)
        assert message in wait_for_exit(start_search(cluster, space, "--data", data, *TINY, *arguments), 2).stderr
    assert not list_stored_files("checkpoints/*")


@mark_as_cluster_test
def test_a_request_that_no_node_can_meet_is_refused_and_never_runs_on_the_head(cluster):
    assert (
        "no node of this cluster has"
        in wait_for_exit(start_search(cluster, "nla", env={"MDFE_JOIN_TIMEOUT": "1"}), 2).stderr
    )
    assert not Path("runs/store/checkpoints").exists()


@mark_as_cluster_test
def test_a_cluster_without_a_gpu_node_scales_up_to_its_maximum(local_reference):
    space, expected = local_reference
    node_types = {
        "head": {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 0},
        "gpu": {"resources": {"CPU": 1, "GPU": 1, "object_store_memory": 10**8}, "node_config": {}, "max_workers": 2},
    }
    # Ray's real autoscaler, with its provider that launches nodes as local processes.
    provider = {"type": "fake_multinode", "use_node_id_as_ip": True}
    provider |= {"disable_node_updaters": True, "disable_launch_config_check": True}
    config = {
        "cluster_name": "test",
        "provider": provider,
        "available_node_types": node_types,
        "head_node_type": "head",
    }
    config |= {"max_workers": 2, "idle_timeout_minutes": 5, "upscaling_speed": 1.0, "auth": {}, "file_mounts": {}}
    list_keys = ("cluster_synced_files", "initialization_commands", "setup_commands", "rsync_exclude", "rsync_filter")
    config |= {key: [] for key in list_keys} | {"docker": {}, "file_mounts_sync_continuously": False}
    config |= {f"{role}_{step}_commands": [] for role in ("head", "worker") for step in ("setup", "start_ray")}
    with private_network.start_cluster(config) as cluster:
        result = wait_for_exit(start_search(cluster, space, "--seeds=2"))
    assert "waiting for the autoscaler" in result.stderr
    assert "2 trials at a time" in result.stderr
    assert get_trial_scores(json.loads(result.stdout)) == {
        key: values for key, values in get_trial_scores(expected).items() if key[1] < 2
    }


@mark_as_cluster_test
def test_a_study_survives_outages_of_s3_and_mlflow_and_leaks_no_secret(cluster, local_reference, tmp_path, request):
    space, expected = local_reference
    network, secret = cluster.network, "hunter2secret"
    s3_server = f"{sys.executable} {ROOT}/tests/support/s3_server.py 9000 {tmp_path}/outage"
    request.addfinalizer(network.start_service(s3_server, "s3.log", cluster.env))
    Path("server").mkdir()
    mlflow = f"cd {tmp_path}/server && {sys.executable} -m mlflow server --host 127.0.0.1 --port 5000 --workers 1"
    server_environment = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    kill_mlflow = network.start_service(mlflow, "mlflow.log", server_environment)
    for _ in range(2):
        cluster.add_worker(hidden=[tmp_path])
    network.wait_for_port(9000)
    network.wait_for_port(5000)
    options = "endpoint_override=127.0.0.1:9000&scheme=http&region=us-east-1&allow_bucket_creation=true"
    storage, tracking = f"s3://id:{secret}@bucket/store?{options}", f"http://me:{secret}@127.0.0.1:5000"
    bucket = f"from pyarrow import fs; fs.FileSystem.from_uri({storage!r})[0].create_dir('bucket')"
    network.run_shell(f'{sys.executable} -c "{bucket}"', env=os.environ | cluster.env)

    with Path("output.txt").open("w") as output:
        process = start_search(cluster, space, "--storage", storage, "--tracking-uri", tracking, stderr=output)
        wait_until(lambda: ": mAP" in Path("output.txt").read_text())
        Path("outage").touch()
        kill_mlflow()
        time.sleep(S3_OUTAGE_SECONDS)
        assert not network.run_shell("ss -Hltn sport = :9000").stdout
        assert Path("output.txt").read_text().count(": mAP") < 8
        Path("outage").unlink()
        wait_until(lambda: Path("output.txt").read_text().count(": mAP") == 8)
        wait_until(lambda: "Cannot log to MLflow for now" in Path("output.txt").read_text())
        request.addfinalizer(network.start_service(mlflow, "mlflow.log", server_environment))
        result = json.loads(process.communicate(timeout=200)[0])
    assert (process.returncode, get_trial_scores(result)) == (0, get_trial_scores(expected))
    assert result["epochs_trained"] == expected["epochs_trained"]
    assert [run.info.status for run in list_mlflow_runs(uri=f"sqlite:///{tmp_path}/server/mlflow.db")] == [
        "FINISHED"
    ] * 8
    for module in ("reports", "search.export"):
        output = run_command(
            module, "forks", "--tracking-uri", tracking, "--output", "laptop", prefix=network.get_command_prefix()
        )
        assert secret not in output.stdout + output.stderr
    rerun = wait_for_exit(start_search(cluster, space, "--storage", storage, "--tracking-uri", tracking))
    assert json.loads(rerun.stdout)["epochs_trained"] == 0
    files = [path for directory in (tmp_path, cluster.home) for path in directory.rglob("*") if path.is_file()]
    assert [path for path in files if secret.encode() in path.read_bytes()] == []
