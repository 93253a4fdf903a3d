"""Decoding in fixed shapes, without a GPU.

A CUDA graph keeps the kernels of one run and forgets the Python that launched them. So does the recorder here.
"""

import logging

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from evalkit_server import Engine
from evalkit_server.engine import core
from evalkit_server.engine.graphs import DecodeGraphs
from tests.support.greedy import GREEDY, check_greedy, check_preempted


class Recording(TorchDispatchMode):
    replays = 0

    def __init__(self, work):
        super().__init__()
        self.calls = []
        with self:
            work()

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


@pytest.fixture
def record_with(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "evalkit_server")
    monkeypatch.setattr(Recording, "replays", 0)

    def use(recorder):
        monkeypatch.setattr(core, "cuda_graphs", lambda model, *sizes: DecodeGraphs.checked(model, recorder, *sizes))

    return use


@pytest.mark.parametrize(("kind", "changes"), [("llama", {}), ("mistral", {"sliding_window": 20}), ("gpt2", {})])
def test_replayed_steps_give_the_same_ids(tiny, record_with, caplog, kind, changes):
    record_with(Recording)
    folder = tiny(kind, **changes)
    check_greedy(folder)
    check_preempted(folder)
    assert "falls back" not in caplog.text
    assert Recording.replays > 200


def test_a_sequence_grows_from_shape_to_shape_and_beyond_them(tiny, record_with):
    folder, settings = tiny(max_position_embeddings=4096), GREEDY | {"max_tokens": 30}
    prompts = [[row + 1] * length for row, length in enumerate([240, 500, 2030, 5])]
    with Engine(folder, device="cpu", slots=4) as engine:
        expected = engine.generate(prompts, **settings)
    record_with(Recording)
    with Engine(folder, device="cpu", slots=4) as engine:
        assert engine.generate(prompts, **settings) == expected
        assert [engine.generate(prompt, **settings)[0] for prompt in prompts] == expected


def stale(work):
    work()
    return lambda: None


def refusing(work):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(("recorder", "reason"), [(stale, "gives other logits"), (refusing, "not permitted")])
def test_a_graph_that_is_wrong_or_fails_falls_back(folder, record_with, caplog, recorder, reason):
    record_with(recorder)
    check_greedy(folder)
    assert "CUDA graphs are off" in caplog.text
    assert reason in caplog.text
