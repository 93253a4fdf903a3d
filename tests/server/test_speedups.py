"""The engine as it runs on CUDA, without a GPU: the kernels are interpreted, and the graphs are a stand-in."""

import logging
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only

triton = pytest.importorskip("triton")

from evalkit_server import Engine  # noqa: E402
from evalkit_server.engine.cuda import attention_kernels, fused_layers, graphs, speedups  # noqa: E402
from tests.support.greedy import GREEDY, reference, their_ids  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="test_gpu.py runs here")]
SIZES = {"device": "cpu", "slots": 3, "prefill_chunk": 13, "max_model_len": 32}
SMALLEST = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}  # the interpreter is slow
# The first reply crosses into a new block. The second prompt takes several chunks, and the third finds it in the cache.
PROMPTS = [list(range(50, 64)), list(range(20)), [*range(17), 7]]
TOKENS, STEPS = 5, 12  # in each reply, and for all three


class Recording(TorchDispatchMode):
    """Keeps the kernels of one run and forgets the Python that launched them, as a CUDA graph does."""

    replays = 0

    def __init__(self, launch):
        super().__init__()
        self.calls = []
        with self:
            launch()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        assert not isinstance(result, bool | int | float), "a graph cannot read a value on the host"
        self.calls.append((function, (args, kwargs or {}), result))
        return result

    def __call__(self):
        Recording.replays += 1
        fresh = {}
        for function, given, recorded in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: fresh.get(id(tensor), tensor), given)
            fresh.update(zip(map(id, tree_leaves(recorded)), tree_leaves(function(*args, **kwargs)), strict=True))


@pytest.fixture(autouse=True)
def as_on_cuda(monkeypatch, caplog, running_ahead, quick_interpreter):
    kernel_type = type(attention_kernels._attend_kernel)
    run = kernel_type.run

    def recorded_run(kernel, *args, **kwargs):
        if recording := _get_current_dispatch_mode():
            recording.calls.append((run, ((kernel, *args), kwargs), None))
        with _disable_current_modes():
            run(kernel, *args, **kwargs)

    caplog.set_level(logging.INFO, "evalkit_server")
    monkeypatch.setattr(kernel_type, "run", recorded_run)
    monkeypatch.setattr(speedups, "apply_to", lambda _: True)
    monkeypatch.setattr(speedups, "_TRIAL_TOKENS", 17)  # just past a block's edge
    monkeypatch.setattr(graphs, "cuda_recorder", lambda _: Recording)
    monkeypatch.setattr(graphs, "SEGMENTS", 0)  # even a tile with no work takes its time
    monkeypatch.setattr(graphs, "_FEW_TOKENS", (1, 4, 16))
    monkeypatch.setattr(Recording, "replays", 0)


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny(**SMALLEST)


def check_ids(folder):
    with Engine(folder, **SIZES) as engine:
        started = Recording.replays
        results = engine.generate(PROMPTS, **GREEDY | {"max_tokens": TOKENS})
    model = reference(folder)
    assert [result.token_ids for result in results] == [their_ids(model, prompt)[:TOKENS] for prompt in PROMPTS]
    assert results[2].cached_tokens == 16
    return Recording.replays - started


@pytest.mark.parametrize(
    ("kind", "changes", "is_fused"),
    [
        ("llama", {"num_attention_heads": 4, "num_key_value_heads": 2}, True),
        ("mistral", {"sliding_window": 10}, True),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 10, "max_window_layers": 1, "num_hidden_layers": 2},
            True,
        ),
        ("qwen3", {"head_dim": 24}, True),
        ("llama", {"attention_bias": True}, False),
        ("gemma3_text", {"sliding_window": 10, "head_dim": 16}, False),
        ("gpt2", {}, False),
    ],
)
def test_replayed_steps_give_the_ids_of_transformers(tiny, caplog, kind, changes, is_fused):
    assert check_ids(tiny(kind, jittered=True, **SMALLEST | changes)) == STEPS  # those with prompts too
    assert "falls back" not in caplog.text
    assert "reads the KV cache in place" in caplog.text
    assert ("The layers are fused" in caplog.text) == is_fused


def test_a_step_that_no_graph_holds_runs_as_it_is(folder, monkeypatch):
    monkeypatch.setattr(graphs, "_FEW_TOKENS", (1, 2))
    monkeypatch.setattr(graphs, "_MANY_TOKENS", ())
    assert 0 < check_ids(folder) < STEPS


def stale(launch):
    launch()
    return lambda: None


def refusing(*_):
    raise RuntimeError("operation not permitted")


@pytest.mark.parametrize(
    ("module", "name", "fault", "said"),
    [
        (graphs, "cuda_recorder", lambda _: stale, "CUDA graphs are off (that for 1 tokens gives other logits"),
        (graphs, "cuda_recorder", lambda _: refusing, "CUDA graphs are off (operation not permitted)"),
        (attention_kernels, "attend", lambda query, *_: query, "attention kernel is off (the logits differ"),
        (attention_kernels, "write", refusing, "attention kernel is off (operation not permitted)"),
        (fused_layers, "rotate", lambda *_: None, "Fused layers are off (the logits differ"),
    ],
)
def test_a_speed_up_that_is_wrong_or_fails_falls_back(folder, monkeypatch, caplog, module, name, fault, said):
    monkeypatch.setattr(module, name, fault)
    check_ids(folder)
    assert said in caplog.text
    assert caplog.text.count("falls back") == 1


def test_without_triton_attention_falls_back(folder, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, fused_layers.__name__)
    monkeypatch.delattr("evalkit_server.engine.cuda.fused_layers")
    assert check_ids(folder) == 0
    assert "The kernel needs Triton" in caplog.text
