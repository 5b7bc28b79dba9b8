"""Stored results outlive harmless edits, and are never stale or of other weights than their keys say."""

import json
import socket
import threading
from dataclasses import replace
from pathlib import Path

import filelock
import pytest
import torch
from safetensors.torch import save_file

from mdfe.datasets.demo import apply_demo_overlay
from mdfe.errors import InputError
from mdfe.io.storage import LocalStorage
from mdfe.models.network import Network
from mdfe.recipe import Recipe
from mdfe.training import session as session_module
from search.execution.cache_miss_reasons import explain_cache_misses
from search.execution.planning import fetch_all_weights
from search.space.designs import expand_design
from search.space.schema import load_space
from search.storage.result_store import ResultStore
from search.study.trial import Divergence
from tests.support.commands import run_command, write_file
from tests.support.driver import plan_run
from tests.support.source_edits import apply_source_edits

SPACE = "base: {epochs: 4, milestones: [2]}\nvary: {attention: [none, nla]}\n"
ATTENTION_EDIT = ("models/non_local.py", "x + self", "x - self")
FLIP_EDIT = ("training/transforms.py", "FLIP_PROBABILITY = 0.5", "FLIP_PROBABILITY = 0.4")
RENAME_EDIT = ("training/sampler.py", "sort_keys", "order_keys")


def get_constant_score(recipe, epoch):
    return 50.0


def count_trained_epochs(*arguments):
    return plan_run(*arguments, curve=get_constant_score).run_jobs().controller.epochs_trained


def test_an_edit_names_its_definitions_and_cost_and_trains_only_the_rows_concerned():
    space = write_file("a.yaml", SPACE)
    assert count_trained_epochs(space) == 8
    with apply_source_edits(ATTENTION_EDIT):
        messages = explain_cache_misses(plan_run(space).controller)
        assert messages[0] == "1 trial is trained again, for 4 epochs: the training code changed (NonLocal.forward)."
        assert "--keep-results" in messages[1]
        assert count_trained_epochs(space) == 4
    assert count_trained_epochs(space) == 0


def test_keep_results_is_remembered_for_other_studies_and_noted_in_the_report():
    spaces = write_file("a.yaml", SPACE), write_file("b.yaml", "base: {epochs: 4, pooling: gem}")
    count_trained_epochs(*spaces)
    with apply_source_edits(RENAME_EDIT):
        assert not plan_run(spaces[0], "--keep-results").controller.has_work
        assert plan_run(spaces[0]).controller.has_work  # Planning alone has declared nothing.
        assert count_trained_epochs(spaces[0], "--keep-results") == 0
        other = plan_run(spaces[1], "--set=epochs=6", curve=get_constant_score).run_jobs()
        assert other.controller.epochs_trained == 2
        assert "--keep-results: IdentitySampler._sample_batches_for_one_pass" in other.study.create_record().notes[0]
    with apply_source_edits(RENAME_EDIT, FLIP_EDIT):
        assert count_trained_epochs(spaces[0]) == 8


def test_keep_results_never_joins_the_two_sides_of_an_earlier_real_edit():
    space = write_file("a.yaml", SPACE)
    count_trained_epochs(space, "--seeds=2")
    with apply_source_edits(FLIP_EDIT):
        expected = [trial.key for trial in plan_run(space, curve=get_constant_score).run_jobs().trials]
    with apply_source_edits(FLIP_EDIT, RENAME_EDIT):
        for _ in range(2):
            run = plan_run(space, "--keep-results", "--seeds=2", curve=get_constant_score)
            assert [trial.key for trial in run.trials if trial.has_ended] == expected
            run.controller.commit()


def test_a_changed_scorer_scores_again_and_trains_nothing():
    count_trained_epochs(space := write_file("a.yaml", SPACE))
    with apply_source_edits(("metrics.py", "100 * precision", "99 * precision")):
        run = plan_run(space, curve=get_constant_score)
        assert "2 trials are scored again" in explain_cache_misses(run.controller)[0]
        assert run.run_jobs().controller.epochs_trained == 0
        assert {trial.outcome.status for trial in run.trials} == {"finished"}


def write_weights_file(name, seed):
    recipe = Recipe(**apply_demo_overlay({}, {"attention": "none", "seed": seed}))
    save_file(Network(recipe).backbone.state_dict(), name)


def test_an_open_search_fetches_the_weights_of_every_pair(monkeypatch):
    monkeypatch.setattr("mdfe.models.weights.resolve_weights_path", lambda recipe: Path(recipe.backbone))
    vary = "vary: {pretrained: [false, true], backbone: [mobilenet_v2, shufflenet_v2, densenet169]}"
    space = write_file("a.yaml", f"design: optimize\nbase: {{attention: none}}\n{vary}\nbudget: {{trials: 6}}")
    fetched = fetch_all_weights(plan_run(space, curve=get_constant_score).controller)
    assert {file.path.name for file in fetched.values()} == {"mobilenet_v2", "shufflenet_v2", "densenet169"}


@pytest.mark.parametrize(
    ("failure_mode", "cause"), [("lost", "did not reach this worker"), ("replaced", "has changed since")]
)
def test_a_worker_refuses_weights_that_are_not_those_of_its_key(failure_mode, cause):
    write_weights_file("w.safetensors", 1)
    run = plan_run(write_file("a.yaml", "base: {epochs: 1}"), "--set=pretrained=w.safetensors")
    if failure_mode == "lost":
        run.worker.config.weights.clear()
    else:
        write_weights_file("w.safetensors", 2)
    (trial,) = run.run_jobs().trials
    assert (trial.outcome.status, run.controller.epochs_trained) == ("failed", 0)
    assert cause in trial.outcome.cause


