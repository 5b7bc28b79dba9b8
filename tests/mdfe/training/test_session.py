import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from mdfe.components.registry import BACKBONES
from mdfe.errors import InputError
from mdfe.fingerprint.keys import compute_fingerprint, compute_scorer_key, compute_state_keys
from mdfe.inference.embedder import Embedder
from mdfe.io.tensor_file import CorruptFileError
from mdfe.models.network import Network
from mdfe.recipe import RECIPE_FIELDS
from mdfe.training.session import DivergenceError, TrainingSession, explain_out_of_memory
from mdfe.training.trainer import Trainer
from tests.support.sessions import list_differing_tensors, make_demo_recipe, mock_cuda, train_session

GIB = 2**30
RECIPE = make_demo_recipe(epochs=3, warmup_epochs=1, milestones=(2,), precision="float32", lr=0.01)
CHANGED_VALUES = {
    "backbone": "squeezenet1_1", "pretrained": "w.safetensors", "width": 0.25, "last_stride": 2, "attention": "cbam",
    "placement": ("conv2_1",), "r": 4, "nla_softmax": True, "pooling": "gem", "alpha": 2, "beta": 0.01, "gamma": 2,
    "metric_loss": "triplet", "margin": 0, "label_smoothing": 0.3, "optimizer": "adamw", "lr": 0.02,
    "warmup_epochs": 2, "schedule": "cosine", "milestones": (1,), "lr_decay": 0.5, "epochs": 2, "steps_per_epoch": 1,
    "image_size": 48, "batch_size": 16, "instances": 2, "padding": 0, "erasing": 0, "flip_test": True,
    "precision": "bfloat16", "seed": 1, "weight_decay": 0.1, "rerank": True, "branches": 2,
    "identity_loss": "circle", "frozen_epochs": 1, "keep_aspect": True, "augmentation": "jitter",
    "backbone_lr_scale": 0.1, "layer_decay": 0.8, "grad_clip": 0.1, "ema_decay": 0.5, "warmup_per_step": True,
    "embedding_dim": 32, "drop_path": 0.3,
}  # fmt: skip
# The values that a key needs in order to have an effect.
PREREQUISITES = {
    "backbone": {"attention": "none"},
    "margin": {"metric_loss": "triplet", "margin": 30},
    "keep_aspect": {"image_size": (32, 48)},
}
KEYS_TESTED_ELSEWHERE = ("pretrained_on", "timm_legacy", "auxiliary_loss", "auxiliary_weight", "batch_sampler")


def train_and_embed(recipe, device_data):
    network = train_session(recipe, device_data).trainer.inference_network
    images = next(device_data.get_loader(device_data.data.scored, recipe.input_size).iterate_in_order(8))
    return Embedder(network, recipe, "float32").embed_batches([images], 8)


def train_and_get_map(recipe, device_data):
    return train_session(recipe, device_data).evaluate_model()["scores"]["mAP"]


def compute_result_key(recipe, hardware):
    return compute_state_keys(compute_fingerprint(recipe, "", hardware).key, recipe)[-1], compute_scorer_key(recipe, "")


@pytest.mark.parametrize(
    ("key", "value"),
    [(key, CHANGED_VALUES[key]) for key in RECIPE_FIELDS if key not in KEYS_TESTED_ELSEWHERE]
    + [("optimizer", "sgd"), ("attention", "sam"), ("attention", "cam"), ("alpha", 0), ("beta", 0), ("gamma", 0)],
)
def test_every_recipe_key_changes_the_model_and_the_result_key(device_data, key, value):
    base = replace(RECIPE, **PREREQUISITES.get(key, {}))
    recipes = base, replace(base, **{key: value})
    if key == "pretrained":
        save_file(Network(replace(RECIPE, seed=9, attention="none")).backbone.state_dict(), value)
    if key == "margin":  # It changes the gradient only after some triplet is satisfied.
        losses = [TrainingSession(recipe, device_data, None).trainer.objective.metric for recipe in recipes]
        assert len({loss(torch.eye(4), torch.tensor([0, 0, 1, 1])).item() for loss in losses}) == 2
    elif key == "rerank":
        assert len({train_and_get_map(recipe, device_data) for recipe in recipes}) == 2
    else:
        assert not np.array_equal(*(train_and_embed(recipe, device_data) for recipe in recipes))
    assert len({compute_result_key(recipe, device_data.hardware) for recipe in recipes}) == 2


@pytest.mark.parametrize(
    ("base_values", "unused_values"),
    [
        ({"attention": "none"}, {"r": 2, "placement": ("conv2_1",), "nla_softmax": True}),
        ({"attention": "cbam"}, {"r": 2}),
        ({"gamma": 0}, {"metric_loss": "triplet", "margin": 1}),
        ({"alpha": 0}, {"label_smoothing": 0.5}),
        ({"schedule": "cosine"}, {"milestones": (1,), "lr_decay": 0.5}),
        ({"warmup_epochs": 0}, {"warmup_per_step": True, "optimizer.momentum": 0.5}),
        ({}, {"milestones": (2, 3, 50), "margin": 2}),
    ],
)
def test_values_that_are_not_effective_do_not_change_the_model(device_data, base_values, unused_values):
    base, changed = replace(RECIPE, **base_values), replace(RECIPE, **base_values, **unused_values)
    assert base.get_effective_values() == changed.get_effective_values()
    assert np.array_equal(train_and_embed(base, device_data), train_and_embed(changed, device_data))


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_resuming_is_exact_across_a_milestone_and_an_evaluation(device_data, optimizer):
    recipe = replace(RECIPE, epochs=4, optimizer=optimizer, precision="auto")
    interrupted = train_session(recipe, device_data, 1)
    interrupted.evaluate_model()
    torch.manual_seed(123)
    resumed = train_session(recipe, device_data, checkpoint=interrupted.serialize_checkpoint())
    assert list_differing_tensors(resumed.trainer, train_session(recipe, device_data).trainer) == []


