"""How matrices lie on a GPU, and how a GGUF file's blocks get there. `kernels/unpack.py` reads this layout.

A matrix is a grid of tiles of 64 outputs by 256 inputs, padded with zeros. A tile holds, in this order:

- Planes of codes. A plane has a 32-bit word for each output and each group of 32 inputs, and each half of the word
  belongs to 16 of those inputs. So 4-bit codes take four planes, and one mask yields two weights.
- Planes of scales, with 16 bits for each output and group.
- For K-quants, a word for each output: two float16 that multiply its scales and its bases.

Within a plane, words are in the order in which a tensor core's threads need them, so no weight moves between threads.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

TILE_OUTPUTS, TILE_INPUTS = 64, 256
PLANE_WORDS = 512


@dataclass(frozen=True)
class Layout:
    """weight = scale * value(code) + base."""

    low: int  # bits of a code
    high: int = 0  # further bits, in planes of their own
    zero: int = 0  # the code whose value is 0
    values: str = "linear"  # or `iq4` or `fp4`, the tables of those formats
    # `half`: a float16. `affine`: another for the base. The others are integers that the output's word multiplies:
    # `bytes` a scale and a base; `halves` a scale, plus 128, for each half; `nibbles` a scale and a base for each half.
    scales: str = "half"

    @property
    def tile_words(self) -> int:
        planes, words = {"none": (0, 0), "half": (1, 0), "affine": (2, 0)}.get(self.scales, (1, TILE_OUTPUTS))
        return (self.low + self.high) * PLANE_WORDS + planes * PLANE_WORDS // 2 + words


class _Parts(NamedTuple):
    """Of blocks [outputs, blocks, bytes]. All are bytes, and begin with those two dimensions."""

    codes: Tensor
    scales: Tensor
    factors: Tensor | None = None


def _shifts(bits: int, device: torch.device) -> Tensor:
    """Where the fields of a byte begin."""
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=device)


def _fields(data: Tensor, bits: int) -> Tensor:
    """[..., n] to [..., 8 / bits, n]: the lowest field of every byte, then the next."""
    return data[..., None, :] >> _shifts(bits, data.device)[:, None] & (1 << bits) - 1


def _runs(data: Tensor, bits: int, run: int) -> Tensor:
    """The fields, for bytes of which each `run` holds its lowest fields first."""
    return _fields(data.unflatten(2, (-1, run)), bits).flatten(2)


def _half_bytes(values: Tensor) -> Tensor:
    return values.half().contiguous().view(torch.uint8)


def _with_negated_base(factors: Tensor) -> Tensor:
    return torch.cat([factors[..., :3], factors[..., 3:] ^ 0x80], 2)


def _legacy(scale_bytes: int, fifth_bits: bool) -> Callable[[Tensor], _Parts]:
    def parts(blocks: Tensor) -> _Parts:
        fifth = _runs(blocks[..., scale_bytes : scale_bytes + 4], 1, 1) << 4 if fifth_bits else 0
        return _Parts(_runs(blocks[..., -16:], 4, 16) | fifth, blocks[..., :scale_bytes])

    return parts


def _mxfp4(blocks: Tensor) -> _Parts:
    return _Parts(_runs(blocks[..., 1:], 4, 16), _half_bytes(torch.exp2(blocks[..., :1].float() - 127)))


def _iq4_xs(blocks: Tensor) -> _Parts:
    numbers = (_runs(blocks[..., 4:8], 4, 1) | _runs(blocks[..., 2:4], 2, 1) << 4).float() - 32
    factor = blocks[..., :2].contiguous().view(torch.float16)
    return _Parts(_runs(blocks[..., 8:], 4, 16), _half_bytes(factor * numbers))


def _q2_k(blocks: Tensor) -> _Parts:
    return _Parts(_runs(blocks[..., 16:80], 2, 32), blocks[..., :16], _with_negated_base(blocks[..., 80:]))


def _q3_k(blocks: Tensor) -> _Parts:
    codes = _runs(blocks[..., 32:96], 2, 32) | _runs(blocks[..., :32], 1, 32) << 2
    scales = _runs(blocks[..., 96:104], 4, 8) | _runs(blocks[..., 104:108], 2, 4) << 4
    return _Parts(codes, scales + 96, functional.pad(blocks[..., 108:], (0, 2)))


def _q4_k_or_q5_k(blocks: Tensor) -> _Parts:
    """The first four scales and bases have a byte each, whose spare bits top up the nibbles of the last four."""
    fifth = _runs(blocks[..., 16:48], 1, 32) << 4 if blocks.shape[2] > 144 else 0
    first = blocks[..., 4:12].unflatten(2, (2, 4))
    numbers = torch.cat([first & 63, _fields(blocks[..., 12:16], 4) | first >> 6 << 4], 3)
    return _Parts(_runs(blocks[..., -128:], 4, 32) | fifth, numbers.mT, _with_negated_base(blocks[..., :4]))


def _q6_k(blocks: Tensor) -> _Parts:
    codes = _runs(blocks[..., :128], 4, 64) | _runs(blocks[..., 128:192], 2, 32) << 4
    return _Parts(codes, blocks[..., 192:208] ^ 0x80, functional.pad(blocks[..., 208:], (0, 2)))


class _Format(NamedTuple):
    layout: Layout
    block_bytes: int
    parts: Callable[[Tensor], _Parts]


FORMATS = {
    "F16": _Format(Layout(16, scales="none"), 2, lambda blocks: _Parts(blocks, blocks[..., :0])),
    "Q8_0": _Format(Layout(8, zero=128), 34, lambda blocks: _Parts(blocks[..., 2:] ^ 0x80, blocks[..., :2])),
    "Q4_0": _Format(Layout(4, zero=8), 18, _legacy(2, False)),
    "Q4_1": _Format(Layout(4, scales="affine"), 20, _legacy(4, False)),
    "Q5_0": _Format(Layout(4, 1, zero=16), 22, _legacy(2, True)),
    "Q5_1": _Format(Layout(4, 1, scales="affine"), 24, _legacy(4, True)),
    "IQ4_NL": _Format(Layout(4, zero=8, values="iq4"), 18, _legacy(2, False)),
    "IQ4_XS": _Format(Layout(4, zero=8, values="iq4"), 136, _iq4_xs),
    "MXFP4": _Format(Layout(4, values="fp4"), 17, _mxfp4),
    "Q2_K": _Format(Layout(2, scales="nibbles"), 84, _q2_k),
    "Q3_K": _Format(Layout(2, 1, zero=4, scales="halves"), 110, _q3_k),
    "Q4_K": _Format(Layout(4, scales="bytes"), 144, _q4_k_or_q5_k),
    "Q5_K": _Format(Layout(4, 1, scales="bytes"), 176, _q4_k_or_q5_k),
    "Q6_K": _Format(Layout(4, 2, zero=32, scales="halves"), 210, _q6_k),
}


def repack(rows: Tensor, format: str, inputs: int, hopper: bool) -> Tensor:
    """A file's rows, bytes [outputs, bytes per row], as the words of their tiles."""
    layout, block_bytes, split = FORMATS[format]
    parts = split(rows.unflatten(1, (-1, block_bytes)))

    def tiled(part: Tensor) -> Tensor:
        """[output tiles, 64, input tiles, bytes]"""
        part = part.flatten(1)
        per_tile, tiles = part.shape[1] * TILE_INPUTS // inputs, -(-inputs // TILE_INPUTS)
        part = functional.pad(part, (0, tiles * per_tile - part.shape[1], 0, -len(part) % TILE_OUTPUTS))
        return part.reshape(-1, TILE_OUTPUTS, tiles, per_tile)

    codes = tiled(parts.codes)
    if layout.low >= 8:
        pieces = [_planes(codes, 2, hopper)]
    else:
        fields = [(codes & (1 << layout.low) - 1, layout.low), (codes >> layout.low, layout.high)]
        pieces = [_planes(_joined(field, bits), 2, hopper) for field, bits in fields if bits]
    if layout.scales != "none":
        pieces.append(_planes(tiled(parts.scales), 1, hopper))
    if parts.factors is not None:
        pieces.append(tiled(parts.factors).unflatten(1, (4, 2, 8)).permute(0, 4, 1, 3, 2, 5).flatten(2))
    return torch.cat(pieces, 2).flatten().view(torch.int32)


def _joined(fields: Tensor, bits: int) -> Tensor:
    return (torch.unflatten(fields, 3, (-1, 8 // bits)) << _shifts(bits, fields.device)).sum(4, dtype=torch.uint8)


def _planes(data: Tensor, halves: int, hopper: bool) -> Tensor:
    """[output tiles, 64, input tiles, 8 groups * halves * planes * 2 bytes] to each tile's planes.

    Output 16 * warp + 8 * upper + quad and group g are at 128 * warp + 16 * quad + 4 * thread + 2 * second + upper,
    where g is 4 * second + thread on Hopper, and 2 * thread + second on the others.
    """
    data = data.reshape(len(data), 4, 2, 8, data.shape[2], *((2, 4) if hopper else (4, 2)), halves, -1, 2)
    return data.permute(0, 4, 8, 1, 3, *((6, 5) if hopper else (5, 6)), 2, 7, 9).flatten(2)
