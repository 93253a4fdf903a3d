"""Steps in fixed shapes, so that CUDA graphs can replay them.

On a GPU, launching a step's hundreds of kernels from Python can take longer than running them. A graph launches them
all at once, but only ever on the same memory. So a step is padded to the next shape and copied into its inputs.
"""

import warnings
from collections.abc import Callable, Sequence

import torch

from ...prefixes import BLOCK_SIZE, blocks_for
from ..attention import Span
from ..memory import Sizes
from ..paged_model import PagedModel, trial_ids
from ..transfers import pinned, upload
from .kernel_step import KernelStep
from .layout import SEGMENTS, Layout, Shape, Tables

# A step of few tokens takes the time of reading the weights, so padding it costs little.
_FEW_TOKENS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192)
_MANY_TOKENS = range(256, 4097, 128)
_MOST_SEQUENCES = 512
_TOKENS_FOR_A_CHUNK_TILE = 16  # a step of many shorter prompts takes a larger shape
_CHECKED_BLOCKS = 20  # enough for several segments

Launch = Callable[[], None]
Recorder = Callable[[Launch], Launch]


def cuda_recorder(device: torch.device) -> Recorder:
    """Return what captures a function's kernels as a CUDA graph, and gives back its replay."""
    pool = torch.cuda.graph_pool_handle()  # only one graph runs at a time, so all share their working memory
    stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def record(launch: Launch) -> Launch:
        # Libraries set themselves up in a first run. It also finds a model that waits for the device, as some
        # mixtures of experts do, before that can break off a capture.
        torch.cuda.synchronize(device)
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # torch warns that this mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(stream):
                launch()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.synchronize(device)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(device), torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            launch()
        return graph.replay

    return record


def _shapes(sizes: Sizes) -> list[Shape]:
    """Return the shapes, smallest first, up to the first that holds a full step."""
    shapes = []
    for tokens in (*_FEW_TOKENS, *_MANY_TOKENS):
        sequences = min(tokens, sizes.slots, _MOST_SEQUENCES)
        shapes.append(Shape(tokens, sequences, sequences + SEGMENTS, -(-(tokens - 1) // _TOKENS_FOR_A_CHUNK_TILE)))
        if tokens >= sizes.slots + sizes.chunk:
            break
    return shapes


class StepGraphs:
    """A graph for each of some numbers of tokens. Any lengths, and any mix of decoding and prompts, can replay it."""

    def __init__(self, model: PagedModel, record: Recorder, sizes: Sizes) -> None:
        self._model, self._context, self.shapes = model, sizes.context, _shapes(sizes)
        largest = self.shapes[-1]
        self._most_blocks = largest.wanted * blocks_for(sizes.context)
        self._packed = torch.zeros(largest.starts[-1] + self._most_blocks, dtype=torch.int32, device=model.device)
        self._ids = torch.zeros(largest.tokens, dtype=torch.long, device=model.device)
        self._logits = torch.zeros(largest.wanted, model.vocabulary_size, dtype=model.dtype, device=model.device)
        # The largest goes first, so that the others find their memory in the pool.
        self._replays = {shape: self._record(record, shape) for shape in reversed(self.shapes)}

    def replay(self, spans: Sequence[Span], ids: torch.Tensor, wanted: Sequence[int]) -> torch.Tensor | None:
        """Return the logits of the wanted tokens, until the next replay. None if no graph holds the step."""
        layout = Layout(spans, wanted)
        shape = next((shape for shape in self.shapes if shape.holds(layout.shape)), None)
        if shape is None or len(layout.blocks) > self._most_blocks:
            return None
        return self._replay(shape, layout, ids)

    def check(self) -> None:
        """Raise an error unless each graph gives the logits of a step that is not replayed."""
        model = self._model
        history = min(_CHECKED_BLOCKS, self._context // BLOCK_SIZE - 1)
        if model.cache.blocks < 3 or history < 1:
            raise ValueError("the cache is too small to check them")
        model.forward([Span([0], 0, BLOCK_SIZE)], upload(trial_ids(BLOCK_SIZE), model.device), [0])
        for seed, shape in enumerate(self.shapes):
            # Both sequences repeat block 0, and end in a block of their own.
            spans = [Span([0] * history + [1], history * BLOCK_SIZE, 1)]
            if shape.wanted > 1:
                spans.append(Span([0, 2], BLOCK_SIZE, min(shape.tokens - 1, BLOCK_SIZE)))
            tokens = sum(span.size for span in spans)
            ids, wanted = upload(trial_ids(tokens, seed), model.device), sorted({0, tokens - 1})
            if not model.agree(self._replay(shape, Layout(spans, wanted), ids), model.forward(spans, ids, wanted)):
                raise ValueError(f"that for {shape.tokens} tokens gives other logits than an ordinary step")

    def _load(self, shape: Shape, layout: Layout) -> None:
        packed = layout.packed(shape, self._model.cache.spare_block)
        self._packed[: len(packed)].copy_(pinned(packed, self._model.device), non_blocking=True)

    def _replay(self, shape: Shape, layout: Layout, ids: torch.Tensor) -> torch.Tensor:
        self._load(shape, layout)
        self._ids[: len(ids)].copy_(ids)
        self._replays[shape]()
        return self._logits[: layout.shape.wanted]

    def _record(self, record: Recorder, shape: Shape) -> Launch:
        model, tables = self._model, Tables.of(self._packed, shape)
        ids, logits = self._ids[None, : shape.tokens], self._logits[: shape.wanted]
        self._load(shape, Layout([Span([model.cache.spare_block], 0, 1)], [0]))

        def launch() -> None:
            logits.copy_(model.run(KernelStep(model.cache, tables), input_ids=ids))

        return record(launch)
