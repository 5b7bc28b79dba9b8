"""Exporting a trial's model, scoring it on another dataset, and fine-tuning from it."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import mdfe
from mdfe.datasets.loading import read_dataset
from mdfe.datasets.split_data import prepare_split
from mdfe.errors import InputError
from mdfe.inference.evaluation import evaluate_features
from mdfe.inference.model_file import read_model, save_model
from mdfe.io.tensor_file import deserialize_tensors, serialize_tensors
from mdfe.models.network import Network
from mdfe.models.non_local import NonLocal
from mdfe.recipe import Recipe
from mdfe.training.final import FinalTrainingPaths, train_final_model
from reports.analysis.ranking import analyze_study
from reports.rendering import summary_text, tables
from reports.rendering.html import render_report
from search.execution.model_export import export_model
from search.execution.planning import plan_dry_run
from search.execution.request import create_request
from search.run import create_parser
from tests.support import lookalikes
from tests.support.commands import write_file
from tests.support.driver import plan_run, train_in_process
from tests.support.networks import SMALL_RECIPE

SMALL_SETTINGS = ["--set=pretrained=false", "--set=width=0.125", "--set=image_size=32", "--set=padding=2"]
SPACE = "base: {epochs: 2, warmup_epochs: 0, lr: 3e-3}\nvary: {r: [4, 8]}\nseeds: 2\n"


@pytest.fixture
def arguments():
    lookalikes.write_manifest(Path("own").resolve())
    return write_file("a.yaml", SPACE), "--data", "own", *SMALL_SETTINGS


def export_best_model(completed_run, output_directory, seed=None):
    analysis = analyze_study(completed_run.study.create_record())
    return export_model(analysis.study, analysis.winner, seed, completed_run.controller.store, Path(output_directory))


def test_exported_model_reproduces_the_recorded_score_and_lists_its_training_images(arguments):
    completed_run = plan_run(*arguments).run_jobs()
    model, data = export_best_model(completed_run, "model", seed=1), completed_run.study.data
    vectors = mdfe.load("model").embed([data.scored.root / path for path in data.scored.paths])
    assert (model.trial.seed, evaluate_features(vectors, data.retrieval)["scores"]) == (1, model.trial.outcome.scores)
    assert len(model.training_set.identities) == data.identity_count == 10
    hashes = read_model(model.path).training_images
    assert (len(hashes.find_trained_paths(data.train)), hashes.find_trained_paths(data.scored), hashes.is_complete) == (
        30,
        [],
        True,
    )
    export_best_model(completed_run, "model", seed=1)
    for seed, message in ((0, "holds another model"), (5, "has finished on 0, 1")):
        with pytest.raises(InputError, match=message):
            export_best_model(completed_run, "model", seed)


def test_each_row_has_its_cost_and_the_report_its_pareto_front(arguments):
    write_file("a.yaml", "base: {epochs: 1}\nrows: {flipped: {flip_test: true}, plain: {attention: none}}")
    analysis = analyze_study(plan_run(*arguments).run_jobs().study.create_record())
    reference, flipped, plain = analysis.table_rows
    assert plain.get_cost("flops") < reference.get_cost("flops") == flipped.get_cost("flops") / 2
    assert all(summary.get_cost("image_seconds") > 0 for summary in analysis.table_rows)
    front = analysis.pareto_front
    assert (front[0], front[-1].compute_mean("mAP")) == (plain, analysis.best.compute_mean("mAP"))
    assert "cost.pdf" in render_report(analysis, lambda key, metric: {1: 0.0}, "")


def test_deleted_checkpoint_is_restored_by_the_suggested_command(arguments):
    completed_run = plan_run(*arguments).run_jobs()
    expected = export_best_model(completed_run, "before").path.read_bytes()
    shutil.rmtree("runs/store/checkpoints")
    with pytest.raises(InputError, match=r"was deleted.*search.run SPACE --data PATH .*--restore r=\d") as error_info:
        export_best_model(completed_run, "after")
    with pytest.raises(InputError, match="add --restore"):
        plan_run(*arguments, "--score-on", "own")
    restored = plan_run(*arguments, *str(error_info.value).split()[-2:]).run_jobs()
    assert restored.controller.epochs_trained == 4
    assert export_best_model(restored, "after").path.read_bytes() == expected


def test_score_on_trains_nothing_and_keeps_the_winner_of_validation(arguments):
    lookalikes.write_vehicleid(Path("other").resolve())
    validation_analysis = analyze_study(plan_run(*arguments).run_jobs().study.create_record())
    for dataset_name in ("own", "other"):
        scoring_run = plan_run(*arguments, "--score-on", dataset_name).run_jobs(2)
        scored = analyze_study([*scoring_run.controller.studies.values()][1].create_record())
        assert (scoring_run.controller.epochs_trained, len(scored.trials)) == (0, 4)
        assert scored.winner.row.name == validation_analysis.winner.row.name
        assert "selected on the validation split of own" in summary_text.format_headline(scored)
        table = tables.build_results_table(scored)
        assert [cells[1] for cells in table.rows] == [
            f"{summary.compute_mean('mAP'):.2f}" for summary in validation_analysis.table_rows
        ]
        assert table.header[1].startswith("mAP (validation")
        assert not plan_run(*arguments, "--score-on", dataset_name).controller.has_work


def test_score_on_refuses_test_images_that_were_trained_on(arguments):
    trained = plan_run(*arguments).study.data.train
    lookalikes.write_veri776(Path("other").resolve())
    shutil.copy(trained.root / trained.paths[0], next(Path("other/image_test").glob("0*.jpg")))
    with pytest.raises(InputError, match=Path(trained.paths[0]).name):
        plan_run(*arguments, "--score-on", "other")


def test_final_training_reuses_the_checkpoint_of_a_test_split_study(arguments, cache, capsys):
    write_file("a.yaml", SPACE + "split: test")
    trial = plan_run(*arguments).run_jobs().trials[0]
    data = prepare_split(read_dataset(Path("own").resolve()), "test", cache)
    record = train_final_model(
        trial.recipe, data, FinalTrainingPaths(cache, Path("final"), str(Path("runs/store").resolve())), {}
    )
    assert "Resuming after epoch 2, from" in capsys.readouterr().out
    assert record["mAP"] == trial.outcome.scores["mAP"]


@pytest.mark.parametrize("change", [{"epochs": 2}, {"flip_test": True}, {"rerank": True}])
def test_final_training_does_not_overwrite_the_directory_of_another_recipe(demo, cache, change):
    values = {"pretrained": False, "width": 0.125, "image_size": 32, "steps_per_epoch": 1, "epochs": 1}
    models = set()
    for output in (Path("final"), None):
        paths = FinalTrainingPaths(cache, output, str(Path("no store").resolve()))
        models |= {train_final_model(Recipe(**values), demo, paths, {})["model"] for _ in range(2)}
    models.add(train_final_model(Recipe(**values | change), demo, paths, {})["model"])
    assert len(models) == 3
    with pytest.raises(InputError, match="another recipe"):
        train_final_model(
            Recipe(**values | change), demo, FinalTrainingPaths(cache, Path("final"), paths.store_location), {}
        )


def test_search_accepts_a_pretrained_model_unless_trained_on_validation_images(arguments, cache, capsys):
    model = export_best_model(plan_run(*arguments).run_jobs(), "model")
    write_file("a.yaml", f"base: {{epochs: 1, r: {read_model(model.path).recipe.r}}}")
    fine_tuning_run = plan_run(*arguments, "--set=pretrained=model").run_jobs()
    assert fine_tuning_run.trials[0].outcome.status == "finished"
    assert "initialised anew" in capsys.readouterr().out
    data = prepare_split(read_dataset(Path("own").resolve()), "test", cache)
    train_final_model(
        read_model(model.path).recipe, data, FinalTrainingPaths(cache, Path("final"), str(Path("none").resolve())), {}
    )
    with pytest.raises(InputError, match="biases the scores upwards"):
        plan_run(*arguments, "--set=pretrained=final")


def test_export_lists_the_images_of_the_ancestor_in_the_key(arguments, demo):
    write_file("a.yaml", "base: {epochs: 1}\nvary: {r: [8]}")
    save_model(Path("start.safetensors"), Network(SMALL_RECIPE), SMALL_RECIPE, demo)
    completed_run = plan_run(*arguments, "--set=pretrained=start.safetensors").run_jobs()
    save_model(Path("start.safetensors"), Network(SMALL_RECIPE), SMALL_RECIPE, replace(demo, train=demo.scored))
    hashes = read_model(export_best_model(completed_run, "model").path).training_images
    assert (len(hashes.find_trained_paths(demo.train)), hashes.find_trained_paths(demo.scored), hashes.is_complete) == (
        len(demo.train.paths),
        [],
        True,
    )
    shutil.rmtree("runs/store/inherited-images")  # As in a store of version 0.2.0.
    assert not read_model(export_best_model(completed_run, "unlisted").path).training_images.is_complete


def test_third_party_checkpoint_is_refused_even_for_stored_trials_and_recorded_as_unknown(arguments):
    write_file("a.yaml", "base: {epochs: 1}\nvary: {r: [8]}")
    backbone = Network(replace(SMALL_RECIPE, attention="none")).backbone.state_dict()
    torch.save(backbone | {"classifier.weight": torch.zeros(575, 256)}, "reid.pth")
    completed_run = plan_run(*arguments, "--set=pretrained=reid.pth", "--set=pretrained_on=VRIC").run_jobs()
    assert "reid.pth are not known" in completed_run.study.create_record().notes[0]
    assert read_model(export_best_model(completed_run, "model").path).training_images.unlisted_datasets == ("VRIC",)
    with pytest.raises(InputError, match="pretrained_on"):
        plan_dry_run(create_request(create_parser().parse_args([*map(str, arguments), "--set=pretrained=reid.pth"])))


def test_export_has_the_probe_vectors_of_the_code_that_trained(arguments, monkeypatch):
    write_file("a.yaml", "base: {epochs: 1, warmup_epochs: 0, lr: 3e-3}\nvary: {r: [8]}")
    completed_run = plan_run(*arguments).run_jobs()
    with monkeypatch.context() as patch:
        patch.setattr(NonLocal, "forward", lambda self, x: x)
        export_best_model(completed_run, "model")
        with pytest.raises(InputError, match="does not reproduce its probe vectors"):
            mdfe.load("model")
    assert mdfe.load("model").recipe.r == 8


def test_export_after_restore_gives_the_score_of_the_new_weights(monkeypatch):
    arguments = [write_file("a.yaml", "base: {epochs: 1, warmup_epochs: 0}\nvary: {r: [8]}")]
    completed_run = plan_run(*arguments).run_jobs()
    shutil.rmtree("runs/store/checkpoints")
    monkeypatch.setattr(
        "mdfe.training.session.compute_learning_rates", lambda recipe: [0.01]
    )  # Other weights, as on a GPU.
    model, data = export_best_model(plan_run(*arguments, "--restore").run_jobs(), "model"), completed_run.study.data
    vectors = mdfe.load("model").embed([data.scored.root / path for path in data.scored.paths])
    assert model.scores == evaluate_features(vectors, data.retrieval)["scores"] != model.trial.outcome.scores

    (checkpoint,) = Path("runs/store/checkpoints").iterdir()
    tensors, metadata = deserialize_tensors(checkpoint.read_bytes())
    checkpoint.write_bytes(serialize_tensors(tensors, metadata | {"scorer": "of another protocol"}))
    assert export_best_model(completed_run, "model").scores is None


@pytest.mark.slow
def test_commands_export_a_model_and_score_it_on_a_test_split(arguments, command):
    """The walkthrough's test has --score-on through Ray."""
    assert train_in_process(*arguments, "--score-on", "own")["epochs_trained"] == 8
    result, _ = command("search.run", *arguments, "--score-on", "own")
    assert (result["epochs_trained"], list(result["reports"])) == (0, ["a", "a on own"])
    model, _ = command("search.export", "a", "--model", "model")
    (tested_trial,) = [
        trial
        for trial in result["trials"]
        if (trial["study"], trial["row"], trial["seed"]) == ("a on own", model["row"], 0)
    ]
    assert command("mdfe.evaluate", "model", "--data", "own")[0]["mAP"] == tested_trial["mAP"]
    assert "mAP (validation)" in Path(result["reports"]["a on own"]).read_text()
    assert "needs --model" in command("search.export", "a", "--seed", 1, code=2)[1]