def raise_scoring_error(*arguments, **options):
    raise RuntimeError("a bug in scoring")


@pytest.mark.parametrize(
    ("scorer", "status"), [(lambda *arguments, **options: None, "diverged"), (raise_scoring_error, "failed")]
)
def test_a_bug_in_scoring_costs_no_training_once_it_is_fixed(scorer, status, monkeypatch):
    space = write_file("a.yaml", "base: {epochs: 7}")
    with monkeypatch.context() as patch, apply_source_edits(("metrics.py", "100 * precision", "0 / 0 * precision")):
        patch.setattr(session_module, "evaluate_features", scorer)
        first = plan_run(space).run_jobs()
    assert first.trials[0].outcome.status == status
    repaired = plan_run(space).run_jobs()
    assert repaired.trials[0].outcome.status == "finished"
    assert repaired.controller.epochs_trained == (0 if status == "diverged" else 2)  # The crash came at epoch 5.


@pytest.mark.parametrize("existing", ["nothing", "a damaged file", "no hard links"])
def test_of_many_writers_exactly_one_wins(tmp_path, existing, monkeypatch):
    if existing == "a damaged file":
        write_file("diverged/key.json", '{"cau')
    if existing == "no hard links":
        monkeypatch.setattr("mdfe.io.storage.create_exclusively", lambda path, content: False)
    store, barrier, stored_causes = ResultStore(str(tmp_path)), threading.Barrier(6), []

    def put_divergence(number):
        barrier.wait()
        stored_causes.append(store.put_divergence("key", Divergence(cause=str(number), history=[], share=1)).cause)

    writers = [threading.Thread(target=put_divergence, args=[number]) for number in range(6)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert stored_causes == [store.get_divergence("key").cause] * 6


def test_a_killed_writers_lease_expires(tmp_path, monkeypatch):
    monkeypatch.setattr("mdfe.io.storage.LEASE_SECONDS", 0.2)
    write_file("a", "damaged")
    with filelock.SoftFileLease("claims/a.lease", lease_duration=0.2):
        lease = Path("claims/a.lease").read_text()
    write_file("claims/a.lease", lease.replace(socket.gethostname(), "another-node"))
    assert LocalStorage(tmp_path).create_file("a", b"whole", lambda: False)


def test_a_score_is_that_of_the_stored_weights_when_another_run_comes_first():
    space = write_file("a.yaml", "base: {epochs: 1}")
    other, late_run = plan_run(space, "--set=lr=0.1", "--output=other").run_jobs(), plan_run(space)
    other_checkpoint = Path(f"other/store/checkpoints/{other.trials[0].state_keys[-1]}.end").read_bytes()
    late_run.controller.store.states.create_checkpoint(late_run.trials[0].state_keys[-1], "end", other_checkpoint)
    assert late_run.run_jobs().trials[0].outcome.scores == other.trials[0].outcome.scores


def test_a_newer_store_is_refused(tmp_path):
    write_file("format.json", json.dumps({"format": 3, "id": "x"}))
    with pytest.raises(InputError, match="upgrade"):
        ResultStore(str(tmp_path))


def test_names_that_look_like_numbers_stay_as_typed():
    text = 'name: 007\nreference: 010\nrows: {010: {r: 2}, "10": {r: 4}, 1.10: {r: 1}, 1.1: {r: 16}, true: {r: 32}}'
    space = load_space(write_file("a.yaml", text))
    assert (space.name, [row.name for row in expand_design(space, True)]) == (
        "007",
        ["010", "10", "1.10", "1.1", "true"],
    )


@pytest.mark.parametrize(("module", "option"), [("search.run", "--data"), ("mdfe.train", "--output")])
def test_an_option_that_is_given_twice_is_refused(module, option):
    assert f"{option} is given twice" in run_command(module, "nla", option, "a", option, "b", code=2).stderr


def test_a_checkpoint_shows_whether_it_began_from_its_weights(demo, cache):
    from mdfe.device.detection import detect_hardware
    from mdfe.training.loader import DeviceData
    from mdfe.training.pretrained import fetch_weights, is_derived_from_pretrained

    write_weights_file("w.safetensors", 1)
    recipe, device_data = (
        Recipe(**apply_demo_overlay({}, {"pretrained": "w.safetensors"})),
        DeviceData(demo, detect_hardware("cpu"), cache, 1),
    )
    pretrained_session = session_module.TrainingSession(recipe, device_data, fetch_weights(recipe))
    random_session = session_module.TrainingSession(replace(recipe, pretrained=False), device_data, None)
    for session in (pretrained_session, random_session):
        session.train_epoch()
    assert [
        is_derived_from_pretrained(recipe, session.serialize_checkpoint())
        for session in (pretrained_session, random_session)
    ] == [True, False]
    assert not torch.equal(
        pretrained_session.trainer.network.backbone.conv1.weight, random_session.trainer.network.backbone.conv1.weight
    )


def test_a_mistyped_option_shows_no_password():
    assert "s3cret" not in run_command("search.run", "nla", "--tracking-url=http://me:s3cret@host", code=2).stderr
