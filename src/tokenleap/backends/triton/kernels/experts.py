"""Routes rows to experts. Choice number row * COUNT + rank is the row's expert of that rank."""

import triton.language as tl

from tokenleap.backends.triton.kernels import kernel
from tokenleap.backends.triton.kernels.matmul import JOB_ROWS, JOB_WORDS
from tokenleap.backends.triton.kernels.rowwise import own_rows, read


@kernel
def route(
    preference: tl.tensor,
    PREFERENCE: tl.constexpr,
    weight: tl.tensor,
    WEIGHT: tl.constexpr,
    scales: tl.tensor,
    choices: tl.tensor,
    factors: tl.tensor,
    rows: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    COUNT: tl.constexpr,
    NORMALISE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Writes each choice's expert and the factor of its output. Of experts that tie, the first is preferred."""
    own, experts = own_rows(ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    exists = (own < rows) & (experts < EXPERTS)
    scores, weights = read(preference, PREFERENCE, own, experts, exists), read(weight, WEIGHT, own, experts, exists)
    scores = tl.where(scores == scores, scores, float("-inf"))
    ranks = tl.where(exists, -1, COUNT)
    for rank in range(COUNT):
        best = tl.max(tl.where(ranks < 0, scores, float("-inf")), 1, keep_dims=True)
        first = tl.min(tl.where((ranks < 0) & (scores == best), experts, PADDED), 1, keep_dims=True)
        ranks = tl.where(experts == first, rank, ranks)
    chosen = exists & (ranks >= 0)
    if NORMALISE:
        weights /= tl.sum(tl.where(chosen, weights, 0.0), 1, keep_dims=True) + 1e-20
    tl.store(choices + own * COUNT + ranks, experts, chosen)
    tl.store(factors + own * COUNT + ranks, weights * tl.load(scales + experts, experts < EXPERTS, other=0.0), chosen)


@kernel
def group(
    choices: tl.tensor,
    jobs: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    PADDED: tl.constexpr,
    COUNT: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """One program sorts the choices into jobs of one expert and up to 16 choices. Padding rows get none."""
    if table is not None:
        rows = tl.minimum(rows, tl.load(table).to(tl.int32))
    experts, lanes = tl.arange(0, PADDED)[None, :], tl.arange(0, AT_ONCE)
    counts = tl.full([PADDED], 0, tl.int32)
    for start in range(0, rows * COUNT, AT_ONCE):
        chosen = tl.load(choices + start + lanes, start + lanes < rows * COUNT, other=-1)
        counts += tl.sum((chosen[:, None] == experts).to(tl.int32), 0)
    num_jobs = (counts + 15) // 16
    tl.store(jobs, tl.sum(num_jobs, 0))
    taken = (tl.cumsum(num_jobs, 0) - num_jobs) * 16
    ends = taken + counts
    for start in range(0, rows * COUNT, AT_ONCE):
        chosen = tl.load(choices + start + lanes, start + lanes < rows * COUNT, other=-1)
        hits = (chosen[:, None] == experts).to(tl.int32)
        seats = tl.sum(hits * (taken[None, :] + tl.cumsum(hits, 0) - 1), 1)
        job, opens = jobs + JOB_WORDS * (seats // 16 + 1), (chosen >= 0) & (seats % 16 == 0)
        tl.store(job + JOB_ROWS + seats % 16, start + lanes, chosen >= 0)
        tl.store(job, chosen, opens)
        tl.store(job + 1, tl.sum(hits * ends[None, :], 1) - seats, opens)
        taken += tl.sum(hits, 0)
