"""The manual's example, as written."""

import json
from pathlib import Path

import pytest

from tests.support import private_network
from tests.support.commands import (
    ROOT,
    extract_code_blocks,
    require_programs,
    run_shell,
    start_command,
    wait_for_exit,
    write_file,
)
from tests.support.installation import Installation

PAGE = [ROOT / "docs" / "parts.md"]


def write_documented_parts_example(directory):
    write_file(f"{directory}/parts.py", extract_code_blocks("python", PAGE)[0])
    return write_file(f"{directory}/gate.yaml", extract_code_blocks("yaml", PAGE)[0] + "base: {epochs: 2}\n")


@pytest.mark.slow
def test_the_example_runs_from_a_wheel_in_an_empty_directory(tmp_path):
    installation, directory = Installation(tmp_path, "wheel"), write_documented_parts_example("empty").parent
    assert "Report:" in installation.run_command("bash", "-ec", extract_code_blocks("sh", PAGE)[0], cwd=directory)
    output = installation.run_command("python", str(ROOT / "tests/programs/load_gate_model.py"), cwd=directory)
    assert str(installation.site_packages) in output
    assert "attention.ratio 8" in output
    assert "metric_loss.temperature: 0.1" in (directory / "best.yaml").read_text()
    assert (directory / "gate.onnx").stat().st_size > 100_000


@pytest.mark.slow
@require_programs("unshare", "nsenter", "ip", "ss", root=True)
def test_the_example_runs_on_a_cluster_whose_workers_cannot_read_the_file():
    space = write_documented_parts_example("own")
    with private_network.start_cluster() as cluster:
        cluster.add_worker([space.parent])
        arguments = space, "--address", private_network.HEAD_ADDRESS, "--storage", "store", "--json"
        env = cluster.env | {"PYTHONPATH": str(ROOT)}
        result = json.loads(
            wait_for_exit(
                start_command("search.run", *arguments, prefix=cluster.network.get_command_prefix(), env=env)
            ).stdout
        )
    assert [trial["status"] for trial in result["trials"]] == ["finished"] * 3
    assert len({trial["mAP"] for trial in result["trials"]}) == 3
    assert Path(result["report"]).is_file()
    export_commands = extract_code_blocks("sh", PAGE)[0].partition("\n")[2].replace("parts.py", "own/parts.py")
    run_shell(export_commands)
    assert Path("gate.onnx").stat().st_size > 100_000
