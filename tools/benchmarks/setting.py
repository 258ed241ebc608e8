"""What the workloads of one run of the benchmark share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from benchmarks.report import Row, compare
from benchmarks.turns import Clock, Side, alternate
from lmc.errors import RunError

# Each way to run PyTorch: its label, whether it is compiled, and whether it has lmc's allocator setting.
PEERS = {
    "eager": ("PyTorch eager", False, False),
    "eager+malloc": ("PyTorch eager, lmc's allocator", False, True),
    "compile": ("torch.compile", True, False),
    "compile+malloc": ("torch.compile, lmc's allocator", True, True),
}


@dataclass
class Bench:
    """A workload is a function from this to rows of figures."""

    scratch: Path  # an empty folder, removed at the end
    peers: list[str]
    rounds: int
    seconds: float
    data_path: Path | None
    megabytes: int = 1000
    # The rest are for the large workloads.
    gpu: str | None = None  # its name
    reduced: bool = False
    timeout: float | None = None
    failures: list[str] = field(default_factory=list)  # why sides have no row

    def torch_sides(self, run: Callable[..., None]) -> list[Side]:
        """`run(clock, compiled=...)` in each of the ways that were asked for."""
        ways = (PEERS[name] for name in self.peers)
        return [Side(label, partial(run, compiled=compiled), keep) for label, compiled, keep in ways]

    def race(self, *sides: Side) -> list[Row]:
        """Time the sides in turn. lmc's comes first."""
        return compare(alternate(sides, self.rounds, self.seconds), self.peak_flops)

    def one_by_one(self, ours: Side, *others: Side) -> list[Row]:
        """Time each side alone, with all of the device's memory. Only the failure of `ours` costs the other rows."""
        peak_flops = self.peak_flops
        timings = alternate([ours], self.rounds, self.seconds, self.timeout)
        for side in others:
            try:
                timings += alternate([side], self.rounds, self.seconds, self.timeout)
            except RunError as error:
                self.failures.append(str(error))
        return compare(timings, peak_flops)

    @cached_property
    def peak_flops(self) -> float:
        """The best rate of a large matrix product on the sides' devices, in the type that training uses."""
        return max(alternate([Side("matrix products", _multiply, keep_memory=True)], 5, 0.2)[0].rates)


def _multiply(clock: Clock) -> None:
    import jax
    import numpy as np

    size, dtype = (2048, "float32") if jax.default_backend() == "cpu" else (8192, jax.numpy.bfloat16)
    matrix = np.random.default_rng(0).standard_normal((size, size), np.float32).astype(dtype)
    copies = [jax.device_put(matrix, device) for device in jax.local_devices()]
    while True:
        jax.block_until_ready([copy @ copy for copy in copies])
        clock.tick(2 * size**3 * len(copies))
