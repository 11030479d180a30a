"""One pass at one shape: fixed launches on fixed memory, so a graph of them is right for every later call."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenleap.backends.gpu.cache_map import CacheMap
from tokenleap.backends.gpu.device import Device
from tokenleap.backends.gpu.launches import Pointer, View, bound, new_buffer, place
from tokenleap.backends.gpu.planning.builder import Builder
from tokenleap.backends.gpu.planning.mixers import Mixers
from tokenleap.backends.gpu.planning.planner import Planner
from tokenleap.backends.gpu.recorder import Recorder
from tokenleap.backends.gpu.stream import Best
from tokenleap.backends.interface import PassFunction

FETCH_WORDS = 3  # an input of floats is its address, its row stride and its rows


class Shape(NamedTuple):
    inputs: tuple[tuple[str, int, int], ...]  # each one's name, rows and width, which is 0 for integers
    cache: CacheMap | None  # if the pass has sequences
    table_words: int  # room for their row table


class Output(NamedTuple):
    tensor: Tensor
    origin: str | None  # the input that has as many rows
    on_host: NDArray[Any] | None
    best: Best | None


class Plan:
    """The host writes a call's integers to `words`: each input's from `starts[name]`, and the row table last."""

    def __init__(self, function: PassFunction, shape: Shape, device: Device) -> None:
        self._device = device
        self.starts, self.table_start = dict[str, int](), 0
        for name, rows, width in shape.inputs:
            self.starts[name] = self.table_start
            self.table_start += ((FETCH_WORDS if width else rows) + 1) // 2 * 2  # Triton compiles for 16-byte alignment
        self._staged = device.staging(self.table_start + shape.table_words, torch.int64)
        self.words, self._words = self._staged.numpy(), new_buffer(len(self._staged), torch.int64)

        recorder, builder = Recorder(), Builder(device)
        self._results = function(recorder, None, **{each[0]: recorder.input(*each) for each in shape.inputs})
        mixers = Mixers(builder, self._words[self.table_start :], shape.cache) if shape.cache else None
        self.trace = recorder.trace
        self.planner = Planner(builder, {name: self._words[start:] for name, start in self.starts.items()}, mixers)
        self.planner.plan_in_order(self.trace)
        # The logits come first, so that the last layer's sum joins the final norm.
        self._shortlist = self.planner.shortlist(self._results["logits"]) if "logits" in self._results else ()
        self._views = {name: self.planner.summed(value) for name, value in self._results.items()}
        self._narrow = {name: builder.dense(view) for name, view in self._views.items() if view.width == 1}
        self.launches = builder.launches
        lasting = [view.memory for view in (*self._shortlist, *self._views.values(), *self._narrow.values())]
        self.size = place(self.launches, [each.buffer for each in (self._words, *lasting) if isinstance(each, Pointer)])

    def bind(self, arena: Tensor) -> None:
        self.arena = arena
        self._copies: list[tuple[Tensor, Tensor]] = []
        self.kernels: list[Callable[[], None]] = [launch.bind(arena) for launch in self.launches]
        self._on_device = self._words.within(arena)[: len(self._staged)]
        self.outputs: Mapping[str, Output] = {name: self._output(name) for name in self._views}

    def upload(self) -> None:
        self._on_device.copy_(self._staged, non_blocking=True)

    def launch(self) -> None:
        self.upload()
        for kernel in self.kernels:
            kernel()
        for on_host, on_device in self._copies:
            on_host.copy_(on_device, non_blocking=True)

    def _output(self, name: str) -> Output:
        value, tensor = self._results[name], self._views[name].parts_within(self.arena)[0]
        on_host = self._download(self._narrow[name]) if name in self._narrow else None
        if on_host is not None and not value.width:
            tensor, on_host = tensor[:, 0], on_host[:, 0]
        best = Best(*map(self._download, self._shortlist)) if name == "logits" else None
        return Output(tensor, value.origin, on_host, best)

    def _download(self, view: View) -> NDArray[Any]:
        on_host = self._device.staging(view.rows * view.width, view.memory.dtype)
        if view.rows:
            self._copies.append((on_host, bound(view.memory, self.arena)[: len(on_host)]))
        return on_host.numpy().reshape(view.rows, view.width)
