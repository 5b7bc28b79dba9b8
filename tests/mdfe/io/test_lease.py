import errno
from pathlib import Path

import pytest

from mdfe.errors import InputError
from mdfe.io.locking import lock_directory
from tests.programs.hold_lease import disable_flock
from tests.support.commands import start_command


@pytest.mark.parametrize("error_number", [errno.ENOSYS, pytest.param(errno.ENOLCK, marks=pytest.mark.slow)])
def test_without_flock_a_lease_lasts_only_while_its_process_on_another_node_runs(monkeypatch, error_number):
    disable_flock(monkeypatch, error_number)
    with start_command("tests.programs.hold_lease", error_number) as holder:
        try:
            assert holder.stdout.readline()
            with pytest.raises(InputError, match="is busy"), lock_directory(Path("runs")):
                pass
        finally:
            holder.kill()
    with lock_directory(Path("runs")):
        assert "another-node" not in Path("runs/.lock.lease").read_text()
