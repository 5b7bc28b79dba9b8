from dataclasses import replace

from tests.support.recording import record_study, replace_trial_keys, replace_trial_states
from tests.support.study_records import create_grid_study


def test_a_finished_report_stays_until_a_new_one_is_finished(tracking, stub_rendering):
    def write_report(record):
        """Return the page's path and the directory's files, which must equal those in MLflow."""
        run = record_study(tracking, record)
        page = run.write_report(reuse=True)
        local_files, mlflow_files = (
            {str(path.relative_to(root)): path.read_text() for path in root.rglob("*.*") if path.name != "mine.txt"}
            for root in (directory, run.download_report())
        )
        assert local_files == mlflow_files
        return page, local_files

    directory, record = tracking.workspace / "reports/made_up-crops", create_grid_study(2, seeds=1)
    assert write_report(replace_trial_states(record, "running", 1))[0] == directory / "index.html"
    (directory / "mine.txt").touch()
    write_report(create_grid_study(1, seeds=1))
    _, finished_files = write_report(replace(record, objective="Rank1"))
    assert finished_files.keys() == {"index.html", "Rank1.png"}

    page, files = write_report(replace_trial_states(replace_trial_keys(record), "running", 3))
    assert page == directory / "unfinished/index.html"
    assert "complete: False" in page.read_text()
    assert finished_files.items() < files.items()

    page, files = write_report(replace_trial_keys(record))
    (archive,) = (directory / "earlier").iterdir()
    assert {path.name: path.read_text() for path in archive.iterdir()} == finished_files
    assert {path.name for path in directory.iterdir()} == {"index.html", "mAP.png", "earlier", "mine.txt", "unfinished"}
    assert [name for name in files if name.startswith("unfinished/")] == ["unfinished/index.html"]
    assert 'content="0; url=../index.html"' in files["unfinished/index.html"]
    modified_at = page.stat().st_mtime_ns
    assert write_report(replace_trial_keys(record))[0].stat().st_mtime_ns == modified_at
