"""Checking kernels against the plain form on the devices, and timing them. Every host takes part, and all agree."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lmc.ops.kernel_cases import Case
from lmc.ops.precision import full_precision
from lmc.parallel import hosts
from lmc.parallel.compiler_flags import compiler_flags

# Of the relative error in a result or a gradient. Sixteen bits hold two or three digits, whereas a wrong mask, scale or
# expert is off by tens of percent.
TOLERANCES = {"float32": 1e-4, "bfloat16": 0.03, "float16": 0.03}
# The time is the best of ROUNDS rounds, each of CALLS calls queued back to back, as a step's layers are.
ROUNDS, CALLS = 3, 3
UNCHECKED = "the plain form failed, so nothing was checked"


class Trial(NamedTuple):
    op: str
    name: str
    error: float | None = None  # the largest among the result and the gradients; None if it did not run
    seconds: float | None = None  # for one pass through all the layers that use it
    problem: str | None = None  # why it cannot be used
    chosen: bool = False


class _Failed(Exception):
    """On this host or on another."""


def try_kernels(op: str, names: Sequence[str], cases: Sequence[Case], dtype: str, training: bool) -> list[Trial]:
    """One trial for each name. Call it under the mesh."""
    errors, seconds, problems = dict.fromkeys(names, 0.0), dict.fromkeys(names, 0.0), dict[str, str]()
    # The step's flags decide what library multiplies, and so which kernel is fastest.
    flags = compiler_flags(jax.sharding.get_mesh()) if training else None

    def compiled(case: Case, name: str, *arguments: Any) -> jax.stages.Compiled:
        """No host may start a program that another could not compile, or it would wait for ever."""
        function = jax.jit(partial(_outcome, case, name, dtype, training))
        return _everywhere(lambda: function.lower(*arguments).compile(flags))

    for case in cases:
        try:
            inputs, patterns = _everywhere(partial(_arguments, case))
            reference = compiled(case, "reference", inputs, patterns[0])
            wanted = [_everywhere(partial(reference, inputs, pattern)) for pattern in patterns]
        except _Failed as failure:
            not_wrong = [name for name in names if errors[name] <= TOLERANCES[dtype]]
            problems = dict.fromkeys(not_wrong, f"{UNCHECKED} ({failure})") | problems
            break
        for name in [name for name in names if name not in problems]:
            try:
                program = compiled(case, name, inputs, patterns[0])
                error, taken = _everywhere(partial(_run, program, inputs, patterns, wanted))
            except _Failed as failure:
                problems[name] = f"it failed on a test input ({failure})"
                continue
            errors[name] = max(errors[name], error)
            seconds[name] += case.layers * max(hosts.gather(taken))
        del inputs, wanted

    def trial(name: str) -> Trial:
        if name in problems:
            return Trial(op, name, problem=problems[name])
        if not math.isfinite(errors[name]):
            return Trial(op, name, None, seconds[name], "it gives numbers that are not finite on a test input")
        wrong = f"it differs from the plain form by {errors[name]:.2%} on a test input"
        return Trial(op, name, errors[name], seconds[name], wrong if errors[name] > TOLERANCES[dtype] else None)

    return [trial(name) for name in names]


def summary(failure: Exception) -> str:
    first_line = str(failure).strip().partition("\n")[0]
    return f"{type(failure).__name__}: {first_line[:200]}"


def _everywhere(task: Callable[[], Any]) -> Any:
    result, problem = None, None
    try:
        result = jax.block_until_ready(task())
    except Exception as failure:  # Drivers and compilers raise errors of every type.
        problem = summary(failure)
    if problems := list(filter(None, hosts.gather(problem))):
        raise _Failed(problems[0])
    return result


def _outcome(case: Case, name: str, dtype: str, training: bool, inputs: Any, pattern: jax.Array) -> Any:
    """The result, and in training the gradients that an arbitrary gradient of the result gives."""
    if name == "reference":
        inputs = jax.tree.map(lambda x: x.astype(jnp.float32), inputs)
    with full_precision(dtype):
        if not training:
            return case.call(name, inputs, pattern)
        y, pull_back = jax.vjp(lambda inputs: case.call(name, inputs, pattern), inputs)
        # Made from whole numbers, so that it is the same in every type and however the compiler orders the sum.
        phases = sum((3 + 2 * axis) * jax.lax.broadcasted_iota(jnp.int32, y.shape, axis) for axis in range(y.ndim))
        return y, pull_back(jnp.asarray((phases % 17 - 8) / 8, y.dtype))


def _arguments(case: Case) -> tuple[Any, Sequence[jax.Array]]:
    """Every host has made the patterns alike, and each device gets them whole."""
    whole = jax.NamedSharding(jax.sharding.get_mesh(), jax.P())
    patterns = [jax.make_array_from_callback(x.shape, whole, x.__getitem__) for x in (case.usual, case.hard)]
    return jax.jit(case.inputs)(), patterns


def _run(program: Any, inputs: Any, patterns: Sequence[jax.Array], wanted: Sequence[Any]) -> tuple[float, float]:
    """The largest error, which is infinite for NaN, and the seconds that a call takes on the first pattern."""
    errors = [float(_error(program(inputs, pattern), right)) for pattern, right in zip(patterns, wanted, strict=True)]
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        jax.block_until_ready([program(inputs, patterns[0]) for _ in range(CALLS)])
        times.append((time.perf_counter() - start) / CALLS)
    return math.inf if np.isnan(errors).any() else max(errors), min(times)


@jax.jit
def _error(found: Any, wanted: Any) -> jax.Array:
    def relative(found: jax.Array, wanted: jax.Array) -> jax.Array:
        squares = jnp.sum(jnp.square(found.astype(jnp.float32) - wanted)), jnp.sum(jnp.square(wanted))
        return jnp.sqrt(squares[0] / (squares[1] + 1e-6))

    return jnp.max(jnp.stack(jax.tree.leaves(jax.tree.map(relative, found, wanted))))
