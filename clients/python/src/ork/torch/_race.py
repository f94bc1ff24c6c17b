"""Choosing between the daemon and PyTorch by timing both on the model's own calls.

A round trip costs more than a small product, and on a CPU that PyTorch has good kernels for, the
daemon may lose at any size. No table could say where, since it depends on the board, on PyTorch's
build and on the daemon's other clients. So the two take turns, and the winner takes the rest.
"""

from __future__ import annotations

from statistics import median

# The daemon's first calls of each layer are untimed: an accelerator is still copying the weight.
WARM_UP_CALLS = 8
TIMED_CALLS = 5
# The timing flatters the daemon. PyTorch's few calls find cold caches, and the operations after a
# call to the daemon pay for waking PyTorch's threads. So it must be this many times as fast.
MARGIN = 1.25
# The loser is timed again when that costs no more than this share of the time since its last turn.
LOSERS_SHARE = 0.01


class Race:
    """Chooses for products of about one size. Threads may miscount, which only moves a turn."""

    def __init__(self, layers: int) -> None:
        self._untimed_calls = WARM_UP_CALLS * layers
        self._daemon_is_ahead = True
        self._seconds: dict[bool, list[float]] = {True: [], False: []}

    def next_turn(self) -> tuple[bool, bool]:
        """Whether the daemon takes the next call, and whether that is to be timed."""
        if self._untimed_calls > 0:
            self._untimed_calls -= 1
            return self._daemon_is_ahead, False
        return len(self._seconds[True]) < TIMED_CALLS, True

    def record(self, on_daemon: bool, seconds_per_row: float) -> None:
        seconds = self._seconds
        seconds[on_daemon].append(seconds_per_row)
        if min(map(len, seconds.values())) >= TIMED_CALLS:
            daemon, torch = median(seconds[True]), median(seconds[False])
            self._daemon_is_ahead = daemon * MARGIN <= torch
            lead = max(daemon, torch) / min(daemon, torch)
            self._untimed_calls = round(TIMED_CALLS * lead / LOSERS_SHARE)
            self._seconds = {True: [], False: []}


class Races:
    """The races that the layers of one shape share: one for each power of two of rows."""

    def __init__(self) -> None:
        self.layers = 0
        self._races: dict[int, Race] = {}

    def of(self, rows: int) -> Race:
        size = rows.bit_length()
        return self._races.get(size) or self._races.setdefault(size, Race(self.layers))
