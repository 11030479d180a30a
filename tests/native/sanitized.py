"""A pytest plugin that swaps in the sanitized native module, and memory whose ends the sanitizer can see."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import numpy as np

NAME = "tokenleap.backends.cpu._native"
(LIBRARY,) = (Path(__file__).parents[2] / "build/sanitize").glob("_native*.so")

assert NAME not in sys.modules
sys.modules[NAME] = module_from_spec(spec := spec_from_file_location(NAME, LIBRARY))
spec.loader.exec_module(sys.modules[NAME])


def pytest_configure():
    from tokenleap.backends.cpu import packed_cache, storage, weights

    storage.allocate = weights.allocate = lambda num_bytes: np.zeros(num_bytes, np.uint8)
    packed_cache.allocate = weights.allocate
