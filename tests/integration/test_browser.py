import socket
from dataclasses import replace

import pytest

from reports.schema import RemainingWork
from reports.storage.liveness import add_heartbeat
from tests.support.browser import open_browser_page
from tests.support.commands import filter_running, list_mlflow_runs, require_programs, start_command, wait_until
from tests.support.recording import create_final_history, record_final_training, record_study, replace_trial_states
from tests.support.study_records import create_grid_study


@pytest.fixture
def page():
    with open_browser_page() as page:
        yield page


@pytest.mark.slow
@require_programs("chromium")
def test_open_page_shows_a_stopped_run_and_redirects_to_the_finished_report(tracking, page, monkeypatch):
    def publish_report(study):
        return record_study(tracking, study).write_report().as_uri()

    monkeypatch.setattr("reports.rendering.figures.generate_plots", lambda analysis, curve: [])
    finished_uri = publish_report(create_grid_study(1, seeds=1))
    under_way = add_heartbeat(RemainingWork(epochs_left=9, seconds_left=None), timeout_seconds=600)
    page.goto(
        publish_report(replace(replace_trial_states(create_grid_study(1, seeds=2), "running", 1), under_way=under_way))
    )
    assert page.url != finished_uri
    assert (page.get_by_text("Remaining in this run").first.is_visible(), page.is_visible("#stopped")) == (True, False)

    page.clock.set_fixed_time(under_way.expires_at + 1)
    page.reload()
    assert (page.get_by_text("Remaining in this run").first.is_visible(), page.is_visible("#stopped")) == (False, True)

    publish_report(create_grid_study(1, seeds=2))
    page.reload(wait_until="commit")
    page.wait_for_url(finished_uri)
    assert "over 2 seeds" in page.inner_text("body")


@pytest.mark.slow
@require_programs("chromium")
def test_mlflow_links_work_during_and_after_a_run(tracking, page):
    import psutil

    def open_link(link):
        page.goto("about:blank")
        page.goto(link)
        page.locator('[row-index="0"]').first.wait_for()

    def wait_for_text(row, text):
        page.locator(f'[row-index="{row}"]').get_by_text(text).first.wait_for()

    page.set_viewport_size({"width": 2400, "height": 900})
    study, other = create_grid_study(3), create_grid_study(1, seeds=1, name="other")
    record = record_study(tracking, replace_trial_states(study, "running", 1))
    record_study(tracking, other)
    record_final_training(tracking, create_final_history(other, lr=0.5))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ui = start_command("search.ui", "--port", port)
    try:
        assert f"http://127.0.0.1:{port}" in ui.stdout.readline()
        links = dict(ui.stdout.readline().strip().rsplit(": ", 1) for _ in range(3))
        servers = psutil.Process(ui.pid).children(recursive=True)
        assert {connection.laddr.ip for server in servers for connection in server.net_connections()} == {"127.0.0.1"}
        open_link(links["made_up (crops)"])
        wait_for_text(8, "running")

        record_study(tracking, study)
        record_final_training(tracking, create_final_history(study))
        open_link(links["made_up (crops)"])
        for column in ("mPSO", "test_mAP", "verdict", "winner"):
            page.get_by_role("columnheader").filter(has_text=column).first.wait_for()
        best = max(list_mlflow_runs(), key=lambda run: run.data.metrics.get("mAP", 0))
        wait_for_text(0, best.info.run_name)
        wait_for_text(9, "final: lr=0.0001, r=1")

        page.set_viewport_size({"width": 1280, "height": 720})
        table_box = page.locator(".ag-root").bounding_box
        wait_until(lambda: table_box()["width"] < 1280)
        for column in ("tags.`winner`", "metrics.`mAP`"):
            box = page.locator(f'.ag-header-cell[col-id="{column}"]').bounding_box()
            assert box["x"] + box["width"] <= table_box()["x"] + table_box()["width"]
        page.set_viewport_size({"width": 2400, "height": 900})

        open_link(links["other (crops), final trainings"])
        wait_for_text(0, "final: edited")
        wait_for_text(0, "61")

        # One row's three seeds: the page has an axis only for the params that differ.
        ids = ",".join(
            f'"{run.info.run_id}"' for run in tracking.client.search_runs([record.experiment_id], "params.r = '2'")
        )
        page.goto(f'http://127.0.0.1:{port}/#/compare-runs?runs=[{ids}]&experiments=["{record.experiment_id}"]')
        page.get_by_text("Comparing 3 Runs").first.wait_for()
        page.locator(".axis-title").first.wait_for()
        axis_titles = page.locator(".axis-title").all_text_contents()
        assert ("seed" in axis_titles, "key" in axis_titles) == (True, False)
    finally:
        ui.terminate()
        ui.communicate()
    wait_until(lambda: not filter_running(servers), 5)
