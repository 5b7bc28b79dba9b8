"""Notes on the dataset that commands print beside a score."""

from reports.analysis.ranking import analyze_study
from reports.rendering import summary_text
from tests.support.commands import write_file
from tests.support.dataset_writers import PHOTOS, Photo, write_manifest
from tests.support.driver import plan_run

SETTINGS = ("pretrained=false", "width=0.125", "image_size=32", "padding=2", "epochs=1", "warmup_epochs=0")
TINY = [f"--set={setting}" for setting in SETTINGS]
NO_CAMERAS = "neighbouring frames count as matches"


def write_long_tailed_dataset():
    """Without cameras: 32 identities of 4 training images, and one of 200."""
    photos = [Photo("train", vehicle, 1, frame) for vehicle in range(41, 49) for frame in range(4)]
    photos += [Photo("train", 50, 1, frame) for frame in range(200)]
    return write_manifest("d", PHOTOS + photos, "path,identity,split")


def test_study_reports_missing_cameras_and_short_epochs(capsys):
    space = write_file("a.yaml", "split: test\nvary: {r: [4, 8]}\n")
    study = plan_run(space, "--data", write_long_tailed_dataset(), *TINY, curve=lambda recipe, epoch: 50.0).study
    assert "An epoch holds about 128 of the 328 training images" in " ".join("".join(capsys.readouterr()).split())
    assert any(
        NO_CAMERAS in remark for remark in summary_text.list_result_caveats(analyze_study(study.create_record()))
    )


def test_training_and_evaluation_report_missing_cameras(command):
    result, output = command("mdfe.train", "--data", write_long_tailed_dataset(), *TINY)
    assert "An epoch holds about 128 of the 328 training images" in " ".join(output.split())
    assert NO_CAMERAS in " ".join(output.split())
    assert NO_CAMERAS in " ".join(command("mdfe.evaluate", result["model"], "--data", "d")[1].split())
