"""Averages of the step's metrics, and the speed of the run, since the last line of metrics."""

import time
from typing import Any

import jax
import numpy as np

from lmc.objectives import Metrics, mean

MAX_LISTED_EXPERTS = 256  # in all layers together; a list of 26 x 64 loads makes a line of 38 KB


class Meter:
    """Sums are kept on the host in float64. A checkpoint stores them, so a restart does not change a line's average."""

    def __init__(self, sums: dict[str, Any] | None = None) -> None:
        self._sums = {name: (np.array(total), count) for name, (total, count) in (sums or {}).items()}
        self.bad_steps = 0
        self._clock: float | None = None  # None until a step has finished, since the first also compiles
        self._seconds = self._waited = 0.0
        self._timed_steps = 0

    def add(self, metrics: Metrics, waited: float) -> None:
        """Wait for a step to finish and count it. It spent `waited` seconds waiting for its data."""
        values = jax.device_get(metrics)
        self.bad_steps = int(values.pop("bad_steps")[0])
        for name, (total, count) in values.items():
            before = self._sums.get(name, (0.0, 0.0))
            self._sums[name] = (before[0] + total.astype(np.float64), before[1] + float(count))
        now = time.perf_counter()
        if self._clock is not None:
            self._seconds += now - self._clock
            self._waited += waited
            self._timed_steps += 1
        self._clock = now

    def skip_pause(self) -> None:
        """The time since the last step went on evaluating or saving, and is not counted."""
        self._clock = self._clock and time.perf_counter()

    @property
    def step_seconds(self) -> float | None:
        return self._seconds / self._timed_steps if self._timed_steps else None

    @property
    def data_wait(self) -> float | None:
        return min(1.0, self._waited / self._seconds) if self._timed_steps else None

    def loss(self) -> float:
        return mean(*self._sums["loss"])

    def take(self) -> dict[str, Any]:
        """The averages, as floats and lists, with `skipped` as a count. The next ones start from nothing."""
        values = {name: mean(*pair) for name, pair in self._sums.items()}
        values["skipped"] = int(self._sums["skipped"][0])
        loads = {name: load for name, load in values.items() if name.startswith("expert_load/")}
        if sum(map(len, loads.values())) > MAX_LISTED_EXPERTS:
            values = {name: value for name, value in values.items() if name not in loads}
        if loads:
            relative = np.concatenate([np.array(load) * len(load) for load in loads.values()])  # 1 is an even share
            values |= {"expert_load_max": float(relative.max()), "expert_load_min": float(relative.min())}
            values["experts_unused"] = int((relative == 0).sum())
        self._sums, self._seconds, self._waited, self._timed_steps = {}, 0.0, 0.0, 0
        return values

    def sums(self) -> dict[str, Any]:
        return {name: (total.tolist(), count) for name, (total, count) in self._sums.items()}
