"""No edit, patch or hidden input of a parts file may change a result without changing its key."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from mdfe.components.isolated_validation import validate_components_in_subprocess
from mdfe.components.plugins import PartsFile
from mdfe.components.validation import validate_components
from mdfe.datasets.demo import apply_demo_overlay
from mdfe.device.hardware import Hardware
from mdfe.errors import InputError
from mdfe.fingerprint.digests import hash_values
from mdfe.fingerprint.keys import compute_fingerprint
from mdfe.fingerprint.parts_hash import hash_importable_definition, hash_part_definitions
from mdfe.fingerprint.released_imports import load_released_imports
from mdfe.losses import centre
from mdfe.models.network import load_parts_file
from mdfe.recipe import Recipe
from search.execution.worker_process import FreshProcessRequired, PartsIsolatingJobRunner
from tests.support.commands import write_file
from tests.support.source_edits import apply_source_edits

SAMPLES = Path(__file__).with_name("samples")
HEADER = "import torch\nfrom torch import nn\n"


def read_cases(filename):
    """Return the sections of a sample file, by the title in each one's `### ` line."""
    sections = (SAMPLES / filename).read_text().split("\n### ")[1:]
    return dict(section.split("\n", 1) for section in sections)


def split_into_old_and_new_source(text):
    """Return the source before and after the edit, which is marked `«old|new»`."""
    before = after = ""
    for index, piece in enumerate(text.replace("»", "«").split("«")):
        old, new = piece.split("|") if index % 2 else (piece, piece)
        before, after = before + old, after + new
    return before, after


def make_recipe(source, **values):
    """The sample's part is `Block`; without one, a block that calls the sample's `transform`."""
    if "Block" not in source:
        source += "\nclass Block(nn.Module):\n    def __init__(self, channels):\n        super().__init__()\n"
        source += "    def forward(self, x):\n        return transform(x)\n"
    file = PartsFile.read(write_file("parts.py", HEADER + source))
    return Recipe(**apply_demo_overlay({}, {"parts": file, "attention": "Block", "placement": ["conv3_4"], **values}))


def compute_key(recipe):
    return compute_fingerprint(recipe, "data", Hardware("cpu", "float32")).key


def compute_output(recipe):
    load_parts_file(recipe)
    return recipe.attention_part(recipe, 4)(torch.linspace(-2, 2, 8))


EFFECTIVE_EDITS = read_cases("effective_edits.txt")
INERT_EDITS = read_cases("inert_edits.txt")
LOST_STATE = read_cases("lost_state.txt")
RESTORED_STATE = read_cases("restored_state.txt")
RELEASED_IMPORTS = read_cases("released_imports.txt")


@pytest.mark.parametrize("title", EFFECTIVE_EDITS)
def test_an_edit_that_changes_the_output_changes_the_key_and_the_model_hash(title):
    before, after = map(make_recipe, split_into_old_and_new_source(EFFECTIVE_EDITS[title]))
    assert not torch.equal(compute_output(before), compute_output(after))
    assert compute_key(before) != compute_key(after)
    with pytest.raises(InputError, match="the code of Block differs"):
        Recipe(**before.to_dict()).bind_parts_file(after.parts_file)


@pytest.mark.parametrize("title", INERT_EDITS)
def test_an_inert_edit_keeps_the_key(title):
    before, after = map(make_recipe, split_into_old_and_new_source(INERT_EDITS[title]))
    assert before.parts_file != after.parts_file
    assert torch.equal(compute_output(before), compute_output(after))
    assert compute_key(before) == compute_key(after)


@pytest.mark.parametrize(
    "source",
    [
        "from mdfe.models.gem import GeneralisedMean\ntransform = GeneralisedMean()",
        "from mdfe.models import gem\ntransform = getattr(gem, 'Generalised' + 'Mean')()",
        "from mdfe.model.gem import GeneralisedMean\ntransform = GeneralisedMean()",
        "from mdfe.model import gem\ntransform = getattr(gem, 'Generalised' + 'Mean')()",
        "import mdfe.models.gem\ntransform = mdfe.models.gem.GeneralisedMean()",
    ],
)
def test_an_edit_of_imported_package_code_changes_the_key(source):
    original_key = compute_key(make_recipe(source))
    with apply_source_edits(("models/gem.py", "return ", "return 2 * ")):
        assert compute_key(make_recipe(source)) != original_key


def test_a_long_expression_is_hashed_or_refused_with_its_cause():
    def make_recipe_with_long_sum(term_count):
        terms = " + ".join(["x"] * term_count)
        return make_recipe(f"x = 1\nif {terms}:\n    pass\ndef transform(x):\n    return {terms}")

    recipe = make_recipe_with_long_sum(400)
    validate_components([recipe])
    assert compute_key(recipe) != compute_key(make_recipe_with_long_sum(401))
    with pytest.raises(InputError, match="the code of Block differs"):
        Recipe(**recipe.to_dict()).bind_parts_file(make_recipe_with_long_sum(401).parts_file)
    with pytest.raises(InputError, match="too deep"):
        make_recipe_with_long_sum(100_000)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import os\nSCALE = os.environ.get('SCALE')", "line 4: environ reads an environment variable"),
        ("from os import getenv as read\nSCALE = read('SCALE')", "line 4: getenv reads"),
        ("from os import *\nSCALE = environ['SCALE']", "line 4: environ reads"),
        ("SCALE = __import__('os').environ['SCALE']", "line 3: environ reads"),
        ("import sys\nsys.path.insert(0, '/opt/lab')\nimport lab", "line 4: a module imported through sys.path"),
        ("from sys import path\npath += ['/opt/lab']", "line 4: a module imported through sys.path"),
        ("import lab_helpers", "line 3: lab_helpers is a local module"),
        ("def transform(x):\n    from lab_package.inner import y", "line 4: lab_package is a local module"),
    ],
)
def test_an_input_outside_the_key_is_refused_while_planning(source, message, monkeypatch):
    write_file("library/lab_package/inner.py", "")
    monkeypatch.syspath_prepend(write_file("library/lab_helpers.py", "").parent)
    with pytest.raises(InputError, match=message):
        compute_key(make_recipe(source))


