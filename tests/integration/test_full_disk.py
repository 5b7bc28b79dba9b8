"""A full disk gives one line with the remedy, and no traceback."""

import errno
import os
import sys

import pytest
from sqlalchemy import event

from mdfe.cli import command_line
from reports.tracking.client import TrackingClient, TrackingError, translate_tracking_errors


def test_a_full_database_logs_no_traceback(tmp_path, capsys):
    client = TrackingClient(tmp_path, None, create=True).client
    run_id = client.create_run("0").info.run_id
    engine = client._tracking_client.store.engine
    # SQLite then refuses to grow the file, with the error of a full disk.
    event.listen(engine, "checkout", lambda connection, *_: connection.execute("PRAGMA max_page_count = 1"))
    with pytest.raises(TrackingError) as raised, translate_tracking_errors():
        client.set_tag(run_id, "large", "x" * 8000)
    assert "Traceback" not in capsys.readouterr().err
    assert str(raised.value) == "MLflow: database or disk is full"


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
def test_a_command_names_the_remedy(monkeypatch, capsys, code):
    def fail_to_write(arguments):
        raise OSError(code, os.strerror(code), "runs/file")

    monkeypatch.setattr(sys, "argv", ["command"])
    monkeypatch.setattr(command_line, "install_interrupt_handlers", lambda: None)
    with pytest.raises(SystemExit, match="1"):
        command_line.run_command(command_line.create_parser("command", None), fail_to_write)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: the disk is full")
    assert all(part in line for part in ("runs/file", "python -m search.clean"))
