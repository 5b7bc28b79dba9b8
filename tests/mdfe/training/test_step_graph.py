"""The captured training step, on a CPU. `python -m benchmarks.gpu` has the checks for a real CUDA graph."""

import functools
import gc
import weakref
from dataclasses import replace

import pytest
import torch

from mdfe.datasets.demo import apply_demo_overlay
from mdfe.device import compilation
from mdfe.errors import CudaContextError, InputError
from mdfe.inference.embedder import Embedder
from mdfe.recipe import Recipe
from mdfe.training import acceleration
from mdfe.training.session import DivergenceError, TrainingSession
from mdfe.training.trainer import Trainer
from tests.support import releases
from tests.support.commands import require_programs
from tests.support.operator_graph import capture_operator_graph
from tests.support.sessions import list_differing_tensors

# Three epochs with three learning rates.
VALUES = {"epochs": 3, "warmup_epochs": 1, "milestones": [2], "lr": 0.003, "batch_size": 8, "precision": "float32"}
RECIPE = Recipe(**apply_demo_overlay({}, VALUES))
OPTIMIZATION_CHANGES = [
    {"backbone_lr_scale": 0.1},
    {"layer_decay": 0.8},
    {"grad_clip": 0.1},
    {"ema_decay": 0.5},
    {"warmup_per_step": True, "warmup_epochs": 3},
]
ALL_OPTIMIZATION_CHANGES = {key: value for changes in OPTIMIZATION_CHANGES for key, value in changes.items()}
DEFAULT_CHANGES = [{}, {"frozen_epochs": 1, "augmentation": "jitter", "optimizer": "sgd", **ALL_OPTIMIZATION_CHANGES}]
OTHER_CHANGES = [
    *(changes for changes in releases.list_overrides_for_all_components() if changes and "parts" not in changes),
    *OPTIMIZATION_CHANGES,
    *releases.ADDED_NETWORK_CHANGES,
    {"backbone": "timm/test_vit2", "attention": "none", "pooling": "gem", "precision": "bfloat16"},
    {"optimizer": "sgd", "optimizer.momentum": 0},
    {"backbone": "timm/test_vit", "attention": "none", "optimizer": "adamw", **ALL_OPTIMIZATION_CHANGES},
    {"nla_softmax": True},
    {"precision": "bfloat16"},
]


@pytest.fixture
def capture_on_cpu(monkeypatch):
    monkeypatch.setitem(acceleration.CAPTURE_FUNCTIONS, "cpu", capture_operator_graph)


def train_until(session, last_epoch=3, warn=pytest.fail):
    while session.epoch < last_epoch:
        session.train_epoch(warn)
    return session


def train_eagerly(session, last_epoch=3):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("MDFE_CUDA_GRAPH", "0")
        monkeypatch.setenv("MDFE_COMPILE", "0")
        train_until(session, last_epoch)
    assert not session.trainer.step_graphs
    return session


def count_python_steps(monkeypatch):
    calls, run_step = [], Trainer.run_step
    monkeypatch.setattr(Trainer, "run_step", lambda *arguments: calls.append(1) or run_step(*arguments))
    return calls


@pytest.mark.parametrize(
    "changes",
    [*DEFAULT_CHANGES, *(pytest.param(changes, marks=pytest.mark.slow) for changes in OTHER_CHANGES)],
    ids=str,
)
def test_replayed_training_equals_eager_training_bit_for_bit(device_data, capture_on_cpu, monkeypatch, changes):
    if changes not in DEFAULT_CHANGES:  # Fewer and smaller steps, for speed.
        monkeypatch.setattr(acceleration, "PROBE_RATE_FACTORS", (0.01,))
        changes = changes | {
            "steps_per_epoch": 2 if "warmup_per_step" in changes else 1,
            "batch_size": 4,
            "instances": 2,
        }
    if changes.get("backbone") == "mobilenet_v2":  # On 1×1 maps, any dispatch mode changes autograd's rounding.
        changes = changes | {"image_size": 64}
    recipe = Recipe(**apply_demo_overlay({}, VALUES | changes))
    expected = train_eagerly(TrainingSession(recipe, device_data, None))
    streamed = train_until(TrainingSession(recipe, device_data, None), last_epoch=2)
    assert list(streamed.trainer.step_graphs) == [False]
    resumed = TrainingSession(recipe, device_data, None, streamed.serialize_checkpoint())
    resumed.trainer.loader.upload_pixels_to_device()
    resumed.prepare_step(pytest.fail)
    python_steps = count_python_steps(monkeypatch)
    train_until(resumed)
    assert python_steps == []
    assert list_differing_tensors(resumed.trainer, expected.trainer) == []
    assert [epoch["losses"] for epoch in resumed.history] == [epoch["losses"] for epoch in expected.history]


