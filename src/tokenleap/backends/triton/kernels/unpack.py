"""Turns the tiles of `gpu/formats.py` into float16 weights. A *pair* is two float16 in one 32-bit integer."""

import numpy as np
import triton
import triton.language as tl

from tokenleap.backends.triton.kernels import INTERPRETED, inline

# This is a pair of 1024.0, whose lowest ten bits count in ones: or-ing in a code converts it. Kernels take it as an
# argument, since an instruction has room for only one constant, and the mask is another.
MAGIC = 0x64006400


@triton.constexpr_function
def _twice(value: float) -> int:
    bits = int(np.float16(value).view(np.int16))
    return bits << 16 | bits & 0xFFFF


def _interpreted_fma(a: tl.tensor, b: tl.tensor | int, c: tl.tensor | int) -> tl.tensor:
    words = (np.array([x], np.int32) if isinstance(x, int) else x.handle.data for x in (a, b, c))
    x, y, z = (np.ascontiguousarray(np.broadcast_to(w, a.handle.data.shape)).view(np.float16) for w in words)
    exact = x.astype(np.float64) * y + z
    return tl.tensor(type(a.handle)(exact.astype(np.float16).view(np.int32), a.handle.dtype), a.type)


def _compiled_fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.int32, True, 1)


# This computes a * b + c on pairs, rounded once. The interpreter runs no assembly.
_fma = _interpreted_fma if INTERPRETED else triton.jit(_compiled_fma)


@inline
def halves(pairs: tl.tensor) -> tl.tensor:
    """Float16, with a further dimension of 2."""
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.float16, bitcast=True)


@inline
def load_tile(tile: tl.tensor, words: tl.tensor, magic: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """The given words of each plane of codes, and a pair of scales and one of bases for each word."""
    planes: tl.tuple = ()
    for plane in tl.static_range(LAYOUT.low + LAYOUT.high):
        planes += (tl.load(tile + plane * 512 + words),)
    after = tile + (LAYOUT.low + LAYOUT.high) * 512
    shorts = after.to(tl.pointer_type(tl.uint16)) + words
    scale, base = 0, 0
    if LAYOUT.scales != "none":
        numbers = tl.load(shorts).to(tl.int32)
        if LAYOUT.scales == "half":
            scale = numbers * 0x10001
        elif LAYOUT.scales == "affine":
            scale, base = numbers * 0x10001, tl.load(shorts + 512).to(tl.int32) * 0x10001
        else:
            factors = tl.load(after + 256 + words // 16 * 2 + words % 2)
            scale, base = _scaled_numbers(numbers, factors, magic, LAYOUT)
    return planes, scale, base


@inline
def _scaled_numbers(numbers: tl.tensor, factors: tl.tensor, magic: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    if LAYOUT.scales == "bytes":
        scale, base = (numbers & 255) * 0x10001, (numbers >> 8) * 0x10001
    else:
        scale = numbers >> 8 << 16 | numbers & 255
        if LAYOUT.scales == "nibbles":
            scale, base = scale & 0xF000F, scale >> 4 & 0xF000F
    if LAYOUT.scales == "halves":
        scale, base = _fma(scale | magic, _twice(1), _twice(-1152)), 0
    else:
        scale = _fma(scale | magic, _twice(1), _twice(-1024))
        base = _fma(_fma(base | magic, _twice(1), _twice(-1024)), (factors >> 16 & 0xFFFF) * 0x10001, 0)
    return _fma(scale, (factors & 0xFFFF) * 0x10001, 0), base


@inline
def weight_pairs(loaded: tl.tensor, magic: tl.tensor, STEP: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """From what `load_tile` gave, the weights of the inputs `STEP` and `STEP + 16` of each word's group."""
    planes, scale, base = loaded
    pairs = planes[STEP * LAYOUT.low // 16]
    if LAYOUT.values == "fp4":  # Sign, exponent and mantissa go where float16 has them.
        pairs = pairs >> STEP % 4 * 4
        pairs = _fma(_fma((pairs & 0x70007) << 9 | (pairs & 0x80008) << 12, _twice(2**14), 0), scale, base)
    elif LAYOUT.low < 16:
        pairs = _fma(_code_values(planes, magic, STEP, LAYOUT), scale, base)
    return pairs


@inline
def _code_values(planes: tl.tensor, magic: tl.tensor, STEP: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """A code stays where it is in its byte, and the conversion divides by that power of two."""
    BIT: tl.constexpr = STEP * LAYOUT.low % 8
    pairs = planes[STEP * LAYOUT.low // 16] >> STEP * LAYOUT.low % 16 - BIT
    pairs = pairs & ((1 << LAYOUT.low) - 1 << BIT) * 0x10001 | magic
    if LAYOUT.high > 0:
        DOWN: tl.constexpr = STEP * LAYOUT.high % 16 - LAYOUT.low - BIT
        high = planes[LAYOUT.low + STEP * LAYOUT.high // 16]
        high = high >> DOWN if DOWN >= 0 else high << -DOWN
        pairs |= high & ((1 << LAYOUT.high) - 1 << LAYOUT.low + BIT) * 0x10001
    if LAYOUT.values == "iq4":
        # The table's 16 values are this quartic in (code - 8) / 8, rounded to whole numbers by adding 1536.
        x = _fma(pairs, _twice(0.125 / (1 << BIT)), _twice(-128 / (1 << BIT) - 1))
        pairs = _fma(x, _twice(6.49609375), _twice(41.90625))
        pairs = _fma(_fma(pairs, x, _twice(-1.076171875)), x, _twice(91.5))
        pairs = _fma(_fma(pairs, x, _twice(1.4326171875)), _twice(1), _twice(1536))
        pairs = _fma(pairs, _twice(1), _twice(-1536))
    else:
        pairs = _fma(pairs, _twice(1 / (1 << BIT)), _twice(-1024 / (1 << BIT) - LAYOUT.zero))
    return pairs
