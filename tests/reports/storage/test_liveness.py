"""A run that was killed is not reported as running."""

import subprocess
import time
from dataclasses import replace

import psutil
import pytest

from reports.schema import RemainingWork
from reports.storage.legacy_records import HEARTBEAT_TIMEOUT_SECONDS
from reports.storage.liveness import add_heartbeat, is_writer_running
from tests.support.commands import wait_until
from tests.support.recording import find_study, replace_trial_states, save_study, write_legacy_experiment
from tests.support.study_records import create_grid_study

REMAINING_WORK = RemainingWork(epochs_left=9, seconds_left=60)


def create_running_study(heartbeat):
    return replace(replace_trial_states(create_grid_study(1, seeds=1), "running", 1), under_way=heartbeat)


def test_status_says_stopped_as_soon_as_the_driver_is_killed(command):
    def get_status():
        document, messages = command("search.status")
        (entry,) = document["studies"]
        return entry["state"], set(entry["trials"]), entry["epochs_left"], "Remaining in this run" in messages

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as driver:
        save_study(create_running_study(replace(add_heartbeat(REMAINING_WORK, timeout_seconds=600), pid=driver.pid)))
        assert get_status() == ("under way", {"running"}, 9, True)
        driver.kill()
        wait_until(lambda: psutil.Process(driver.pid).status() == psutil.STATUS_ZOMBIE)
        assert get_status() == ("stopped", {"planned"}, None, False)
    assert get_status() == ("stopped", {"planned"}, None, False)


def test_a_process_that_started_after_the_last_write_is_not_the_driver():
    heartbeat, create_time = add_heartbeat(REMAINING_WORK, timeout_seconds=-1), psutil.Process().create_time()
    assert is_writer_running(heartbeat, written_at=create_time + 1)
    assert not is_writer_running(heartbeat, written_at=create_time - 60)


@pytest.mark.parametrize(("margin_seconds", "expected"), [(60, True), (-60, False)])
def test_a_driver_on_another_machine_or_of_an_earlier_release_runs_until_its_timeout(
    tracking, margin_seconds, expected
):
    heartbeat = replace(add_heartbeat(REMAINING_WORK, margin_seconds), pid_scope="another machine")
    assert is_writer_running(heartbeat, written_at=time.time()) == expected
    experiment_id = write_legacy_experiment(tracking, create_running_study(REMAINING_WORK), "0.2.0")
    written_at = time.time() - HEARTBEAT_TIMEOUT_SECONDS + margin_seconds
    tracking.client.set_experiment_tag(experiment_id, "mdfe.written", str(written_at))
    assert find_study().entry.is_running == expected
