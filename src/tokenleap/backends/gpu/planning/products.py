"""Launches for products with matrices: plain ones, one for each head, and experts."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from tokenleap.backends.gpu.formats import TILE_INPUTS, TILE_OUTPUTS
from tokenleap.backends.gpu.kernels import experts as routing
from tokenleap.backends.gpu.kernels import matmul
from tokenleap.backends.gpu.kernels.unpack import MAGIC
from tokenleap.backends.gpu.launches import Memory, Strides, View, new_buffer, operand
from tokenleap.backends.gpu.planning.builder import Builder, new_view
from tokenleap.backends.gpu.weights import GpuMatrix
from tokenleap.backends.interface import Experts

_ENOUGH_PROGRAMS, _MAX_PARTS = 256, 8
_MAX_JOBS_AT_ONCE = 32
_JOB_WORDS, _JOB_ROWS = matmul.JOB_WORDS.value, matmul.JOB_ROWS.value


def _split_output(rows: int, matrices: Sequence[GpuMatrix], used_at_once: int = 1) -> View:
    """Few output tiles would leave most of a GPU idle, so their inputs are split in parts, which the reader adds."""
    tiles = sum(matrix.output_tiles for matrix in matrices)
    parts = min(cdiv(_ENOUGH_PROGRAMS, tiles * used_at_once), _MAX_PARTS, cdiv(matrices[0].input_tiles, 2))
    width = tiles * TILE_OUTPUTS
    return View(new_buffer(rows * parts * width), rows, width, Strides(parts * width, parts, width * (parts > 1)))


def _options(matrix: GpuMatrix) -> dict[str, int]:
    """How many tiles are in shared memory at once, and a limit on registers, or the assembler would spill some."""
    return {"num_stages": 2 if matrix.layout.low == 16 else 3, "maxnreg": 168}


def embed(builder: Builder, table: GpuMatrix, ids: View) -> View:
    out = new_view(ids.rows, table.input_tiles * TILE_INPUTS)
    arguments = ids.memory, table.words, out.memory, ids.rows, table.outputs, MAGIC, table.layout, builder.device.hopper
    builder.by_rows(matmul.embed, ids.rows, table.input_tiles, *arguments)
    return out.columns(0, table.inputs)


def linear(builder: Builder, x: View, matrices: Sequence[GpuMatrix], biases: Sequence[Tensor | None]) -> list[View]:
    """One launch for matrices that follow each other."""
    first, out = matrices[0], _split_output(x.rows, matrices)
    starts = [
        (matrix.start - first.start) // first.layout.tile_words // first.input_tiles * TILE_OUTPUTS
        for matrix in matrices
    ]
    joined = builder.device.zeros(out.width, torch.float32) if any(bias is not None for bias in biases) else None
    for start, bias in zip(starts, biases, strict=True):
        if joined is not None and bias is not None:
            joined[start : start + len(bias)] = bias
    grid = cdiv(x.rows, 16), out.width // TILE_OUTPUTS, out.strides.parts
    memories = *builder.packed(x), first.words, joined, out.memory
    sizes = x.rows, out.width, first.input_tiles, MAGIC, first.layout, builder.device.hopper
    builder.launch(matmul.matmul, grid, *memories, *sizes, **_options(first))
    return [out.columns(start, start + matrix.outputs) for start, matrix in zip(starts, matrices, strict=True)]


def linear_heads(builder: Builder, x: View, matrices: Sequence[GpuMatrix]) -> View:
    """Each head of each row becomes a row of its own."""
    heads, first = len(matrices), matrices[0]
    jobs = np.zeros((1 + heads * cdiv(x.rows, 16), _JOB_WORDS), np.int32)
    jobs[0, 0] = len(jobs) - 1
    for index, job in enumerate(jobs[1:]):
        own = np.arange(x.rows)[index // heads * 16 :][:16] * heads + index % heads
        job[:2], job[_JOB_ROWS : _JOB_ROWS + len(own)] = (index % heads, len(own)), own
    by_head = View(builder.dense(x).memory, x.rows * heads, first.inputs, Strides(first.inputs))
    out = _grouped(builder, by_head, matrices, builder.device.upload(jobs.reshape(-1), torch.int32), heads)
    return View(builder.dense(out).memory, x.rows, heads * first.outputs, Strides(heads * first.outputs))


def experts(builder: Builder, x: View, own: Experts, preference: View, weight: View, table: Memory | None) -> View:
    """Each choice of an expert becomes a row of its own. A row's choices are parts of the result, in order of rank."""
    total, choices = len(own.matrices), x.rows * own.count
    chosen, factors = new_buffer(choices, torch.int32), new_buffer(choices)
    jobs = new_buffer((1 + total + choices // 16) * _JOB_WORDS, torch.int32)
    padded = next_power_of_2(total)
    scores = *operand(preference), *operand(weight), own.scales
    builder.by_rows(routing.route, x.rows, 1, *scores, chosen, factors, x.rows, total, padded, own.count, own.normalise)
    at_once = max(min(4096 // padded, 128), 2)
    builder.launch(
        routing.group, (min(x.rows, 1),), chosen, jobs, table, x.rows, padded, own.count, at_once, num_warps=8
    )

    gates, ups, downs = zip(*own.matrices, strict=True)
    width = gates[0].outputs
    biases = [None if own.biases is None else own.biases.view(total, -1)[:, part * width :] for part in range(3)]
    gate = _grouped(builder, x, gates, jobs, own.count, own.count, biases[0])
    up = _grouped(builder, x, ups, jobs, own.count, own.count, biases[1])
    hidden = builder.combine(gate, up, new_view(choices, width, packed=True), own.activation, own.limit)
    out = _grouped(builder, hidden, downs, jobs, own.count, 1, biases[2], factors)
    row, parts = own.count * out.strides.row, own.count * out.strides.parts
    return View(out.memory, x.rows, out.width, Strides(row, parts, row // parts))


def _grouped(
    builder: Builder,
    x: View,
    matrices: Sequence[GpuMatrix],
    jobs: Memory,
    used_at_once: int,
    share: int = 1,
    biases: Tensor | None = None,
    factors: Memory | None = None,
) -> View:
    first = matrices[0]
    assert all(later.follows(earlier) for earlier, later in pairwise(matrices)), "a group's matrices differ in format"
    out = _split_output(x.rows * share, [first], used_at_once)
    grid = min(out.rows, _MAX_JOBS_AT_ONCE), first.output_tiles, out.strides.parts
    memories = *builder.packed(x), first.words, biases, out.memory, jobs, factors
    sizes = share, 0 if biases is None else biases.stride(0), first.outputs, first.input_tiles, MAGIC
    builder.launch(
        matmul.grouped_matmul, grid, *memories, *sizes, first.layout, builder.device.hopper, **_options(first)
    )
    return out.columns(0, first.outputs)
