"""Decode steps in fixed shapes, so that CUDA graphs can replay them.

On a GPU, launching a small step's hundreds of kernels from Python takes far longer than running them. A graph launches
them all at once, but only ever on the same memory. So a step is padded to the next shape and copied into its inputs.
"""

import logging
from collections.abc import Callable, Sequence

import torch

from ..prefixes import BLOCK_SIZE
from .attention import Group, Span, gather_limit
from .paged_model import PagedModel, trial_ids

log = logging.getLogger("evalkit_server")
_ROWS = (1, 4, 16, 32, 64, 128, 256)
_LENGTHS = (256, 512, 1024, 2048, 4096, 8192)

Work = Callable[[], None]
Recorder = Callable[[Work], Work]


def _cuda_recorder(device: torch.device) -> Recorder:
    pool = torch.cuda.graph_pool_handle()  # only one graph runs at a time, so all share their working memory
    stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def record(work: Work) -> Work:
        # Libraries set themselves up in a first run. It also finds a model that waits for the device, as some
        # mixtures of experts do, before that can break off a capture.
        torch.cuda.synchronize(device)
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(stream):
                work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.synchronize(device)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(device), torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            work()
        return graph.replay

    return record


def _up_to(sizes: Sequence[int], most: int) -> list[int]:
    """The sizes below `most`, and the first that holds it."""
    return [size for size, before in zip(sizes, [0, *sizes], strict=False) if before < most]


class DecodeGraphs:
    def __init__(self, model: PagedModel, record: Recorder, slots: int, context: int) -> None:
        self._model = model
        self.shapes = [
            (rows, length)
            for rows in _up_to(_ROWS, slots)
            for length in _up_to(_LENGTHS, context)
            if rows * length <= gather_limit(model.device)
        ]
        self._logits = torch.empty(self.shapes[-1][0], model.vocabulary_size, device=model.device)
        self._graphs: dict[tuple[int, int], tuple[torch.Tensor, Work]] = {}
        # The largest goes first, so that the others find their memory in the pool.
        for rows, length in sorted(self.shapes, key=lambda shape: -shape[0] * shape[1]):
            self._record(record, rows, length)
        model.forward([Span([0], 0, BLOCK_SIZE)], trial_ids(BLOCK_SIZE), [0])
        for seed, shape in enumerate(self.shapes):
            self._check(shape, context, seed)

    @classmethod
    def checked(cls, model: PagedModel, record: Recorder, slots: int, context: int) -> "DecodeGraphs | None":
        """None, with the reason in the log, unless every graph gives the logits of the plain path."""
        try:
            if model.cache.blocks < 2 or context <= BLOCK_SIZE:
                raise ValueError("the cache is too small to check them")
            graphs = cls(model, record, slots, context)
        except Exception as error:
            reason = str(error).partition("\n")[0] or type(error).__name__
            log.warning("CUDA graphs are off (%s), so decoding falls back to plain steps.", reason)
            return None
        log.info("Decoding replays CUDA graphs of %d shapes.", len(graphs.shapes))
        return graphs

    def fits(self, spans: Sequence[Span]) -> bool:
        return self._shape_for(spans) is not None

    def replay(self, spans: Sequence[Span], ids: Sequence[int], shape: tuple[int, int] | None = None) -> torch.Tensor:
        """The logits after one token of each span. The next replay overwrites them."""
        shape = shape or self._shape_for(spans)
        assert shape
        inputs, graph = self._graphs[shape]
        inputs.copy_(self._padded(spans, ids, *shape), non_blocking=True)
        graph()
        return self._logits[: len(spans)]

    def _shape_for(self, spans: Sequence[Span]) -> tuple[int, int] | None:
        longest = max(span.end for span in spans)
        return next(((rows, length) for rows, length in self.shapes if rows >= len(spans) and length >= longest), None)

    def _padded(self, spans: Sequence[Span], ids: Sequence[int], rows: int, length: int) -> torch.Tensor:
        """A row for each sequence: its token, its position, and its blocks."""
        width = length // BLOCK_SIZE
        given = [[token, span.start, *span.table(width)] for span, token in zip(spans, ids, strict=True)]
        padding = [0, 0, *[self._model.cache.spare_block] * width]
        return torch.tensor(given + [padding] * (rows - len(spans)))

    def _record(self, record: Recorder, rows: int, length: int) -> None:
        model, logits = self._model, self._logits
        inputs = self._padded([], [], rows, length).to(model.device)

        def decode() -> None:
            group = Group(inputs[:, 2:], inputs[:, 1:2], length)
            logits[:rows].copy_(model.run([group], 0, input_ids=inputs[None, :, 0]))

        self._graphs[rows, length] = inputs, record(decode)

    def _check(self, shape: tuple[int, int], context: int, seed: int) -> None:
        """A few sequences of different lengths, which repeat block 0 and end in a block of their own."""
        rows, length = shape
        longest = (min(length, context) - 1) // BLOCK_SIZE
        count = min(rows, 3, self._model.cache.blocks - 1)
        spans = [Span([0] * (longest >> row) + [1 + row], (longest >> row) * BLOCK_SIZE, 1) for row in range(count)]
        ids = trial_ids(count, seed)
        got = self.replay(spans, ids, shape)
        if not self._model.agree(got, self._model.forward(spans, ids, list(range(count)))):
            raise ValueError(f"that for {rows} sequences of {length} tokens gives other logits than the plain path")


def cuda_graphs(model: PagedModel, slots: int, context: int) -> DecodeGraphs | None:
    if model.device.type != "cuda":
        return None
    return DecodeGraphs.checked(model, _cuda_recorder(model.device), slots, context)
