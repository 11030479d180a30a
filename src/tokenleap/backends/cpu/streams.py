"""Finds out whether this processor reads weights faster in one stream or in several, from the passes being run."""

import time
from collections.abc import Callable

# With more rows, the two ways differ by less than a busy machine's noise. That is not so for kernels that take
# _TWIN_ROWS in streams, since those share their broadcasts. There, few drafted passes would be short enough to count.
_MOST_ROWS, _TWIN_ROWS = 4, 8
_LEAD = 5  # A way wins once it has won this many more pairs than the other, or else by the count after _MOST_PAIRS.
_MOST_PAIRS = 31
_MARGIN = 0.99  # One stream wins a tie.


class StreamChoice:
    """Passes of equally many rows take turns, so that the machine's load weighs on both ways alike.

    The instruction set does not tell: with the same kernels, several streams win on some cores and lose on others.
    Both ways give the same bits. The kernels can read in streams for up to `stream_rows` rows.
    """

    def __init__(self, stream_rows: int, clock: Callable[[], float] = time.perf_counter) -> None:
        self.settled = self.several = False
        self._most_rows = stream_rows if stream_rows >= _TWIN_ROWS else min(stream_rows, _MOST_ROWS)
        self._clock = clock
        # For each number of rows, this holds the seconds of a one-stream pass that awaits its pair.
        self._unpaired: dict[int, float] = {}
        self._pairs = self._lead = 0

    def trial(self, rows: int, run: Callable[[bool], None]) -> None:
        """Calls `run(several)` once. A pass of too many rows to tell anything goes the way that leads."""
        if not 0 < rows <= self._most_rows:
            return run(self.several)
        single = self._unpaired.pop(rows, None)
        started = self._clock()
        run(single is not None)
        seconds = self._clock() - started
        if single is None:
            self._unpaired[rows] = seconds
        else:
            self._pairs += 1
            self._lead += 1 if seconds < _MARGIN * single else -1
            self.settled, self.several = abs(self._lead) == _LEAD or self._pairs == _MOST_PAIRS, self._lead > 0
        return None
