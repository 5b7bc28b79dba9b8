"""The current code has the keys, weights and scores of the releases."""

import compileall
import functools
import json
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from safetensors.torch import save_file

from mdfe.datasets.demo import apply_demo_overlay
from mdfe.device.hardware import Hardware
from mdfe.fingerprint.equivalence import CodeEquivalence, to_first_release_fingerprint
from mdfe.fingerprint.keys import compute_fingerprint
from mdfe.fingerprint.releases import RELEASES, load_releases
from mdfe.models.network import Network
from mdfe.recipe import Recipe
from tests.support import releases
from tests.support.commands import (
    ROOT,
    require_programs,
    run_command,
    run_json_command,
    start_command,
    wait_for_exit,
)
from tests.support.old_workspaces import WIDTH_SETTING, extract_workspace
from tests.support.source_edits import apply_source_edits

PROGRAMS = ROOT / "tests" / "programs"
SAMPLER_RENAME = ("training/sampler.py", "group_identities", "identity_by_group")


def test_the_current_source_hash_of_every_component_is_listed():
    groups = load_releases()["equivalent"]
    hashes = releases.compute_source_hashes()
    assert hashes.keys() == groups.keys()
    assert [name for name, source_hash in hashes.items() if source_hash not in groups[name][-1]] == [], releases.__doc__


def is_prefix(earlier_groups, groups):
    closed_count = len(earlier_groups) - 1
    open_group = earlier_groups[-1]
    return groups[:closed_count] == earlier_groups[:-1] and groups[closed_count][: len(open_group)] == open_group


@pytest.mark.slow
@require_programs("git")
def test_the_list_was_only_ever_appended_to():
    path, current = RELEASES.relative_to(ROOT), load_releases()["equivalent"]
    git = functools.partial(subprocess.check_output, cwd=ROOT, text=True)
    first_commit = releases.COMMITS["0.2.0"]
    released_hashes = json.loads(git(["git", "show", f"{first_commit}:{path}"]))["equal"]
    assert all(current[name][0][0] == versions[0] for name, versions in released_hashes.items())
    for commit in git(["git", "log", "--format=%H", f"{first_commit}..", "--", path]).split():
        earlier = json.loads(git(["git", "show", f"{commit}:{path}"]))["equivalent"]
        assert [name for name in earlier if not is_prefix(earlier[name], current[name])] == [], commit


@pytest.mark.parametrize("changed_components", [(), ("trainer",)])
def test_the_tool_keeps_every_earlier_hash(changed_components):
    path, before = Path(shutil.copy(RELEASES, "releases.json")), load_releases()["equivalent"]
    with apply_source_edits(SAMPLER_RENAME):
        assert releases.append_source_hashes(path, changed_components) == ["trainer"]
        source_hash = releases.compute_source_hashes()["trainer"]
    *closed_groups, open_group = before["trainer"]
    groups = [open_group, [source_hash]] if changed_components else [[*open_group, source_hash]]
    assert json.loads(path.read_bytes())["equivalent"] == before | {"trainer": [*closed_groups, *groups]}


def test_on_a_gpu_only_float32_trains_otherwise_than_in_the_release():
    fingerprints = [
        compute_fingerprint(Recipe(precision=precision), "data", Hardware("cuda", "bfloat16"))
        for precision in ("auto", "float32")
    ]
    first = to_first_release_fingerprint(fingerprints[0])
    assert CodeEquivalence().find_changed_components(fingerprints[0], first) == []
    assert CodeEquivalence().find_changed_components(fingerprints[1], replace(first, precision="float32"))


@pytest.fixture(scope="module")
def second_release_environment(tmp_path_factory):
    """The environment in which commands are those of 0.2.0."""
    directory = releases.extract_release("0.2.0", tmp_path_factory.mktemp("release"))
    return create_environment(directory) | {"API_MODULE": "second_release_api"}


@pytest.fixture(scope="module")
def renamed_environment(tmp_path_factory):
    """The environment of a copy of the working tree, after renaming a variable in the sampler and running the tool."""
    directory = tmp_path_factory.mktemp("renamed")
    for package in ("mdfe", "reports", "search", "spaces", "tests"):
        shutil.copytree(ROOT / package, directory / package)
    file, old_name, new_name = SAMPLER_RENAME
    sampler_path = directory / "mdfe" / file
    sampler_path.write_text(sampler_path.read_text().replace(old_name, new_name))
    environment = {"PYTHONPATH": str(directory)}
    assert run_command("tests.support.releases", env=environment, cwd=directory).stdout == "Appended: trainer\n"
    return environment


def create_environment(directory):
    compileall.compile_dir(directory, quiet=2)
    return {"PYTHONPATH": str(directory), "MDFE_CACHE": str(directory / "cache")}


def start_program(name, argument, environment):
    python_path = f"{environment.get('PYTHONPATH', ROOT)}:{PROGRAMS}"
    return start_command(name, json.dumps(argument), env=environment | {"PYTHONPATH": python_path})


@pytest.fixture
def component_recipes():
    """The values of small recipes that together use every component and each branch of the trainer."""
    small = {"epochs": 2, "warmup_epochs": 1, "milestones": [1], "batch_size": 8, "lr": 0.003}
    backbone = Network(Recipe(**apply_demo_overlay({}, {"attention": "none", "seed": 5}))).backbone
    save_file(backbone.state_dict(), "w.safetensors")
    options = [{"pretrained": "w.safetensors"}, {"nla_softmax": True, "last_stride": 2}]
    options += [{"precision": "float32", "alpha": 0, "erasing": 0}, {"precision": "bfloat16", "schedule": "cosine"}]
    options += [{"beta": 0, "gamma": 0}, {"rerank": True, "flip_test": True, "seed": 1}]
    return [
        apply_demo_overlay({}, small | changes) for changes in (*releases.list_overrides_for_all_components(), *options)
    ]


@pytest.mark.slow
@require_programs("git")
def test_every_component_has_the_weights_scores_and_keys_of_the_second_release(
    second_release_environment, component_recipes
):
    processes = [
        start_program("train_components", component_recipes, environment)
        for environment in (second_release_environment, {})
    ]
    expected, actual = (list(map(json.loads, wait_for_exit(process).stdout.splitlines())) for process in processes)
    for values, actual_result, expected_result in zip(component_recipes, actual, expected, strict=True):
        if "parts" in values:  # A user's own code has a new hashing rule; the package's components have not.
            for result in (actual_result, expected_result):
                del result["keys"]
                for components in result["components"]:
                    del components["backbone UserBackbone"]
        assert actual_result == expected_result, values
    assert len({result["state"] for result in actual}) == len(component_recipes)
    used_components = {name for result in actual for components in result["components"] for name in components}
    listed_components = load_releases()["equivalent"].keys()
    added_recipes = map(releases.build_recipe, (*releases.ADDED_NETWORK_CHANGES, releases.ADDED_TRAINING_CHANGES))
    added_components = {name for recipe in added_recipes for name in recipe.get_components()}
    unproved_components = listed_components - used_components - added_components
    assert unproved_components == {releases.TIMM_COMPONENT, "scorer", "scorer with re-ranking"}


@pytest.mark.slow
def test_a_rename_that_the_tool_has_listed_trains_no_stored_trial_again(renamed_environment):
    extract_workspace("0.2.0")
    document = run_json_command("search.run", "grid.yaml", WIDTH_SETTING, "--dry-run", env=renamed_environment)
    assert {trial["status"] for trial in document["trials"]} == {"finished"}
