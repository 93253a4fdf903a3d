"""Attention that reads the paged KV cache in place, in Triton. `layout.py` says how its work is cut into tiles."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...prefixes import BLOCK_SIZE
from . import layout
from .layout import Tables

# A kernel can read a global only if it is a constexpr.
_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
_COLUMNS = tl.constexpr(layout.COLUMNS)
_TABLE_START = tl.constexpr(layout.TABLE_START)
_FIRST_TOKEN = tl.constexpr(layout.FIRST_TOKEN)
_TOKEN_COUNT = tl.constexpr(layout.TOKEN_COUNT)
_POSITION = tl.constexpr(layout.POSITION)
_KEY_START = tl.constexpr(layout.KEY_START)
_KEY_END = tl.constexpr(layout.KEY_END)
_MERGED_SEGMENTS = tl.constexpr(layout.MERGED_SEGMENTS)
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row that has seen no key yet makes no NaN
_SEGMENTS_AT_ONCE = tl.constexpr(8)

_LOG2_E = 1.4426950408889634
_NO_WINDOW = 2**30
_LEAST_DOT = 16  # the shortest side of a matrix that tl.dot takes


class Tuning(NamedTuple):
    """The sizes that decide a kernel's speed and its use of shared memory."""

    keys: int  # in each turn of the loop
    warps: int
    stages: int


# For heads of up to 256 bytes, such as 128 features in half precision. They were chosen by a sweep on an H100.
SEGMENT_TUNING = Tuning(keys=64, warps=4, stages=3)
CHUNK_TUNING = Tuning(keys=64, warps=4, stages=3)
_WIDE_HEAD_TUNING = Tuning(keys=16, warps=4, stages=2)


