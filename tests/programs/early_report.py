"""`search.run`, but it writes one intermediate report as soon as training is in progress, instead of every 80 s."""

import pytest

from mdfe.cli import command_line
from search import run
from search.execution import recorder

INTERVAL_SECONDS = recorder.REPORT_INTERVAL_SECONDS
monkeypatch = pytest.MonkeyPatch()


class IntervalResettingReport(recorder.Report):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        monkeypatch.setattr(recorder, "REPORT_INTERVAL_SECONDS", 100 * INTERVAL_SECONDS)


if __name__ == "__main__":
    monkeypatch.setattr(recorder, "REPORT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(recorder, "REPORT_INTERVAL_SNAPSHOTS", 0)
    monkeypatch.setattr(recorder, "Report", IntervalResettingReport)
    command_line.run_command(run.create_parser(), run.run_search)
