"""Finds out whether this processor reads weights faster in one stream or in several, from the passes being run."""

import time
from collections.abc import Callable
from statistics import median

_MAX_ROWS = 2  # Passes of more rows always read one stream, unless the rows are spread over experts.
_PAIRS = 7
_MARGIN = 0.98  # One stream wins a tie.


class StreamChoice:
    """Passes of equally many rows take turns, so that the machine's load weighs on both ways alike.

    The instruction set does not tell: with the same kernels, several streams win on some cores and lose on others.
    Both ways give the same bits.
    """

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.settled = self.several = False
        self._clock = clock
        # For each number of rows, this holds the seconds of a one-stream pass that awaits its pair.
        self._unpaired: dict[int, float] = {}
        self._ratios: list[float] = []

    def trial(self, rows: int, run: Callable[[bool], None]) -> None:
        """Calls `run(several)` once."""
        single = self._unpaired.pop(rows, None)
        started = self._clock()
        run(single is not None)
        seconds = self._clock() - started
        if single is not None:
            self._ratios.append(seconds / single)
            if len(self._ratios) == _PAIRS:
                self.settled, self.several = True, median(self._ratios) < _MARGIN
        elif 0 < rows <= _MAX_ROWS and seconds > 0:
            self._unpaired[rows] = seconds
