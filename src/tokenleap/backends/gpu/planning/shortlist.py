"""Launches that find each row's best columns, and sample among them."""

from typing import NamedTuple

import torch
from triton import cdiv, next_power_of_2

from tokenleap.backends.gpu.kernels import sampling
from tokenleap.backends.gpu.launches import View, new_buffer, operand
from tokenleap.backends.gpu.planning.builder import Builder, new_view
from tokenleap.backends.pytorch.sampling import SHORTLIST


class Shortlist(NamedTuple):
    """In the order of the columns."""

    values: View
    ids: View
    log_totals: View  # of the exponentials of the whole row


def shortlist(builder: Builder, x: View, count: int = SHORTLIST) -> Shortlist:
    rows, count, chunks = x.rows, min(count, x.width), cdiv(x.width, sampling.CHUNK.value)
    searched = min(count, chunks)
    peaks, masses, best = new_buffer(rows * chunks), new_buffer(rows * chunks), new_buffer(rows * searched, torch.int32)
    found = Shortlist(new_view(rows, count), new_view(rows, count, dtype=torch.int32), new_view(rows, 1))
    builder.by_rows(sampling.chunk_peaks, rows, cdiv(chunks, 32), *operand(x), peaks, masses, rows, x.width)
    sizes = rows, chunks, next_power_of_2(chunks), searched
    builder.by_rows(sampling.best_chunks, rows, 1, peaks, masses, best, found.log_totals.memory, *sizes, num_warps=8)
    sizes_of_columns = rows, x.width, searched, next_power_of_2(searched), count
    outputs = found.values.memory, found.ids.memory
    builder.by_rows(sampling.best_columns, rows, 1, *operand(x), best, *outputs, *sizes_of_columns, num_warps=8)
    return found


def keep_top(builder: Builder, x: View, count: int) -> View:
    (values, ids, _), out = shortlist(builder, x, count), new_view(x.rows, x.width)
    arguments = *operand(x), values.memory, ids.memory, out.memory, x.rows, x.width, count, next_power_of_2(count)
    builder.by_rows(sampling.keep_best, x.rows, cdiv(x.width, 256), *arguments)
    return out


def choose(builder: Builder, best: Shortlist, rules: View) -> View:
    values, ids, _ = best
    out, sizes = new_view(values.rows, 1, dtype=torch.int64), (values.width, next_power_of_2(values.width))
    builder.launch(sampling.choose, (out.rows,), values.memory, ids.memory, rules.memory, out.memory, *sizes)
    return out