def test_a_snapshot_and_an_evaluation_are_of_the_epoch_in_which_they_began(device_data):
    session, expected = train_session(RECIPE, device_data, 1), train_session(RECIPE, device_data, 1)
    rank, serialize = session.begin_evaluation(), session.capture_snapshot()
    session.train_epoch()
    assert rank() == expected.evaluate_model()
    resumed = TrainingSession(RECIPE, device_data, None, serialize())
    assert list_differing_tensors(resumed.trainer, expected.trainer) == []
    assert [record["scores"] for record in resumed.history] == [expected.evaluate_model()["scores"]]


def test_a_truncated_or_mismatched_checkpoint_is_refused(device_data):
    checkpoint = train_session(RECIPE, device_data, 1).serialize_checkpoint()
    with pytest.raises(CorruptFileError):
        TrainingSession(RECIPE, device_data, None, checkpoint[:-9])
    with pytest.raises(InputError, match="does not match"):
        TrainingSession(replace(RECIPE, r=2), device_data, None, checkpoint)


def test_training_improves_the_demo_score_without_saturating_it(device_data):
    recipe = make_demo_recipe()
    initial_map = TrainingSession(recipe, device_data, None).evaluate_model()["scores"]["mAP"]
    assert initial_map + 8 < train_and_get_map(recipe, device_data) < 90


@pytest.mark.parametrize("backbone", BACKBONES)
def test_each_backbone_trains_and_scores(device_data, backbone):
    recipe = make_demo_recipe(backbone=backbone, attention="none", epochs=1, batch_size=8)
    assert 0 < train_and_get_map(recipe, device_data) < 100


def test_a_loss_that_is_not_finite_is_a_divergence(device_data):
    with pytest.raises(DivergenceError, match="not finite"):
        train_session(replace(RECIPE, lr=1e30), device_data)


def test_a_checkpoint_is_due_before_the_interval_would_be_exceeded(device_data, monkeypatch):
    session = train_session(RECIPE, device_data, 1)
    session.serialize_checkpoint()
    saved_at = time.monotonic()
    session.history[-1]["seconds"] = 100
    for elapsed_seconds, is_due in ((100, False), (200, True)):
        monkeypatch.setattr(time, "monotonic", lambda now=saved_at + elapsed_seconds: now)
        assert session.is_checkpoint_due() == is_due


def test_an_epoch_reads_values_from_the_device_only_at_its_end(device_data, monkeypatch):
    trainer, reads = TrainingSession(replace(RECIPE, steps_per_epoch=6), device_data, None).trainer, []
    for name in ("item", "tolist", "__float__", "__bool__", "__int__", "numpy"):
        original = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda self, original=original: reads.append(1) or original(self))
    trainer.train_epoch(1, 1e-3)
    assert len(reads) == 2


@pytest.mark.parametrize(
    ("max_batch_size", "gpu_fraction", "advice"),
    [(8, 1, "batch_size 8 fits"), (16, 0.25, "per-trial 0.5;"), (0, 1, "image_size")],
)
def test_the_out_of_memory_error_names_a_setting_that_fits(
    device_data, monkeypatch, max_batch_size, gpu_fraction, advice
):
    def train_epoch(trainer, *_):
        if trainer.recipe.batch_size > max_batch_size:
            raise torch.OutOfMemoryError

    session, device_data.gpu_fraction = TrainingSession(RECIPE, device_data, None), gpu_fraction
    monkeypatch.setattr(Trainer, "train_epoch", train_epoch)
    mock_cuda(monkeypatch, reset_peak_memory_stats=None, max_memory_reserved=5 * GIB, mem_get_info=(0, 24 * GIB))
    with pytest.raises(InputError, match=advice), explain_out_of_memory(session):
        session.train_epoch()


@pytest.mark.parametrize(("device", "precision"), [("cuda", "float32"), ("cuda", "bfloat16"), ("cpu", "float32")])
def test_tf32_is_disabled_only_for_float32_on_a_gpu(device_data, monkeypatch, device, precision):
    session, tf32_flags = TrainingSession(replace(RECIPE, precision=precision), device_data, None), []
    session.prepare_step()
    session.trainer.device = torch.device(device)
    monkeypatch.setattr(Trainer, "train_epoch", lambda *_: tf32_flags.append(torch.backends.cudnn.allow_tf32) or {})
    session.train_epoch()
    assert tf32_flags == [(device, precision) != ("cuda", "float32")]
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.slow
def test_a_missing_compiler_is_reported_and_training_continues(device_data, monkeypatch):
    session, messages = TrainingSession(RECIPE, device_data, None), []
    monkeypatch.setenv("MDFE_COMPILE", "1")
    with torch._inductor.config.patch({"cpp.cxx": ("/no/compiler",), "force_disable_caches": True}):
        session.prepare_step(messages.append)
    session.train_epoch()
    assert "without torch.compile" in messages[0]
