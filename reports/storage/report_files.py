"""Writing a report's files to a directory or to MLflow. A finished report stays until a new one is finished."""

import functools
import json
import re
import tempfile
import threading
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Protocol, Self

from mdfe.cli.console import print_message
from mdfe.fingerprint.digests import hash_bytes, hash_values
from mdfe.io.atomic_write import write_atomically
from reports.rendering.html import PAGE_FILENAME, render_report
from reports.schema import TrialState
from reports.storage.study_records import StoredStudy, list_trials, serialize_record
from reports.storage.workspace import is_read_only

UNFINISHED_DIRECTORY, EARLIER_DIRECTORY = "unfinished", "earlier"
_MANIFEST_COMMENT = re.compile(rb"<!-- contents: (.*) -->")  # The page's last line, so that both are replaced at once.
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_RENDER_LOCK = threading.Lock()  # matplotlib's settings are global.


class ReportDirectory(Protocol):
    def __truediv__(self, name: str) -> Self: ...

    def list_files(self) -> list[str]: ...

    def read_file(self, name: str) -> bytes: ...

    def write_files(self, files: Mapping[str, bytes]) -> None:
        """Write in the order given."""

    def delete_files(self, names: list[str]) -> None: ...


@dataclass(frozen=True)
class LocalDirectory:
    path: Path

    def __truediv__(self, name: str) -> LocalDirectory:
        return LocalDirectory(self.path / name)

    def list_files(self) -> list[str]:
        return [path.name for path in self.path.glob("*") if path.is_file()]

    def read_file(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def write_files(self, files: Mapping[str, bytes]) -> None:
        for name, content in files.items():
            write_atomically(self.path / name, content, durable=False)

    def delete_files(self, names: list[str]) -> None:
        for name in names:
            (self.path / name).unlink()


@dataclass(frozen=True)
class _ReportManifest:
    """What a report covers. A page without a manifest counts as finished, and as covering unknown trials."""

    files: list[str]
    stamp: str = ""  # A hash of the record and of the code that rendered it.
    complete: bool = True
    finished: list[str] | None = None  # Trial keys.


# Replaces the page in UNFINISHED_DIRECTORY when the study finishes, because a browser may still be reloading that URL.
_REDIRECT_PAGE = (
    f'<!doctype html>\n<meta charset="utf-8">\n<meta http-equiv="refresh" content="0; url=../{PAGE_FILENAME}">\n'
    f'<title>Finished</title>\n<p>The study has finished: <a href="../{PAGE_FILENAME}">open its report</a>.</p>'
).encode()
_REDIRECT_MANIFEST = _ReportManifest([PAGE_FILENAME], stamp="redirect", complete=False, finished=[])


class Report:
    """A study's report. It is rendered at most once, when the first directory needs its files."""

    def __init__(self, study: StoredStudy, *, reuse: bool = False) -> None:
        """With `reuse`, a directory keeps a report that the same code made from the same record."""
        self._study, self._record, self._reuse = study, study.record, reuse
        self._stamp = hash_values(hash_bytes(serialize_record(study.record)), _hash_package_source())

    def write_to_workspace(self, workspace: Path) -> Path:
        """Write the report under `workspace`, and return the path of its HTML page."""
        directory = get_report_directory(
            _select_writable_workspace(workspace), self._study.alias or self._study.entry.title
        )
        return directory / self.write_to_directory(LocalDirectory(directory))

    def write_to_directory(self, directory: ReportDirectory) -> str:
        """Write the report, and return the page's relative path. The directory's manifest determines what is kept."""
        is_complete, manifest = self._record.complete, _read_manifest(directory)
        unfinished_directory = directory / UNFINISHED_DIRECTORY
        if manifest and manifest.complete and not is_complete:
            self._replace_report(unfinished_directory, _read_manifest(unfinished_directory))
            return f"{UNFINISHED_DIRECTORY}/{PAGE_FILENAME}"
        self._replace_report(directory, manifest)
        if is_complete and (outdated := _read_manifest(unfinished_directory)) and outdated != _REDIRECT_MANIFEST:
            _replace_report_files(unfinished_directory, outdated, {PAGE_FILENAME: _REDIRECT_PAGE}, _REDIRECT_MANIFEST)
        return PAGE_FILENAME

    def _replace_report(self, directory: ReportDirectory, old: _ReportManifest | None) -> None:
        if self._reuse and old and old.stamp == self._stamp:
            return
        finished_keys = [
            trial.key for trial in list_trials(self._record) if trial.outcome.status is TrialState.FINISHED
        ]
        new = _ReportManifest(list(self._files), self._stamp, self._record.complete, finished_keys)
        if old and old.complete and (old.finished is None or not set(old.finished) <= set(finished_keys)):
            _archive_report(directory, old)
        _replace_report_files(directory, old, self._files, new)

    @functools.cached_property
    def _files(self) -> dict[str, bytes]:
        with _RENDER_LOCK:
            return render_report(self._study.analysis, self._study.get_curve, self._stamp)


def write_comparison_report(workspace: Path, study_names: list[str], files: dict[str, bytes]) -> Path:
    """Write the report of a comparison between studies, and return its page's path."""
    name = re.sub(r"\W+", "-", " against ".join(study_names)).strip("-")[:60]
    path = _select_writable_workspace(workspace) / "reports" / "comparisons" / f"{name}-{hash_values(study_names)[:6]}"
    directory = LocalDirectory(path)
    _replace_report_files(directory, _read_manifest(directory), files, _ReportManifest(list(files)))
    return path / PAGE_FILENAME


def _select_writable_workspace(workspace: Path) -> Path:
    if not is_read_only(workspace):
        return workspace
    print_message(f"{workspace} is read-only, so the report is written to a temporary directory.")
    return Path(tempfile.mkdtemp(prefix="mdfe-"))


def get_report_directory(workspace: Path, title: str) -> Path:
    """Return the study's report directory. A hash suffix separates titles that map to the same file name."""
    name = re.sub(r"\W+", "-", title).strip("-")[:60]
    is_plain = re.fullmatch(r"[a-z0-9_]{1,30} \([\w-]{1,28}\)", title)
    return workspace / "reports" / (name if is_plain else f"{name}-{hash_values(title)[:6]}")


@functools.cache
def _hash_package_source() -> str:
    paths = sorted([*_PACKAGE_DIRECTORY.rglob("*.py"), *_PACKAGE_DIRECTORY.rglob("templates/*")])
    return hash_values([hash_bytes(path.read_bytes()) for path in paths])


def _read_manifest(directory: ReportDirectory) -> _ReportManifest | None:
    """Return None without a page. If a listed file is missing, the manifest has no stamp, so it is not reused."""
    names = directory.list_files()
    if PAGE_FILENAME not in names:
        return None
    match = _MANIFEST_COMMENT.fullmatch(directory.read_file(PAGE_FILENAME).rstrip().rpartition(b"\n")[2])
    manifest = _ReportManifest(**json.loads(match[1])) if match else _ReportManifest(names)
    existing_names = [name for name in manifest.files if name in names]
    return manifest if existing_names == manifest.files else replace(manifest, files=existing_names, stamp="")


def _archive_report(directory: ReportDirectory, manifest: _ReportManifest) -> None:
    files = {name: directory.read_file(name) for name in manifest.files}
    name = f"{time.strftime('%Y-%m-%d')}-{hash_bytes(files[PAGE_FILENAME])[:6]}"
    (directory / EARLIER_DIRECTORY / name).write_files(files)


def _replace_report_files(
    directory: ReportDirectory, old: _ReportManifest | None, files: dict[str, bytes], new: _ReportManifest
) -> None:
    """Write the page last: a directory without one holds no report."""
    directory.delete_files([name for name in (old.files if old else ()) if name not in new.files])
    page = b"%b\n<!-- contents: %b -->\n" % (files[PAGE_FILENAME], json.dumps(asdict(new)).encode())
    directory.write_files({name: files[name] for name in files if name != PAGE_FILENAME} | {PAGE_FILENAME: page})
