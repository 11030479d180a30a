"""Top-K and the sampler."""

import triton.language as tl

from tokenleap.backends.gpu import launches
from tokenleap.backends.triton.kernels import inline, kernel
from tokenleap.backends.triton.kernels.rowwise import own_rows, own_tile, read

CHUNK = tl.constexpr(launches.CHUNK)


@kernel
def chunk_peaks(
    x: tl.tensor,
    X: tl.constexpr,
    peaks: tl.tensor,
    masses: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each chunk's largest value, and its sum of exp(value - largest). The grid is (rows / ROWS, chunks / 32)."""
    CHUNKS: tl.constexpr = (WIDTH + CHUNK - 1) // CHUNK
    own, chunks = own_rows(ROWS)[:, None], tl.program_id(1) * 32 + tl.arange(0, 32)[None, :]
    columns = chunks[:, :, None] * CHUNK + tl.arange(0, CHUNK)[None, None, :]
    exists = (own < rows)[:, :, None] & (columns < WIDTH)
    values = tl.where(exists, read(x, X, own[:, :, None], columns, exists), float("-inf"))
    peak = tl.max(values, 2)
    mass = tl.sum(tl.where(values == float("-inf"), 0.0, tl.exp(values - peak[:, :, None])), 2)
    tl.store(peaks + own * CHUNKS + chunks, peak, (own < rows) & (chunks < CHUNKS))
    tl.store(masses + own * CHUNKS + chunks, mass, (own < rows) & (chunks < CHUNKS))


@inline
def _store_best(
    values: tl.tensor,
    ids: tl.tensor,
    exists: tl.tensor,
    own: tl.tensor,
    best: tl.tensor,
    best_ids: tl.tensor,
    COUNT: tl.constexpr,
) -> None:
    """Finds the COUNT-th largest value bit by bit, and stores all above it and the first that tie, in their order."""
    bits = (values + 0.0).to(tl.uint32, bitcast=True)
    keys = tl.where(exists, tl.where(bits >> 31 == 0, bits | 0x80000000, bits ^ 0xFFFFFFFF), 0)
    floor, bit = tl.full([values.shape[0], 1], 0, tl.uint32), tl.full([values.shape[0], 1], 0x80000000, tl.uint32)
    for _ in range(32):
        enough = tl.sum((keys >= (floor | bit)).to(tl.int32), 1, keep_dims=True) >= COUNT
        floor, bit = tl.where(enough, floor | bit, floor), bit >> 1
    above, ties = keys > floor, exists & (keys == floor)
    taken = above | ties & (tl.cumsum(ties.to(tl.int32), 1) <= COUNT - tl.sum(above.to(tl.int32), 1, keep_dims=True))
    places = own * COUNT + tl.cumsum(taken.to(tl.int32), 1) - 1
    tl.store(best_ids + places, ids, taken)
    if best is not None:
        tl.store(best + places, values, taken)


@kernel
def best_chunks(
    peaks: tl.tensor,
    masses: tl.tensor,
    chunks: tl.tensor,
    log_totals: tl.tensor,
    rows: tl.tensor,
    CHUNKS: tl.constexpr,
    PADDED: tl.constexpr,
    COUNT: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Also each row's log of the sum of exponentials, which is not finite if the row is no distribution."""
    own, ids = own_rows(ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    exists = (own < rows) & (ids < CHUNKS)
    values = tl.load(peaks + own * CHUNKS + ids, exists, other=float("-inf"))
    peak = tl.max(values, 1, keep_dims=True)
    total = tl.sum(tl.load(masses + own * CHUNKS + ids, exists, other=0.0) * tl.exp(values - peak), 1, keep_dims=True)
    tl.store(log_totals + own, peak + tl.log(total), own < rows)
    _store_best(values, ids, exists, own, None, chunks, COUNT)


@kernel
def best_columns(
    x: tl.tensor,
    X: tl.constexpr,
    chunks: tl.tensor,
    best: tl.tensor,
    best_ids: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    CHUNKS: tl.constexpr,
    PADDED: tl.constexpr,
    COUNT: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    own, places = own_rows(ROWS)[:, None], tl.arange(0, PADDED * CHUNK)[None, :]
    exists = (own < rows) & (places < CHUNKS * CHUNK)
    columns = tl.load(chunks + own * CHUNKS + places // CHUNK, exists, other=0) * CHUNK + places % CHUNK
    exists &= columns < WIDTH
    _store_best(read(x, X, own, columns, exists), columns, exists, own, best, best_ids, COUNT)


@kernel
def keep_best(
    x: tl.tensor,
    X: tl.constexpr,
    best: tl.tensor,
    best_ids: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    own, columns, exists = own_tile(rows, WIDTH, ROWS)
    places = tl.arange(0, PADDED)[None, None, :]
    listed = (own < rows) & (places < COUNT)
    scores = tl.load(best + own * COUNT + places, listed, other=float("inf"))
    floor = tl.min(scores, 2, keep_dims=True)
    last = tl.max(tl.load(best_ids + own * COUNT + places, listed & (scores == floor), other=0), 2, keep_dims=True)
    values = read(x, X, own, columns, exists)
    kept = (values > floor) | (values == floor) & (columns <= last)
    tl.store(out + own * WIDTH + columns, tl.where(kept, values, float("-inf")), exists)


@inline
def _gumbel(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The noise of csrc/rank.cpp."""
    z = key + (tokens + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    return -tl.log(-tl.log((((z ^ z >> 31) >> 12).to(tl.float64) + 0.5) * 2.0**-52))


@inline
def _float_at(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.int32).to(tl.float32, bitcast=True)


@kernel
def choose(
    best: tl.tensor, best_ids: tl.tensor, rules: tl.tensor, out: tl.tensor, COUNT: tl.constexpr, PADDED: tl.constexpr
) -> None:
    """Samples among a row's best tokens. The grid is (rows,)."""
    row, places = tl.program_id(0), tl.arange(0, PADDED)
    rule = rules + 6 * row + 0 * places  # The interpreter cannot mix a scalar's comparison with a tensor's.
    temperature, top_k, top_p, min_p = _float_at(rule), tl.load(rule + 1), _float_at(rule + 2), _float_at(rule + 3)
    key = (tl.load(rule + 4).to(tl.uint32).to(tl.uint64)) | tl.load(rule + 5).to(tl.uint64) << 32
    values = tl.load(best + row * COUNT + places, places < COUNT, other=float("-inf"))
    tokens = tl.load(best_ids + row * COUNT + places, places < COUNT, other=0)
    ties = (values[None, :] == values[:, None]) & (places[None, :] < places[:, None])
    before = (values[None, :] > values[:, None]) | ties
    ranks = tl.sum(before.to(tl.int32), 1)
    scores = (values - tl.max(values, 0)) / tl.where(temperature > 0, temperature, 1.0)
    weights = tl.where((ranks < top_k) | (top_k <= 0), tl.exp(scores), 0.0)
    covered = tl.sum(tl.where(before, weights[None, :], 0.0), 1)
    kept = (weights > 0) & (weights >= min_p) & ((covered < top_p * tl.sum(weights, 0)) | (top_p >= 1))
    noisy = tl.where(kept & (temperature > 0) | (ranks == 0), scores + _gumbel(key, tokens), float("-inf"))
    winner = tl.min(tl.where(noisy == tl.max(noisy, 0), places, COUNT - 1), 0)
    tl.store(out + row, tl.load(best_ids + row * COUNT + winner).to(tl.int64))
