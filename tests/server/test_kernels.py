"""The Triton kernels against arithmetic: on a GPU if there is one, and else in Triton's interpreter."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from evalkit_server.engine.attention import KVCache, PlainStep, Span
from evalkit_server.engine.cuda import layout
from evalkit_server.engine.cuda.attention_kernels import attend
from evalkit_server.engine.cuda.kernel_step import KernelStep
from evalkit_server.engine.cuda.layout import Layout, Shape, Tables
from evalkit_server.prefixes import BLOCK_SIZE, blocks_for

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_interpreter")]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
BLOCKS = 400


def ragged_spans(draw, longest=450):
    """Single tokens and chunks in scattered blocks. Some share a prefix, and most end inside a block."""
    free = draw.sample(range(BLOCKS), BLOCKS)
    prefix, spans = [free.pop() for _ in range(3)], []
    for size in [1, 1, 1, draw.choice([1, 2, 17]), draw.choice([63, 64, 65, 130])]:
        start = draw.choice([0, 15, 16, 127, 128, draw.randrange(longest), draw.randrange(longest)])
        shared = prefix[: start // BLOCK_SIZE] if draw.random() < 0.6 else []
        spans.append(Span(shared + [free.pop() for _ in range(blocks_for(start + size) - len(shared))], start, size))
    draw.shuffle(spans)
    return spans


def places(span, end):
    return [span.blocks[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE for position in range(end)]


class Problem:
    """A step's inputs, and a cache that holds NaN wherever no earlier token was written."""

    def __init__(self, spans, heads, key_heads, key_features, value_features, dtype):
        def noise(*shape):
            return torch.randn(*shape, device=DEVICE).to(dtype)

        self.spans, tokens = spans, sum(span.size for span in spans)
        self.query = noise(heads, tokens, key_features).transpose(0, 1)  # as transformers lays them out
        self.key = noise(tokens, 2 * key_heads, key_features)[:, key_heads:]  # a slice, as in a fused layer
        self.value = noise(tokens, key_heads, value_features)
        self.cache = KVCache(BLOCKS)
        earlier = sorted({place for span in spans for place in places(span, span.start)})
        for cached in self.cache.layer(0, self.key, self.value):
            cached.fill_(torch.nan)[earlier] = noise(len(earlier), *cached.shape[1:])

    def by_arithmetic(self, scale, window):
        rows, at = [], 0
        for span in self.spans:
            query, group = self.query[at : at + span.size].double(), self.query.shape[1] // self.key.shape[1]
            keys, values = (
                torch.cat([cached[places(span, span.start)], new[at : at + span.size]])
                .double()
                .repeat_interleave(group, 1)
                for cached, new in zip(self.cache.layers[0], (self.key, self.value), strict=True)
            )
            distance = (torch.arange(span.start, span.end)[:, None] - torch.arange(span.end)).to(DEVICE)
            hidden = (distance < 0) | (distance >= (window or span.end))
            scores = torch.einsum("thf,khf->htk", query, keys).masked_fill(hidden, -torch.inf) * scale
            rows.append(torch.einsum("htk,khf->thf", scores.softmax(2), values))
            at += span.size
        return torch.cat(rows)


