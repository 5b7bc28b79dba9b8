"""The project as a whole: its imports, its wheel and its manual."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from mdfe.recipe import RECIPE_FIELDS
from search.space.designs import expand_design
from search.space.schema import load_space
from tests.support import lookalikes
from tests.support.commands import (
    DOC_PAGES,
    ROOT,
    extract_code_blocks,
    require_programs,
    run_command,
    run_shell,
    write_file,
)
from tests.support.installation import Installation
from tests.support.source_edits import add_documented_attention_block

PACKAGES = ("mdfe", "reports", "search")


def test_the_trainer_and_the_gpu_benchmark_load_without_optional_dependencies():
    absent = ["ray", "mlflow", "pydantic", "optuna", "ruamel", "rich", "pandas", "pyarrow", "timm", "psutil"]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    script += "; import benchmarks.gpu, benchmarks.training as b, mdfe.models.network as n"
    script += "; print(n.Network(b.Recipe(width=0.125, pretrained=False)).channels)"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True).stdout == "256\n"


@pytest.mark.parametrize("text", extract_code_blocks("yaml"))
def test_the_manuals_spaces_load(text):
    write_file("parts.py", extract_code_blocks("python", [ROOT / "docs" / "parts.md"])[0])
    assert expand_design(load_space(write_file("space.yaml", text)), demo=False)


def test_the_manual_has_every_recipe_key_and_no_dead_link():
    assert [key for key in RECIPE_FIELDS if f"`{key}`" not in (ROOT / "docs" / "spaces.md").read_text()] == []
    for page in DOC_PAGES:
        targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
        assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_option_in_the_manual_exists():
    used = {}
    for page in DOC_PAGES:
        for module, rest in re.findall(
            r"python -m ((?:search|mdfe|reports)[\w.]*)((?:[^`\n]|(?<=\\)\n)*)", page.read_text()
        ):
            used.setdefault(module, set()).update(re.findall(r"(?<= )--[a-z-]+", rest))
    assert len(used) >= 10
    for module, options in used.items():
        assert options <= set(re.findall(r"--[a-z-]+", run_command(module, "--help").stdout)), module


@pytest.mark.slow
def test_the_walkthrough_runs_as_written(tmp_path):
    lookalikes.write_manifest(tmp_path / "crops")
    lookalikes.write_image(tmp_path / "car.jpg")
    page = [ROOT / "docs" / "walkthrough.md"]
    write_file("question.yaml", extract_code_blocks("yaml", page)[0])
    script = "".join(
        line for block in extract_code_blocks("sh", page) for line in block.splitlines(True) if "search.ui" not in line
    )
    # The same commands, with less to compute.
    settings = "--set epochs=1 --set image_size=32 --set width=0.125 --set pretrained=false --max-concurrent 1"
    script = script.replace("search.run question.yaml", f"search.run question.yaml {settings}")
    run_shell(script)
    run_shell(shlex.join(["python", "-c", "".join(extract_code_blocks("python", page))]))
    assert Path("runs/matches.png").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("mdfe.models.se", "my_block", "my_block is not a module inside the package mdfe"),
        ('("r",)', '("ratio",)', "'ratio' is not a recipe key"),
        ("-> None:", "-> None", "se.py: line 5: expected ':'"),
    ],
)
def test_an_error_in_adding_a_block_is_named_while_planning(old, new, message):
    add_documented_attention_block(old, new)
    space = write_file("se.yaml", "design: optimize\nvary: {attention: [nla, se]}\nbudget: {trials: 2}")
    assert message in run_command("search.run", space, "--dry-run", code=2).stderr


def test_python_m_search_lists_every_command():
    commands = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__main__")
        for package in PACKAGES
        for path in (ROOT / package).rglob("*.py")
        if re.search(r"(?<!def )run_command\(", path.read_text())
    }
    assert set(re.findall(r"python -m (\S+)", run_command("search").stdout)) == commands


@pytest.mark.slow
@require_programs("git")
def test_a_wheel_and_a_git_url_install_the_same_files_with_the_shipped_spaces(tmp_path_factory):
    """tests/integration/test_parts_manual.py trains from an installed wheel."""
    wheel, git = (Installation(tmp_path_factory.mktemp(source), source) for source in ("wheel", "git"))
    assert git.read_package_files() == wheel.read_package_files()
    assert not (git.site_packages / "spaces").exists()
    assert not (wheel.site_packages / "spaces").exists()
    assert str(git.site_packages) in git.run_command("python", "-c", "import search; print(search.__file__)")
    assert "paper/table8" in git.run_command("python", "-m", "search.spaces")
    by_name, by_path = (
        json.loads(git.run_command("python", "-m", "search.run", space, "--dry-run", "--json"))["trials"]
        for space in ("nla", "spaces/nla.yaml")
    )
    assert (len(by_name), by_name) == (30, by_path)
