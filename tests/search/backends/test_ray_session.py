"""How a private Ray starts and ends, and what it contacts."""

import os
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from search.backends.ray_session import start_local_ray
from tests.support.commands import filter_running, require_programs, run_command, start_command, wait_until, write_file
from tests.support.private_network import create_private_network


def test_sigkill_during_rays_start_leaves_no_process_and_spares_unrelated_ones(tmp_path):
    space = write_file("a.yaml", "seeds: 2")
    process = start_command("search.run", space, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    driver = psutil.Process(process.pid)
    wait_until(lambda: len(driver.children(recursive=True)) > len(driver.children()) > 2)  # The raylet has its agents.
    unrelated = subprocess.Popen(["sleep", "60"], cwd=tmp_path / "runs/.scratch/code", start_new_session=True)
    children = driver.children(recursive=True)
    process.kill()
    process.wait()
    wait_until(lambda: not filter_running(children), 15)
    assert unrelated.poll() is None
    unrelated.kill()
    unrelated.wait()


@pytest.mark.slow
@require_programs("unshare", "nsenter", "ip", root=True)
def test_an_unreachable_address_is_rejected_with_its_source():
    space = write_file("a.yaml", "seeds: 1")
    with create_private_network() as network:
        options = {"code": 2, "env": {"RAY_ADDRESS": "127.0.0.1:6379"}, "prefix": network.get_command_prefix()}
        variable_error = run_command("search.run", space, **options).stderr
        flag_error = run_command("search.run", space, "--address=127.0.0.1:6380", **options).stderr
    assert "unset RAY_ADDRESS" in variable_error
    assert "--address" not in variable_error
    assert "--address 127.0.0.1:6380: cannot join" in flag_error


def test_a_start_timeout_becomes_an_error_message(monkeypatch, tmp_path):
    def raise_timeout(*arguments, **options):
        raise Exception("The current node timed out during startup. This could happen because...")

    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr("ray.init", raise_timeout)
    monkeypatch.setattr("ray.shutdown", lambda: None)
    (tmp_path / "code").mkdir()
    with pytest.raises(OSError, match=r"timed out during startup\. .* again$"), start_local_ray(tmp_path, 1, 0):
        pass


@pytest.mark.slow
def test_a_private_ray_sends_nothing_to_a_proxy_and_its_workers_read_the_users_aws_directory(tmp_path):
    write_file("home/.aws/credentials", "[test]")
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        env = dict.fromkeys(("http_proxy", "https_proxy"), f"http://127.0.0.1:{proxy.getsockname()[1]}")
        env |= {"no_proxy": "", "NO_PROXY": "", "HOME": str(tmp_path / "home"), "RAY_metrics_report_interval_ms": "500"}
        assert run_command("tests.programs.read_aws_credentials", env=env).stdout == "[test]\n"
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            print(proxy.accept()[0].recv(200))
    assert Path("home/.aws/credentials").exists()