@triton.jit
def _write_kernel(
    new_keys: tl.tensor,
    new_values: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    places: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    place = tl.load(places + token).to(tl.int64)
    at = tl.arange(0, PADDED_WIDTH)
    key = tl.load(new_keys + token * key_stride + at, at < KEY_WIDTH)
    value = tl.load(new_values + token * value_stride + at, at < VALUE_WIDTH)
    tl.store(keys + place * KEY_WIDTH + at, key, at < KEY_WIDTH)
    tl.store(values + place * VALUE_WIDTH + at, value, at < VALUE_WIDTH)


@triton.jit
def _attend_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    blocks: tl.tensor,
    tiles: tl.tensor,
    output: tl.tensor,
    log_weights: tl.tensor,
    query_stride: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_FEATURES: tl.constexpr,
    VALUE_FEATURES: tl.constexpr,
    PADDED_KEY_FEATURES: tl.constexpr,
    PADDED_VALUE_FEATURES: tl.constexpr,
    HEADS_AT_ONCE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Attend for one tile and some query heads that share a key head, with a running softmax in powers of two.

    With `log_weights` the tile is a segment, and its output goes to a row of its own, to be merged.
    """
    tile = tiles + tl.program_id(1) * _COLUMNS
    token_count = tl.load(tile + _TOKEN_COUNT)
    if token_count == 0:
        return
    table, position, key_end = (
        blocks + tl.load(tile + _TABLE_START),
        tl.load(tile + _POSITION),
        tl.load(tile + _KEY_END),
    )
    first_head = tl.program_id(0) * HEADS_AT_ONCE
    key_head = first_head // (HEADS // KEY_HEADS)

    # Each row is one head of one token.
    rows = tl.arange(0, ROWS)
    is_row, row_heads = rows // HEADS_AT_ONCE < token_count, first_head + rows % HEADS_AT_ONCE
    row_tokens = tl.load(tile + _FIRST_TOKEN).to(tl.int64) + rows // HEADS_AT_ONCE
    row_positions = (position + rows // HEADS_AT_ONCE)[:, None]
    key_features, value_features = (
        tl.arange(0, PADDED_KEY_FEATURES)[None, :],
        tl.arange(0, PADDED_VALUE_FEATURES)[None, :],
    )
    is_key_feature, is_value_feature = key_features < KEY_FEATURES, value_features < VALUE_FEATURES
    query_rows = queries + row_tokens * query_stride + row_heads * KEY_FEATURES
    query = tl.load(query_rows[:, None] + key_features, is_row[:, None] & is_key_feature, 0.0)

    highest = tl.full([ROWS], _NO_SCORE, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, PADDED_VALUE_FEATURES], tl.float32)
    for start in range(tl.maximum(tl.load(tile + _KEY_START), position - window + 1), key_end, KEYS):
        seen = start + tl.arange(0, KEYS)
        is_written = seen < key_end  # the rest of a last block may hold NaN, which a weight of zero would not hide
        places = tl.load(table + seen // _BLOCK_SIZE, is_written, 0).to(tl.int64) * _BLOCK_SIZE + seen % _BLOCK_SIZE
        heads = (places * KEY_HEADS + key_head)[:, None]
        key = tl.load(keys + heads * KEY_FEATURES + key_features, is_written[:, None] & is_key_feature, 0.0)
        value = tl.load(values + heads * VALUE_FEATURES + value_features, is_written[:, None] & is_value_feature, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        is_visible = is_written[None, :] & (seen[None, :] <= row_positions) & (seen[None, :] > row_positions - window)
        scores = tl.where(is_visible, scores, -float("inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_highest[:, None]), tl.exp2(highest - new_highest)
        total = total * shrink + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * shrink[:, None], input_precision="ieee")
        highest = new_highest

    total = tl.where(total == 0, 1.0, total)  # as for a segment that lies before the window
    if log_weights is None:
        output_rows = row_tokens * HEADS + row_heads
    else:
        output_rows = tl.program_id(1) * HEADS + row_heads
        tl.store(log_weights + output_rows, highest + tl.log2(total), is_row)
    targets = output + output_rows[:, None] * VALUE_FEATURES + value_features
    tl.store(targets, mixed / total[:, None], is_row[:, None] & is_value_feature)


@triton.jit
def _merge_kernel(
    parts: tl.tensor,
    log_weights: tl.tensor,
    segments: tl.tensor,
    output: tl.tensor,
    HEADS: tl.constexpr,
    FEATURES: tl.constexpr,
    PADDED_FEATURES: tl.constexpr,
) -> None:
    """Average the segments of one token and head by their weights. The program of its first segment does it."""
    head, first = tl.program_id(0), tl.program_id(1)
    count = tl.load(segments + first * _COLUMNS + _MERGED_SEGMENTS)
    if count == 0:
        return
    features = tl.arange(0, PADDED_FEATURES)
    highest = tl.full([1], _NO_SCORE, tl.float32)
    total = tl.zeros([1], tl.float32)
    mixed = tl.zeros([PADDED_FEATURES], tl.float32)
    for start in range(0, count, _SEGMENTS_AT_ONCE):
        numbers = start + tl.arange(0, _SEGMENTS_AT_ONCE)
        rows, is_segment = (first + numbers) * HEADS + head, numbers < count
        logs = tl.load(log_weights + rows, is_segment, -float("inf"))
        is_part = is_segment[:, None] & (features < FEATURES)[None, :]
        part = tl.load(parts + rows[:, None] * FEATURES + features[None, :], is_part, 0.0)
        new_highest = tl.maximum(highest, tl.max(logs, 0))
        weights, shrink = tl.exp2(logs - new_highest), tl.exp2(highest - new_highest)
        total = total * shrink + tl.sum(weights, 0)
        mixed = mixed * shrink + tl.sum(weights[:, None] * part, 0)
        highest = new_highest
    token = tl.load(segments + first * _COLUMNS + _FIRST_TOKEN).to(tl.int64)
    tl.store(output + (token * HEADS + head) * FEATURES + features, mixed / total, features < FEATURES)


def _padded(size: int) -> int:
    return max(_LEAST_DOT, int(triton.next_power_of_2(size)))


def _with_dense_heads(tensor: torch.Tensor) -> torch.Tensor:
    """Return a [token, head, feature] tensor in which only the tokens may lie apart, as in a slice of a wider one."""
    return tensor if tensor.stride()[1:] == (tensor.shape[2], 1) else tensor.contiguous()


def write(key: torch.Tensor, value: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, tables: Tables) -> None:
    """Put a step's keys and values into a layer of the cache."""
    key, value = _with_dense_heads(key), _with_dense_heads(value)
    widths = keys.stride(0), values.stride(0)
    _write_kernel[len(key),](
        key, value, keys, values, tables.places, key.stride(0), value.stride(0), *widths, _padded(max(widths))
    )


def attend(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, tables: Tables, scale: float, window: int | None
) -> torch.Tensor:
    """Return the attention of a step's queries over a layer of the cache, both as [token, head, feature]."""
    query = _with_dense_heads(query)
    (tokens, heads, key_features), (_, key_heads, value_features) = query.shape, values.shape
    features = key_features, value_features, _padded(key_features), _padded(value_features)
    group, is_wide = heads // key_heads, max(features) * keys.element_size() > 256
    output = values.new_zeros(tokens, heads, value_features)  # no tile writes the tokens that pad a step

    def launch(
        tiles: torch.Tensor, into: torch.Tensor, logs: torch.Tensor | None, at_once: int, rows: int, tuning: Tuning
    ) -> None:
        tuning = _WIDE_HEAD_TUNING if is_wide else tuning
        _attend_kernel[heads // at_once, len(tiles)](
            *(query, keys, values, tables.blocks, tiles, into, logs),
            *(query.stride(0), scale * _LOG2_E, window or _NO_WINDOW),
            *(heads, key_heads, *features, at_once, rows, tuning.keys),
            num_warps=tuning.warps,
            num_stages=tuning.stages,
        )

    if count := len(tables.segments):
        parts = query.new_empty(count, heads, value_features, dtype=torch.float32)
        log_weights = parts.new_empty(count, heads)
        launch(tables.segments, parts, log_weights, group, _padded(group), SEGMENT_TUNING)
        _merge_kernel[heads, count](
            parts, log_weights, tables.segments, output, heads, value_features, _padded(value_features), num_warps=1
        )
    if len(tables.chunk_tiles):
        at_once = 1 if group % 2 or is_wide else 2
        launch(tables.chunk_tiles, output, None, at_once, at_once * layout.TILE_TOKENS, CHUNK_TUNING)
    return output
