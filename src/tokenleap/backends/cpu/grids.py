"""Gives the kernels the codebooks of IQ2 and IQ3, in the form that csrc/layouts.h describes."""

from functools import cache

import numpy as np

from tokenleap.backends.cpu import _native


@cache
def load_grid(weight_format: str) -> None:
    """Other formats have none."""
    if weight_format.startswith(("IQ2", "IQ3")):
        from gguf import quants

        kind = getattr(quants, weight_format)
        kind.init_grid()
        codes = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape)).astype(np.uint8)
        entries = codes[:, :4] | codes[:, 4:] << 4 if codes.shape[1] == 8 else codes
        _native.set_grid(weight_format, np.ascontiguousarray(entries).view(np.uint32).reshape(-1))
