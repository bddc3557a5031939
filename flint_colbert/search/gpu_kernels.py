"""Triton kernels. Each computes the function of its name in `reference`, for 32 query vectors at a time."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from flint_colbert.search import candidates

CENTROIDS_AT_ONCE = 128
ROWS_AT_ONCE = 64

_LANES = constexpr(candidates.BLOCK)
_TILE = constexpr(32)  # document vectors at a time
_CENTROIDS = constexpr(CENTROIDS_AT_ONCE)
_ROWS = constexpr(ROWS_AT_ONCE)
_ZERO_LEVEL = constexpr(candidates.ZERO_LEVEL)


@triton.jit
def _rows(matrix: tensor, rows: tensor, present: tensor, dim: constexpr, padded: constexpr) -> tensor:
    """Those rows of [n, dim] as [rows, padded], with zeros for whatever is absent."""
    columns = tl.arange(0, padded)[None, :]
    return tl.load(matrix + rows[:, None] * dim + columns, present[:, None] & (columns < dim), 0.0)


@triton.jit(do_not_specialize=["lanes"])
def centroid_levels(
    query: tensor, lanes: int, scale: float, centroids: tensor, count: int, table: tensor, dim: constexpr,
    padded: constexpr,
) -> None:  # fmt: skip
    """The grid is [tiles of centroids, blocks of the query]. table: uint8 [blocks, centroids, 32]."""
    cell = tl.program_id(0) * _CENTROIDS + tl.arange(0, _CENTROIDS)
    block, place = tl.program_id(1), tl.arange(0, _LANES)
    lane = block * _LANES + place
    asking = _rows(query, lane, lane < lanes, dim, padded).to(tl.float16)
    levels = tl.dot(_rows(centroids, cell, cell < count, dim, padded), tl.trans(asking)) * scale + (_ZERO_LEVEL + 0.5)
    levels = tl.where(lane[None, :] < lanes, tl.minimum(tl.maximum(levels, 0.0), 255.0), 0.0)
    at = (block * count + cell[:, None]) * _LANES + place[None, :]
    tl.store(table + at, levels.to(tl.int32).to(tl.uint8), cell[:, None] < count)


@triton.jit(do_not_specialize=["size"])
def estimates(table: tensor, count: int, rows: tensor, size: int, offsets: tensor, codes: tensor, out: tensor) -> None:
    """The grid is [tiles of rows, blocks of the query]. out: int32 [blocks, rows], to be summed over the blocks."""
    # Past either end the last row or vector repeats, which changes no result.
    number, block = tl.minimum(tl.program_id(0) * _ROWS + tl.arange(0, _ROWS), size - 1), tl.program_id(1)
    row = tl.load(rows + number)
    start = tl.load(offsets + row)
    length = (tl.load(offsets + row + 1) - start).to(tl.int32)
    table += block * count * _LANES
    best, done, longest = tl.zeros([_ROWS, _LANES], tl.uint8), 0, tl.max(length)
    while done < longest:
        code = tl.load(codes + start + tl.minimum(done, length - 1))
        best = tl.maximum(best, tl.load(table + code[:, None] * _LANES + tl.arange(0, _LANES)[None, :]))
        done += 1
    tl.store(out + block * size + number, tl.sum(best.to(tl.int32), axis=1))


@triton.jit(do_not_specialize=["lanes"])
def scores(
    query: tensor, lanes: int, rows: tensor, offsets: tensor, codes: tensor, residuals: tensor, centroids: tensor,
    byte_values: tensor, out: tensor, dim: constexpr, padded: constexpr, per_byte: constexpr,
) -> None:  # fmt: skip
    """Decompression fused with MaxSim. The grid is [rows, blocks of the query]. out: float32 [blocks, rows]."""
    number, block = tl.program_id(0), tl.program_id(1)
    lane, column = block * _LANES + tl.arange(0, _LANES), tl.arange(0, padded)[None, :]
    asking = tl.trans(_rows(query, lane, lane < lanes, dim, padded))
    row = tl.load(rows + number)
    start, end = tl.load(offsets + row), tl.load(offsets + row + 1)
    best = tl.full([_LANES], float("-inf"), tl.float32)
    while start < end:
        vector = tl.minimum(start + tl.arange(0, _TILE), end - 1)
        packed = tl.load(residuals + vector[:, None] * (dim // per_byte) + column // per_byte, column < dim, 0)
        values = tl.load(byte_values + packed.to(tl.int32) * per_byte + column % per_byte, column < dim, 0.0)
        values += _rows(centroids, tl.load(codes + vector), vector < end, dim, padded).to(tl.float32)
        length = tl.maximum(tl.sqrt(tl.sum(values * values, axis=1)), 1e-12)
        cosines = tl.dot(values, asking, input_precision="ieee") / length[:, None]
        best = tl.maximum(best, tl.max(cosines, axis=0))
        start += _TILE
    tl.store(out + block * tl.num_programs(0) + number, tl.sum(best))
