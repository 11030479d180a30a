"""Products of quantised matrices with 16 rows at a time, on tensor cores, and embedding lookups."""

import triton.language as tl

from tokenleap.backends.gpu import launches
from tokenleap.backends.triton.kernels import dot, inline, kernel
from tokenleap.backends.triton.kernels.rowwise import own_rows
from tokenleap.backends.triton.kernels.unpack import halves, load_tile, weight_pairs

JOB_WORDS, JOB_ROWS = tl.constexpr(launches.JOB_WORDS), tl.constexpr(launches.JOB_ROWS)


@kernel
def matmul(
    x: tl.tensor,
    scales: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    input_tiles: tl.tensor,
    magic: tl.tensor,
    LAYOUT: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """The grid is (rows / 16, output tiles, parts of the inputs). `out` is [rows, parts, 64 * output tiles]."""
    own = tl.program_id(0) * 16 + tl.arange(0, 16)
    total = _product(x, scales, tl.minimum(own, rows - 1), weights, bias, outputs, input_tiles, magic, LAYOUT, HOPPER)
    _store(out, total, own, own < rows)


@kernel
def grouped_matmul(
    x: tl.tensor,
    scales: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    jobs: tl.tensor,
    factors: tl.tensor,
    share: tl.tensor,
    bias_stride: tl.tensor,
    outputs: tl.tensor,
    input_tiles: tl.tensor,
    magic: tl.tensor,
    LAYOUT: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """As `matmul`, but each job names its matrix and its rows. Row r reads x[r // share], and is times factors[r]."""
    for index in range(tl.program_id(0), tl.load(jobs), tl.num_programs(0)):
        job = jobs + JOB_WORDS * (index + 1)
        matrix, used = tl.load(job).to(tl.int64), tl.arange(0, 16) < tl.load(job + 1)
        own = tl.load(job + JOB_ROWS + tl.arange(0, 16), used, other=0)
        tiles = weights + matrix * tl.num_programs(1) * input_tiles * LAYOUT.tile_words
        own_bias = None if bias is None else bias + matrix * bias_stride
        total = _product(x, scales, own // share, tiles, own_bias, outputs, input_tiles, magic, LAYOUT, HOPPER)
        if factors is not None:
            total *= tl.load(factors + own)[None, :]
        _store(out, total, own, used)


@inline
def _product(
    x: tl.tensor,
    scales: tl.tensor,
    own: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    outputs: tl.tensor,
    input_tiles: tl.tensor,
    magic: tl.tensor,
    LAYOUT: tl.constexpr,
    HOPPER: tl.constexpr,
) -> tl.tensor:
    """[64 outputs, 16 rows]. The weights are the left operand, which tensor cores take from registers."""
    part, parts = tl.program_id(2), tl.num_programs(2)
    first_of_row = own * input_tiles
    inputs = x + first_of_row[None, :].to(tl.int64) * 256 + tl.arange(0, 64)[:, None]
    weights += tl.program_id(1).to(tl.int64) * input_tiles * LAYOUT.tile_words
    total = tl.full([64, 16], 0, tl.float32)
    for tile in range(part * input_tiles // parts, (part + 1) * input_tiles // parts):
        loaded = load_tile(weights + tile * LAYOUT.tile_words, tl.arange(0, 512), magic, LAYOUT)
        sums = tl.full([64, 16], 0, tl.float32)
        for quarter in tl.static_range(4):
            left = _quarter(loaded, magic, 4 * quarter, LAYOUT, HOPPER)
            sums = dot(left, tl.load(inputs + (tile * 256 + quarter * 64)), sums)
        total += sums * tl.load(scales + first_of_row + tile)[None, :]
    if bias is not None:
        columns = tl.program_id(1) * 64 + tl.arange(0, 64)
        total += tl.load(bias + columns, columns < tl.where(part == 0, outputs, 0), other=0.0)[:, None]
    return total


@inline
def _quarter(
    loaded: tl.tensor, magic: tl.tensor, STEP: tl.constexpr, LAYOUT: tl.constexpr, HOPPER: tl.constexpr
) -> tl.tensor:
    """Four steps as [64, 64], in the order of inputs that `pack` writes. The reshaping compiles to nothing."""
    even = tl.join(weight_pairs(loaded, magic, STEP, LAYOUT), weight_pairs(loaded, magic, STEP + 2, LAYOUT))
    odd = tl.join(weight_pairs(loaded, magic, STEP + 1, LAYOUT), weight_pairs(loaded, magic, STEP + 3, LAYOUT))
    pairs = tl.reshape(tl.join(even, odd), [4, 8, 4, 2, 2, 4])
    pairs = tl.permute(pairs, [0, 4, 1, 5, 3, 2]) if HOPPER else tl.permute(pairs, [0, 4, 1, 5, 2, 3])
    return tl.reshape(halves(tl.reshape(pairs, [64, 32])), [64, 64])


@inline
def _store(out: tl.tensor, total: tl.tensor, own: tl.tensor, used: tl.tensor) -> None:
    tile = (own.to(tl.int64) * tl.num_programs(2) + tl.program_id(2)) * tl.num_programs(1) + tl.program_id(1)
    tl.store(out + tile[None, :] * 64 + tl.arange(0, 64)[:, None], total, used[None, :])


@kernel
def embed(
    ids: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    magic: tl.tensor,
    LAYOUT: tl.constexpr,
    HOPPER: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The grid is (rows / ROWS, input tiles). `out` is [rows, 256 * input tiles]."""
    own, groups = own_rows(ROWS)[:, None], tl.arange(0, 8)[None, :]
    token = tl.minimum(tl.maximum(tl.load(ids + own, own < rows, other=0), 0), outputs - 1)
    tile = weights + (token // 64 * tl.num_programs(1) + tl.program_id(1)) * LAYOUT.tile_words
    words = token % 64 // 16 * 128 + token % 8 * 16 + token % 16 // 8
    words += groups % 4 * 4 + groups // 4 * 2 if HOPPER else groups * 2
    loaded = load_tile(tile, words, magic, LAYOUT)
    first = (own * tl.num_programs(1) + tl.program_id(1)) * 256 + groups * 32
    targets = out + first[:, :, None] + 16 * tl.arange(0, 2)[None, None, :]
    for step in tl.static_range(16):
        tl.store(targets + step, halves(weight_pairs(loaded, magic, step, LAYOUT)), (own < rows)[:, :, None])