@pytest.mark.parametrize("changes", [{}, pytest.param(ALL_OPTIMIZATION_CHANGES, marks=pytest.mark.slow)])
def test_float16_loss_scaling_is_replayed_without_a_host_read(device_data, capture_on_cpu, changes):
    recipe = replace(RECIPE, steps_per_epoch=3, batch_size=4, instances=2, width=1 / 16, **changes)
    loader = device_data.get_loader(device_data.data.train, recipe.input_size)
    eager, replayed = (Trainer(recipe, loader, device_data.data.labels, "float16", None) for _ in range(2))
    acceleration.compile_and_capture_step(replayed, 1, pytest.fail)
    assert replayed.step_graphs
    for trainer in (eager, replayed):
        trainer.load_state(trainer.get_state() | {"scaler": torch.tensor([2.0**40, 0])})
        trainer.train_epoch(1, 1e-3)
        assert trainer.scaler.get_scale() == 2.0**37  # Each step overflowed, and halved the scale.
        trainer.load_state(trainer.get_state() | {"scaler": torch.tensor([8.0, 0])})
        trainer.train_epoch(2, 1e-3)
    assert list_differing_tensors(replayed, eager) == []


def store_learning_rate_as_python_float(trainer):
    trainer.set_learning_rate = lambda learning_rate: trainer.optimizer.param_groups[0].update(lr=learning_rate)


def read_value_on_host(trainer):
    trainer.network.neck.register_forward_pre_hook(lambda _, inputs: (inputs[0] + 0 * inputs[0].max().item(),))


def test_a_rate_kept_in_python_makes_an_unverified_replay_differ(device_data, capture_on_cpu):
    eager, replayed = (TrainingSession(RECIPE, device_data, None).trainer for _ in range(2))
    store_learning_rate_as_python_float(replayed)
    replayed.step_graphs[False] = acceleration.capture_step(replayed, 1)
    replayed.load_state(eager.get_state())
    for trainer in (eager, replayed):
        trainer.train_epoch(1, 1e-3)
    assert "network.backbone.conv1.weight" in list_differing_tensors(replayed, eager)


@pytest.mark.parametrize(
    ("inject_fault", "reason"),
    [(store_learning_rate_as_python_float, "relative error 1,"), (read_value_on_host, "on the host")],
)
def test_the_run_time_check_rejects_a_faulty_step_and_leaves_no_trace(
    device_data, capture_on_cpu, inject_fault, reason
):
    session, messages = TrainingSession(RECIPE, device_data, None), []
    inject_fault(session.trainer)
    train_until(session, 2, messages.append)
    (message,) = messages
    assert "without a CUDA graph" in message
    assert reason in message
    expected = train_eagerly(TrainingSession(RECIPE, device_data, None), 2)
    assert list_differing_tensors(session.trainer, expected.trainer) == []


def test_a_diverging_recipe_is_a_divergence_and_not_a_mismatch(device_data, capture_on_cpu):
    with pytest.raises(DivergenceError):
        train_until(TrainingSession(replace(RECIPE, lr=1e30), device_data, None))


def test_a_users_part_trains_without_a_graph(device_data, capture_on_cpu):
    recipe = releases.build_recipe(apply_demo_overlay({}, VALUES | releases.list_overrides_for_all_components()[-1]))
    assert not train_until(TrainingSession(recipe, device_data, None), 1).trainer.step_graphs


def test_a_graph_is_freed_with_its_training_without_the_collector(device_data, capture_on_cpu):
    session = train_until(TrainingSession(RECIPE, device_data, None), 1)
    references = [weakref.ref(session.trainer), weakref.ref(session.trainer.step_graphs[False])]
    gc.disable()
    try:
        del session
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_a_graph_is_captured_again_after_scoring_needed_its_memory(device_data, capture_on_cpu, monkeypatch):
    def embed_without_graph(*arguments):
        if session.trainer.step_graphs:
            raise torch.OutOfMemoryError
        return embed_batches(*arguments)

    session, embed_batches = train_until(TrainingSession(RECIPE, device_data, None), 1), Embedder.embed_batches
    monkeypatch.setattr(Embedder, "embed_batches", embed_without_graph)
    assert session.evaluate_model()["scores"]["mAP"] > 0
    assert train_until(session, 2).trainer.step_graphs
    assert session.measure_inference_cost()["flops"] > 0


