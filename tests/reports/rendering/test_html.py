"""The report page in a browser, opened without the files beside it."""

import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from reports.analysis.ranking import analyze_study
from reports.rendering.html import PAGE_FILENAME, render_report
from reports.schema import METRICS, FinalTraining
from tests.support.browser import open_browser_page
from tests.support.commands import require_programs
from tests.support.study_records import create_grid_study, create_special_character_study, create_two_objective_search

pytestmark = [pytest.mark.slow, require_programs("chromium", "pdftotext")]


@pytest.fixture
def page():
    with open_browser_page(width=1200) as page:
        yield page


def write_page(study):
    """Write only the page. Return its URI, and all files of the report."""
    files = render_report(analyze_study(study), lambda key, metric: {1: 1.0, 2: 2.0}, "stamp")
    (path := Path(PAGE_FILENAME).resolve()).write_bytes(files[PAGE_FILENAME])
    return path.as_uri(), files


@pytest.mark.parametrize(
    "study", [create_special_character_study(name="<script>"), create_grid_study(200, seeds=1)], ids=["names", "long"]
)
def test_page_renders_offline_without_errors(page, study):
    (uri, _), events = write_page(study), []
    for event_name in ("console", "pageerror", "dialog", "request"):
        page.on(event_name, lambda event: events.append(getattr(event, "url", str(event))))
    page.goto(uri)
    assert [event for event in events if not event.startswith("data:")] == [uri]
    assert set(page.locator(".ranked td:first-child").all_inner_texts()) == {row.name for row in study.rows}
    assert page.locator("script, td b, td i").count() == 0
    assert page.evaluate("document.images.length >= 3 && [...document.images].every(image => image.naturalWidth)")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_widest_table_fits_the_screen_and_a4_and_every_file_downloads(page):
    study = create_two_objective_search()
    suffix = ", optimizer=adam, lr=0.000352, weight_decay=0.00051, erasing=0.55"
    rows = [replace(row, name=row.name + suffix, published=dict.fromkeys(METRICS, 97.13)) for row in study.rows]
    final_training = FinalTraining(row=rows[1].name, dataset="crops", seed=0, scores={"mAP": 81.25})
    uri, files = write_page(
        replace(
            study, rows=rows, reference=rows[0].name, layout="veri776", split="test", final_trainings=[final_training]
        )
    )
    page.goto(uri)
    assert page.locator(".ranked th").count() == 15
    assert page.locator(".scroll").evaluate_all("boxes => boxes.every(box => box.scrollWidth <= box.clientWidth)")
    assert "81.25 mAP on the test split of crops" in page.inner_text(".summary")

    page.pdf(path="page.pdf", format="A4")
    text = subprocess.run(["pdftotext", "-layout", "page.pdf", "-"], check=True, capture_output=True, text=True).stdout
    printed_table = text.partition("Results\n")[2].partition("Pareto front\n")[0]
    low, high = analyze_study(study).winner.difference.interval
    assert f"[{low:+.2f}, {high:+.2f}]" in printed_table
    assert (printed_table.count("confirmed"), printed_table.count("97.13")) == (3, 3 * len(rows))

    links = {link.get_attribute("download"): link for link in page.locator("a[download]").all()}
    assert links.keys() == files.keys() - {PAGE_FILENAME}
    for name in ("table.csv", "table.tex", "cost.pdf", "cost.png"):
        with page.expect_download() as download:
            links[name].click()
        assert (download.value.suggested_filename, download.value.path().read_bytes()) == (name, files[name])
