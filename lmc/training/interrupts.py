"""What breaks into training at a step that no host can foresee: a signal to stop, and a save by the clock."""

from collections.abc import Callable
from time import monotonic

from lmc.parallel import hosts

SLOW_STEP_SECONDS = 2.0  # beside such a step, letting the devices run dry for a moment costs little


class Interrupts:
    """Turns what any one host sees into facts that change on all hosts at the same call of `poll`.

    `stop` returns a signal's number, or 0. Once it is not 0, the answer stays in `signal`.
    """

    def __init__(self, stop: Callable[[], int], save_minutes: float) -> None:
        self.signal = 0
        self.slow = False  # whether steps take too long to queue another before looking for a signal
        self.step_seconds = 0.0  # this host's latest figure, which the loop supplies
        self._stop, self._vote = stop, hosts.Vote()
        self._save_seconds, self._saved_at = 60 * save_minutes, monotonic()
        # A vote names the save that it asks for, so one that is counted after that save asks for nothing.
        self._saves = self._saves_wanted = 0

    def poll(self, wait: bool = False) -> int:
        """Vote, and return `signal`. Among several hosts the result comes a call late, unless this may `wait`."""
        if self.signal:
            return self.signal
        overdue = 0 < self._save_seconds <= monotonic() - self._saved_at
        ballot = self._stop(), self._saves + overdue, self.step_seconds > SLOW_STEP_SECONDS
        self.signal, self._saves_wanted, slow = self._vote(ballot, wait)
        self.slow = bool(slow)
        return self.signal

    @property
    def save_due(self) -> bool:
        return self._saves_wanted > self._saves

    def saved(self) -> None:
        """A save has begun, for whatever reason, so the clock starts again."""
        self._saves += 1
        self._saved_at = monotonic()
