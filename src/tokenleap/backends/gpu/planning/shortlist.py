"""Launches that find each row's best columns, and sample among them."""

from tokenleap.backends.gpu.buffers import INT32, INT64, Best, View, ceil_div
from tokenleap.backends.gpu.launches import CHUNK, BestChunks, BestColumns, ChooseTokens, ChunkPeaks, KeepBest
from tokenleap.backends.gpu.planning.builder import Builder, new_view
from tokenleap.backends.interface import SHORTLIST


def shortlist(builder: Builder, x: View, count: int = SHORTLIST) -> Best[View]:
    rows, count, chunks = x.rows, min(count, x.width), ceil_div(x.width, CHUNK)
    peaks, masses = new_view(rows, chunks), new_view(rows, chunks)
    searched = new_view(rows, min(count, chunks), dtype=INT32)
    best = Best(new_view(rows, count), new_view(rows, count, dtype=INT32), new_view(rows, 1))
    builder.add(ChunkPeaks(rows, x, peaks, masses))
    builder.add(BestChunks(rows, peaks, masses, searched, best.log_totals))
    builder.add(BestColumns(rows, x, searched, best.values, best.ids))
    return best


def keep_top(builder: Builder, x: View, count: int) -> View:
    builder.add(KeepBest(x.rows, x, shortlist(builder, x, count), out := new_view(x.rows, x.width)))
    return out


def choose(builder: Builder, best: Best[View], rules: View) -> View:
    out = new_view(best.values.rows, 1, dtype=INT64)
    builder.add(ChooseTokens(out.rows, best, rules, out))
    return out
