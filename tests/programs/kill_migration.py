"""Migrate copies of the workspace `runs`, each after SIGKILL has hit its migration twice, and print their stores."""

import itertools
import json
import os
import random
import shutil
import signal
import sys
from pathlib import Path

from mdfe.fingerprint.digests import hash_bytes
from reports.storage.legacy_records import list_workspace_studies
from search.storage.migrations import migrate_workspace

FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "sqlite3.connect"}


def run_migration_until_killed(workspace, kill_at):
    """Migrate in a child process that gets SIGKILL before its file operation `kill_at`. Return whether it did."""
    if pid := os.fork():
        exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert exit_code in (0, -signal.SIGKILL)
        return bool(exit_code)
    counter = itertools.count()

    def kill_if_due(event, _):
        if event in FILE_EVENTS and next(counter) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(kill_if_due)
    migrate_workspace(workspace)
    Path("operation-count.txt").write_text(str(next(counter)))
    os._exit(0)


def migrate_copy_and_print_store(kill_points):
    workspace = Path(shutil.copytree("runs", "copy", ignore=shutil.ignore_patterns("checkpoints")))
    kill_count, visible_titles = 0, []
    for kill_at in (*kill_points, None):
        kill_count += run_migration_until_killed(workspace, kill_at)
        visible_titles.append([study.entry.title for study in list_workspace_studies(workspace) if study.record.rows])
    paths = [path for path in workspace.glob("store/**/*") if path.is_file() and path.suffix != ".partial"]
    files = {str(path): hash_bytes(path.read_bytes()) for path in paths}
    shutil.rmtree(workspace)
    print(json.dumps({"kill_count": kill_count, "visible_titles": visible_titles, "files": files}), flush=True)


if __name__ == "__main__":
    list_workspace_studies(Path("runs"))  # Imports what the migration needs, so that imports are not counted.
    migrate_copy_and_print_store([])
    operation_count, generator = int(Path("operation-count.txt").read_text()), random.Random(0)
    for _ in range(int(sys.argv[1])):
        migrate_copy_and_print_store([generator.randrange(operation_count), generator.randrange(operation_count // 2)])
