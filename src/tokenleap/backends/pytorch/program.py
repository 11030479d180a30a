"""Runs a pass eagerly, and on CUDA replays the shapes that keep coming back as graphs."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from tokenleap.backends.cache import Segment
from tokenleap.backends.interface import Array, PassFunction
from tokenleap.backends.pytorch.block_store import allocating
from tokenleap.backends.pytorch.context import PassContext, SequenceView, segment_metadata, span_of, storage_of
from tokenleap.backends.pytorch.ops import TorchOps
from tokenleap.errors import first_line
from tokenleap.reporting import log

Outputs: TypeAlias = Mapping[str, Tensor]
# A capture records a function of no arguments. It returns the outputs, and a function that fills them again from the
# same input tensors.
Capture: TypeAlias = Callable[[Callable[[], Outputs]], tuple[Outputs, Callable[[], None]]]

_MAX_GRAPHS = 48
_MAX_GRAPHED_ROWS = 32
_RUNS_BEFORE_CAPTURE = 3
_capturing = threading.Lock()


def cuda_capture(device: torch.device) -> Capture:
    # One program's graphs never run together, so they can share memory. The allocator lets them do so only if they are
    # captured on one stream.
    pool = torch.cuda.graph_pool_handle()
    stream = torch.cuda.Stream(device)

    def capture(function: Callable[[], Outputs]) -> tuple[Outputs, Callable[[], None]]:
        graph = torch.cuda.CUDAGraph()
        with (
            _capturing,
            torch.cuda.device(device),
            torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"),
        ):
            outputs = function()
        return outputs, graph.replay

    return capture


class _Graph(NamedTuple):
    inputs: list[Tensor]
    outputs: Outputs
    replay: Callable[[], None]


class TorchProgram:
    def __init__(
        self,
        function: PassFunction,
        device: torch.device,
        new_capture: Callable[[], Capture | None],
        on_warm_up: Callable[[], None],
    ) -> None:
        self._function = function
        self._device = device
        self._new_capture = new_capture
        self._on_warm_up = on_warm_up
        self._capture = new_capture()
        self._runs: Counter[Hashable] = Counter()
        self.graphs: dict[Hashable, _Graph] = {}  # The least recently used graph comes first.

    def drop_graphs(self) -> None:
        if self.graphs and self._capture:  # A memory pool cannot be used again once its last graph is gone.
            self._capture = self._new_capture()
        self.graphs.clear()
        self._runs.clear()

    @torch.no_grad()
    @allocating()
    def __call__(self, segments: Sequence[Segment], **inputs: list[int] | Array) -> Outputs:
        tensors = [
            torch.tensor(v, dtype=torch.long) if isinstance(v, list) else torch.as_tensor(v) for v in inputs.values()
        ]
        tensors += map(segment_metadata, segments)
        # Block tables are inputs, so one graph serves every sequence whose blocks are in the same stores.
        shapes = [(tuple(storage_of(s).tables), len(s.parents), s.rows, span_of(s)) for s in segments]
        key: tuple[Any, ...] = (*shapes, *(tensor.shape for tensor in tensors))
        non_blocking = self._device.type == "cuda"  # A copy to the device need not wait for the work before it.
        if graph := self.graphs.pop(key, None):
            self.graphs[key] = graph
            for static, tensor in zip(graph.inputs, tensors, strict=True):
                static.copy_(tensor, non_blocking=non_blocking)
            graph.replay()
            # The outputs are new objects, as after an eager pass, since `rank` knows logits by their identity.
            return {name: output[:] for name, output in graph.outputs.items()}

        tensors = [tensor.to(self._device, non_blocking=non_blocking, copy=True) for tensor in tensors]
        frozen = [segment._replace(parents=list(segment.parents)) for segment in segments]

        def run() -> Outputs:
            context = PassContext([SequenceView(*pair) for pair in zip(frozen, tensors[len(inputs) :], strict=True)])
            outputs = self._function(TorchOps(context), context, **dict(zip(inputs, tensors, strict=False)))
            if not context.capturable:
                self._capture = None
            return outputs

        outputs = run()
        if self._capture and len(segments) <= 1 and all(segment.rows <= _MAX_GRAPHED_ROWS for segment in segments):
            self._on_warm_up()  # If this shape keeps coming, it will be a graph, which is far quicker.
            self._runs[key] += 1
            if self._runs[key] == _RUNS_BEFORE_CAPTURE:
                self._try_capture(self._capture, key, run, tensors, outputs)
        return outputs

    def _try_capture(
        self, capture: Capture, key: Hashable, run: Callable[[], Outputs], inputs: list[Tensor], eager: Outputs
    ) -> None:
        """Running a dense pass again only rewrites the same cache slots, so the graph can be checked on this one."""
        try:
            outputs, replay = capture(run)
            replay()
            for name, expected in eager.items():
                torch.testing.assert_close(outputs[name], expected, rtol=0.02, atol=0.02, equal_nan=True)
        except (RuntimeError, AssertionError) as error:
            log.warning("going on without CUDA graphs, which is slower: %s", first_line(error))
            self._capture = None
            run()
            return
        self.graphs[key] = _Graph(inputs, outputs, replay)
        del self._runs[key]
        if len(self.graphs) > _MAX_GRAPHS:
            del self.graphs[next(iter(self.graphs))]
