"""What a compiled GPU program moves, counted from its HLO: through one device's memory, and between devices."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "ragged-all-to-all", "collective-permute")
# These only name or regroup buffers, or wait for something that was counted where it began.
FREE = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all", "add-dependency")
# These read no more of their first operand than they write, and these write into it in place.
SLICES, UPDATES = ("slice", "dynamic-slice", "gather"), {"dynamic-update-slice": 1, "scatter": 2}
ECHOING = ("all-gather-start", "collective-permute-start", "copy-start")

_COMPUTATION = re.compile(r"(ENTRY )?%([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%([\w.-]+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(, .*)?$")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


class Instruction(NamedTuple):
    name: str
    opcode: str
    arrays: list[tuple[str, tuple[int, ...], int]]  # each result's type, shape and bytes
    operands: list[str]
    attributes: str

    @property
    def size(self) -> int:
        return sum(size for _, _, size in self.arrays)

    def callee(self, key: str = "calls") -> str | None:
        found = re.search(rf"\b{key}=%([\w.-]+)", self.attributes)
        return found[1] if found else None


@dataclass(frozen=True)
class Collective:
    count: int
    bytes: int  # of the larger side of each, summed


@dataclass(frozen=True)
class Traffic:
    """For one device and one run of the program."""

    bytes_moved: int
    collectives: dict[str, Collective]


class Program:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, dict[str, Instruction]] = {}
        self.roots: dict[str, Instruction] = {}
        current = self.entry = ""
        for line in text.splitlines():
            if header := _COMPUTATION.match(line):
                current = header[2]
                self.computations[current] = {}
                self.entry = current if header[1] else self.entry
            elif current and (parts := _INSTRUCTION.match(line)):
                operands = [parts[5]] if parts[4] == "parameter" else re.findall(r"%([\w.-]+)", parts[5])
                # The start of an asynchronous operation lists its operands again, before its results.
                echoes = parts[4].endswith("-start") and (parts[3].startswith("((") or parts[4] in ECHOING)
                arrays = _arrays(parts[3])[len(operands) * echoes :]
                instruction = Instruction(parts[2], parts[4], arrays, operands, parts[6] or "")
                self.computations[current][instruction.name] = instruction
                if parts[1]:
                    self.roots[current] = instruction

    def launches(self, computation: str = "", times: int = 1) -> Iterator[tuple[Instruction, int, int]]:
        """Each kernel or collective, how often it runs, and the bytes that it reads and writes each time.

        A loop of unknown length serves overflow, and counts as making no trip. A branch counts as its last arm.
        """
        scope = self.computations[computation or self.entry]
        for instruction in scope.values():
            opcode, attributes = instruction.opcode, instruction.attributes
            if opcode == "while":
                if trips := re.search(r'"known_trip_count":\{"n":"(\d+)"', attributes):
                    yield from self.launches(instruction.callee("body") or "", times * int(trips[1]))
            elif opcode == "conditional":
                yield from self.launches(re.findall(r"%([\w.-]+)", attributes.partition("metadata")[0])[-1], times)
            elif opcode in ("call", "async-start"):
                yield from self.launches(instruction.callee() or instruction.callee("to_apply") or "", times)
            elif opcode not in FREE and not opcode.endswith(("-done", "partition-id", "replica-id")):
                yield instruction, times, self._moved(instruction, scope)

    def traffic(self) -> Traffic:
        counts: Counter[str] = Counter()
        sizes: Counter[str] = Counter()
        moved = 0
        for instruction, times, size in self.launches():
            moved += times * size
            if (kind := instruction.opcode.removesuffix("-start")) in COLLECTIVES:
                counts[kind] += times
                sizes[kind] += times * max(instruction.size, size - instruction.size)
        return Traffic(moved, {kind: Collective(counts[kind], sizes[kind]) for kind in COLLECTIVES if counts[kind]})

    def _moved(self, instruction: Instruction, scope: dict[str, Instruction]) -> int:
        sizes = [scope[name].size for name in instruction.operands]
        if instruction.opcode in ("fusion", "fusion-start"):
            return self._fused(instruction.callee() or "")
        if instruction.opcode in SLICES:
            return 2 * instruction.size
        if instruction.opcode in UPDATES:
            return 2 * sizes[UPDATES[instruction.opcode]]
        if instruction.opcode == "custom-call":  # a library's workspace is its last result, and is mostly untouched
            return sum(sizes) + sum(size for kind, _, size in instruction.arrays if kind not in ("s8", "u8"))
        if instruction.opcode.startswith("ragged-all-to-all"):  # its second operand is its result
            return sizes[0] + instruction.size
        return sum(sizes) + instruction.size

    def _fused(self, computation: str) -> int:
        """A fusion reads each operand once, or the parts that it slices; and writes its results, or their updates."""
        scope, root = self.computations[computation], self.roots[computation]

        def read(source: Instruction) -> int:
            total = 0
            for user in (user for user in scope.values() if source.name in user.operands):
                if user.opcode in ("bitcast", "convert") and user is not root:
                    total += read(user) * source.size // max(user.size, 1)
                elif user.opcode in SLICES and user.operands[0] == source.name:
                    total += user.size
                elif not (user.opcode in UPDATES and user.operands[0] == source.name):
                    return source.size
            return min(total, source.size)

        def written(result: Instruction) -> int:
            if result.opcode in ("tuple", "bitcast"):
                return sum(written(scope[name]) for name in result.operands)
            return scope[result.operands[UPDATES[result.opcode]]].size if result.opcode in UPDATES else result.size

        return written(root) + sum(read(source) for source in scope.values() if source.opcode == "parameter")


def _arrays(text: str) -> list[tuple[str, tuple[int, ...], int]]:
    arrays = []
    for kind, bits, dimensions in _ARRAY.findall(text):
        shape = tuple(int(size) for size in dimensions.split(",") if size)
        arrays.append((kind, shape, math.prod(shape) * int(bits or 8) // 8))
    return arrays