def test_code_that_no_part_runs_may_read_the_environment():
    source = "import os, numpy\nos.environ['MODE'] = '1'\ndef debug():\n    return os.environ['DEBUG']\n"
    edited_source = source + "if __name__ == '__main__':\n    print(os.getenv('USER'))"
    assert compute_key(make_recipe(source)) == compute_key(make_recipe(edited_source))


def test_the_isolated_check_finds_a_dynamic_import_and_leaves_this_process_unchanged():
    helper = write_file("library/lab_helpers.py", "transform = abs")
    source = "import os, runpy\nos.environ['SET_BY_PART'] = '1'\nnn.ReLU = nn.SiLU\n"
    recipe = make_recipe(source + f"transform = runpy.run_path({str(helper)!r})['transform']")
    with pytest.raises(InputError, match=r"parts\.py, line 6: it loads the local module lab_helpers"):
        validate_components_in_subprocess([recipe])
    assert torch.nn.ReLU is not torch.nn.SiLU
    assert "SET_BY_PART" not in os.environ


@pytest.mark.parametrize("title", LOST_STATE)
def test_state_that_a_checkpoint_loses_is_found_before_training(title):
    with pytest.raises(InputError) as raised:
        validate_components([make_recipe(LOST_STATE[title])])
    assert title.partition(": ")[2] in str(raised.value)
    assert "resuming" in str(raised.value)


@pytest.mark.parametrize("title", RESTORED_STATE)
def test_state_that_resumes_exactly_is_accepted(title):
    assert validate_components([make_recipe(RESTORED_STATE[title])]) is None


def test_top_level_random_numbers_do_not_depend_on_the_process():
    recipe, outputs = make_recipe("NOISE = torch.rand(8)\ntransform = NOISE.add"), []
    for _ in range(2):
        outputs.append(compute_output(recipe))
        del sys.modules[recipe.parts_file.module_name]
    assert torch.equal(*outputs)


def test_a_process_is_reused_only_for_the_parts_that_it_has_run():
    def count_accepted_jobs(*recipes):
        accepted = []
        runner = PartsIsolatingJobRunner(accepted.append)
        try:
            for recipe in recipes:
                runner(SimpleNamespace(recipe=recipe))
        except FreshProcessRequired:
            pass
        return len(accepted)

    source = "nn.ReLU = nn.Tanh\ndef loss(features, labels): ..."
    plugin, built_in = make_recipe(source), make_recipe(source, attention="nla")
    assert count_accepted_jobs(built_in, built_in, plugin, make_recipe(source, seed=1, lr=0.1), built_in) == 4
    assert count_accepted_jobs(plugin, make_recipe("")) == 1
    assert count_accepted_jobs(make_recipe(source, metric_loss="loss"), plugin) == 1
    for statement in ("nn.ReLU = nn.Tanh", "setattr(nn, 'ReLU', 1)", "torch.set_flush_denormal(True)", "global y"):
        patching = make_recipe(f"def transform(x):\n    {statement}")
        assert count_accepted_jobs(patching, patching) == 1


def test_a_model_hash_of_release_0_2_0_still_identifies_its_file():
    """The hash was computed by that release. Its file reads the environment, which only training now refuses."""
    source = "import os\ndef transform(x):\n    return x * int(os.environ.get('UNSET_SCALE', 2))"
    values = make_recipe(source).to_dict()
    stored = Recipe(**values | {"parts": values["parts"] | {"hash": "c8a45fb81c9ae40f78ed708c72419705"}})
    parts_file = make_recipe(source).parts_file
    assert stored.bind_parts_file(parts_file).attention_part.parts_file == parts_file
    with pytest.raises(InputError, match="differs"):
        stored.bind_parts_file(make_recipe(source.replace("2", "3")).parts_file)


@pytest.mark.parametrize("title", RELEASED_IMPORTS)
def test_released_imports_keep_their_output_key_and_model_hashes(title, monkeypatch):
    """The expected values were computed before the modules were renamed: by 6780fba (0.2.0) and by 7537d14."""
    expected = json.loads((SAMPLES / "released_imports_expected.json").read_bytes())[title]
    monkeypatch.setattr(centre, "CENTRE_LEARNING_RATE", centre.CENTRE_LEARNING_RATE)  # One sample patches it.
    recipe = make_recipe(RELEASED_IMPORTS[title])
    torch.manual_seed(0)
    output = recipe.attention_part(recipe, 16)(torch.linspace(0, 1, 288).view(2, 16, 3, 3))
    assert float(output.detach().norm()) == pytest.approx(expected["output_norm"], rel=1e-4)
    assert hash_values(hash_part_definitions(recipe.attention_part)) == expected["component_hash"]
    for model_hash in expected["model_hashes"]:
        values = recipe.to_dict()
        stored = Recipe(**values | {"parts": values["parts"] | {"hash": model_hash}})
        assert stored.bind_parts_file(recipe.parts_file).attention_part.parts_file == recipe.parts_file


def test_every_released_import_lists_the_hash_of_its_current_source():
    """If this fails after an edit, run `python -m tests.support.releases`."""
    for name, entry in load_released_imports().items():
        source_hash = hash_importable_definition(":".join(entry["target"].rsplit(".", 1)))
        assert source_hash in entry["equivalent"] or "changed" in entry, name