def test_an_unusable_context_names_the_variable_for_a_new_process(device_data, monkeypatch):
    def fail_capture(trainer, epoch):
        raise RuntimeError("operation failed during capture")

    trainer = TrainingSession(RECIPE, device_data, None).trainer
    trainer.device = torch.device("cuda")
    monkeypatch.setattr(acceleration, "capture_and_verify_step", fail_capture)
    monkeypatch.setattr(acceleration, "is_cuda_usable", lambda: False)
    with pytest.raises(CudaContextError, match=r"during capture.*MDFE_CUDA_GRAPH=0"):
        acceleration.compile_and_capture_step(trainer, 1, pytest.fail)


def test_final_training_restarts_itself_without_the_graph(command, monkeypatch):
    def break_cuda_context(*arguments):
        raise CudaContextError("MDFE_CUDA_GRAPH", "a failed capture")

    def record_restart(executable, arguments, environment):
        restarts.append((arguments[1:], environment["MDFE_CUDA_GRAPH"]))
        raise SystemExit(0)

    restarts = []
    monkeypatch.setattr(TrainingSession, "prepare_step", break_cuda_context)
    monkeypatch.setattr("os.execve", record_restart)
    monkeypatch.setattr("sys.orig_argv", ["python", "-m", "mdfe.train", "--set=epochs=1"])
    assert "in a new process" in command("mdfe.train", "--set=epochs=1")[1]
    assert restarts == [(["-m", "mdfe.train", "--set=epochs=1"], "0")]


@pytest.mark.parametrize("variable", ["MDFE_COMPILE", "MDFE_CUDA_GRAPH"])
def test_an_invalid_switch_is_refused(device_data, monkeypatch, variable):
    monkeypatch.setenv(variable, "off")
    with pytest.raises(InputError, match=f"{variable} is 'off'"):
        TrainingSession(RECIPE, device_data, None).train_epoch()


@pytest.fixture
def set_compiler_backend(monkeypatch):
    def set_backend(backend):
        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))

    monkeypatch.setenv("MDFE_COMPILE", "1")
    yield set_backend
    compilation.compile_function.cache_clear()
    torch.compiler.reset()


@pytest.mark.slow
def test_another_seed_compiles_nothing_and_another_r_only_its_blocks(device_data, set_compiler_backend, monkeypatch):
    graphs = []
    # The static inputs of a capture must not compile anything either.
    monkeypatch.setitem(acceleration.CAPTURE_FUNCTIONS, "cpu", lambda function: function() or function)
    set_compiler_backend(lambda graph, _: graphs.append(graph) or graph)

    def count_new_graphs(**changes):
        graphs.clear()
        session = train_until(TrainingSession(replace(RECIPE, **changes), device_data, None), 2)
        session.evaluate_model()
        expected = train_eagerly(TrainingSession(session.recipe, device_data, None), 2)
        assert list_differing_tensors(session.trainer, expected.trainer) == []
        return len(graphs)

    # Augmentation, stem, two bottlenecks per stage, a non-local block in each of two stages, and the losses.
    assert count_new_graphs() == 1 + 1 + 8 + 2 + 1
    assert count_new_graphs(seed=1, lr=0.01, alpha=2, beta=0.1, gamma=3) == 0
    assert count_new_graphs(placement=("conv3_3", "conv3_4", "conv4_4", "conv4_5", "conv4_6")) == 0
    assert count_new_graphs(r=4) == 2
    assert all("project" in graph.code for graph in graphs)


@pytest.mark.slow
@require_programs("g++")
def test_compiled_kernels_train_as_eager_ones_do(device_data, set_compiler_backend):
    """On a four-layer backbone, since each block of a ResNet-50 takes seconds to compile."""
    set_compiler_backend("inductor")
    recipe = releases.build_recipe(apply_demo_overlay({}, VALUES | releases.list_overrides_for_all_components()[-1]))
    compiled, eager = (
        train_until(TrainingSession(recipe, device_data, None)),
        train_eagerly(TrainingSession(recipe, device_data, None)),
    )
    assert compiled.trainer.is_compiled
    for actual, expected in zip(compiled.history, eager.history, strict=True):
        assert actual["losses"] == pytest.approx(expected["losses"], rel=1e-3)


@pytest.mark.slow
def test_a_failing_compiler_is_reported_and_leaves_no_trace(device_data, set_compiler_backend):
    def compile_first_graphs_only(graph, _):
        graphs.append(graph)
        assert len(graphs) < 3, "no compiler"
        return graph

    graphs, messages = [], []
    set_compiler_backend(compile_first_graphs_only)
    session = train_until(TrainingSession(RECIPE, device_data, None), 2, messages.append)
    (message,) = messages
    assert "without torch.compile" in message
    expected = train_eagerly(TrainingSession(RECIPE, device_data, None), 2)
    assert list_differing_tensors(session.trainer, expected.trainer) == []