def assert_close(got, expected, dtype):
    torch.testing.assert_close(got.double(), expected.double(), atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("heads", "dtype"),
    [
        ((4, 2, 16, 16), torch.float32),
        ((3, 1, 24, 24), torch.float32),
        ((2, 2, 48, 32), torch.float16),
        ((2, 1, 128, 128), torch.float32),
        pytest.param((32, 8, 128, 128), torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param((14, 2, 64, 64), torch.float16, marks=pytest.mark.gpu),
        pytest.param((8, 4, 256, 256), torch.bfloat16, marks=pytest.mark.gpu),
    ],
)
def test_the_kernel_equals_plain_attention(heads, dtype, seed):
    torch.manual_seed(seed)
    spans, window = ragged_spans(random.Random(f"{seed} {heads}")), [None, 1, 37, 200][seed]
    problem, scale = Problem(spans, *heads, dtype), 1.5 * heads[2] ** -0.5
    expected, given = problem.by_arithmetic(scale, window), (problem.query, problem.key, problem.value, scale, window)
    got = KernelStep.of(problem.cache, spans, [0], DEVICE).attend(*given)
    assert_close(got, expected, dtype)
    written = [cached.clone() for cached in problem.cache.layers[0]]
    for span in spans:  # one at a time, since the plain path wants its spans sorted
        at = sum(other.size for other in spans[: spans.index(span)])
        part = [tensor[at : at + span.size] for tensor in given[:3]]
        plain = PlainStep(problem.cache, [span], [0], DEVICE).attend(*part, scale, window)
        assert_close(got[at : at + span.size], plain, dtype)
    torch.testing.assert_close(written, list(problem.cache.layers[0]), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("heads", [(3, 1, 24, 24), (8, 2, 128, 128), (2, 2, 64, 64)])
def test_the_plain_path_is_right_for_a_chunk_of_any_size(heads, dtype):
    """torch's CUDA kernels work in tiles of 32 or 64 tokens, and take a short cut for a last tile of one."""
    torch.manual_seed(0)
    for size in (2, 32, 33, 64, 65, 129):
        spans = [Span(list(range(20)), 40, size)]
        problem = Problem(spans, *heads, dtype)
        got = PlainStep(problem.cache, spans, [0], DEVICE).attend(problem.query, problem.key, problem.value, 0.1, None)
        assert_close(got, problem.by_arithmetic(0.1, None), dtype)


@pytest.mark.parametrize("window", [None, 300])
def test_a_long_sequence_is_merged_from_many_segments(window):
    torch.manual_seed(0)
    spans = [Span(list(range(200)), 2500, 1), Span([200], 0, 1)]
    assert Layout(spans, [0]).shape.segments == 21
    problem = Problem(spans, 2, 1, 16, 16, torch.float32)
    got = KernelStep.of(problem.cache, spans, [0], DEVICE).attend(problem.query, problem.key, problem.value, 1, window)
    assert_close(got, problem.by_arithmetic(1, window), torch.float32)


def test_padding_changes_nothing_and_writes_only_the_spare_block():
    torch.manual_seed(0)
    spans = ragged_spans(random.Random(0))
    problem, step = Problem(spans, 4, 2, 16, 16, torch.float32), Layout(spans, [0])
    shape = Shape(*(size + 7 for size in step.shape))
    tables = Tables.of(step.packed(shape, BLOCKS).to(DEVICE), shape)
    assert tables.places[-7:].tolist() == [BLOCKS * BLOCK_SIZE] * 7
    expected = KernelStep.of(problem.cache, spans, [0], DEVICE).attend(problem.query, problem.key, problem.value, 1, 0)
    got = attend(torch.cat([problem.query, problem.query[:7]]), *problem.cache.layers[0], tables, 1, None)
    assert torch.equal(got[:-7], expected)
    assert not got[-7:].any()


@pytest.mark.parametrize("seed", range(30))
def test_tiles_cover_each_token_and_key_once(seed):
    draw = random.Random(seed)
    sizes = [draw.choice([1, 1, 1, draw.randint(2, 300)]) for _ in range(draw.randint(1, 300))]
    starts = [int(2 ** draw.uniform(0, 14)) - 1 for _ in sizes]
    spans = [Span(range(blocks_for(start + size)), start, size) for start, size in zip(starts, sizes, strict=True)]
    step = Layout(spans, [0])
    tables = Tables.of(step.packed(step.shape, 0), step.shape)
    positions = [position for span in spans for position in range(span.start, span.end)]
    assert tables.positions.tolist() == tables.places.tolist() == positions
    seen = [0] * len(positions)
    for _, first, count, position, key_start, key_end, *_ in tables.segments.tolist() + tables.chunk_tiles.tolist():
        assert position == positions[first]
        assert key_start == seen[first] < key_end
        for token in range(first, first + count):
            seen[token] = min(key_end, positions[token] + 1)
    assert seen == [position + 1 for position in positions]
    assert step.shape.segments <= sizes.count(1) + layout.SEGMENTS  # the room that a graph has


def test_the_kernels_compile_for_a_gpu():
    """99 KiB is the shared memory of the smaller cards of sm_80's family, such as the A10 and the RTX 3090.

    Triton's own cache spares compiling a kernel again until its source, its arguments or Triton change.
    """
    shared_memory = {"80": 99 * 1024, "90": 227 * 1024}
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "tests.support.compile_kernels", *shared_memory]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    compiled, jobs = json.loads(done.stdout), ("write", "attend", "merge", "rotate", "gate")
    for capability, most in shared_memory.items():
        assert {name for name, _ in compiled[capability]} == {f"_{job}_kernel" for job in jobs}
        assert max(shared for _, shared in compiled[capability]) <= most
