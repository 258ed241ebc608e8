"""How the processes of a job find each other and agree.

Every process must call the functions here in the same order. With one process they cost nothing.
"""

import itertools
import json
import logging
import os
import socket
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import jax
import numpy as np
from etils import epath
from jax._src.distributed import global_state  # JAX has no public handle on its key-value store
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from lmc.config import HostsConfig
from lmc.errors import RunError, TransientError, UserError

log = logging.getLogger(__name__)

T = TypeVar("T")

PATIENCE_MS = 24 * 3600 * 1000  # a live host may keep the others waiting for hours, say while it tokenises
LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
ERRORS: dict[int, type[Exception]] = {kind.status: kind for kind in (UserError, RunError, TransientError)}
_rounds = itertools.count()


def join(config: HostsConfig) -> None:
    """Connect to the job's other processes, if there are any. Must come before the first use of a device."""
    if not (config.distributed or config.coordinator) or jax.distributed.is_initialized():
        return
    # JAX's own service would swallow SIGTERM, and knows nothing of Ctrl-C. A `Vote` serves both.
    jax.config.update("jax_enable_preemption_service", False)
    private = config.coordinator and config.coordinator.rpartition(":")[0] in LOOPBACK
    if config.coordinator and config.process_id == 0:
        _check_port(config.coordinator)
        log.info("Waiting for all processes to reach %s.", config.coordinator)
    try:
        jax.distributed.initialize(
            config.coordinator,
            config.num_processes,
            config.process_id,
            cluster_detection_method=None if config.distributed else "deactivate",
            coordinator_bind_address=config.coordinator if private else None,
            heartbeat_timeout_seconds=config.heartbeat_seconds,
        )
    except ValueError as error:
        raise UserError(
            f"--distributed found no TPU pod, Slurm job or Open MPI job ({error}) "
            "Elsewhere, give --coordinator HOST:PORT, --num-processes and --process-id."
        ) from None
    except jax.errors.JaxRuntimeError as error:
        raise TransientError(f"The job's processes could not connect: {error}") from None
    if jax.process_count() > 1:
        _check_compile_cache()


def _check_port(coordinator: str) -> None:
    """JAX crashes if its port is taken."""
    host, _, port = coordinator.rpartition(":")
    try:
        socket.create_server(("127.0.0.1" if host in LOOPBACK else "", int(port))).close()
    except OSError as error:
        raise UserError(
            f"Cannot listen at {coordinator}: {os.strerror(error.errno or 0)}. Choose another port."
        ) from None


def _check_compile_cache() -> None:
    """Switch JAX's cache of compiled programs off, unless all hosts see the same folder.

    Only process 0 writes to it. On GPUs the hosts share the tuning of a program, so if some load it and others compile
    it, those wait for a day.
    """
    name = jax.config.values["jax_compilation_cache_dir"]
    probe = gather(f"probe-{uuid.uuid4().hex}")[0]
    file = epath.Path(name) / probe if name else None
    if file and is_leader():
        with suppress(Exception):  # it may lie in a bucket, whose libraries have errors of their own
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            file.write_bytes(b"")
    gather(None)
    seen = False
    with suppress(Exception):
        seen = file is not None and file.exists()
    shared = all(gather(seen))
    if file and is_leader():
        with suppress(Exception):
            file.unlink()
        if not shared:
            log.info("The compile cache is off, since not all hosts see %s. JAX_COMPILATION_CACHE_DIR moves it.", name)
    if not shared:
        jax.config.update("jax_compilation_cache_dir", None)


def is_leader() -> bool:
    """Whether this is the one process that logs and writes the run's small files."""
    return jax.process_index() == 0


def gather(value: T) -> list[T]:
    """Every process's JSON value, in order. It goes through the coordinator, so nothing is compiled."""
    if jax.process_count() == 1:
        return [value]
    client, number = global_state.client, next(_rounds)
    if client is None:  # the hosts of a TPU pod see each other's chips even without `join`
        raise UserError(f"This is one of {jax.process_count()} hosts. Run the command on each, with --distributed.")
    key, me = f"lmc/{number}", f"{jax.process_index():06}"
    client.key_value_set(f"{key}/{me}", json.dumps(value))
    client.wait_at_barrier(key, PATIENCE_MS)
    client.key_value_delete(f"lmc/{number - 1}/{me}")  # all have read the last round by now
    return [json.loads(text) for _, text in sorted(client.key_value_dir_get(key))]


def together(task: Callable[[], T]) -> T:
    """Run `task` on every process and wait for all. If it fails on one, it fails on each, with the same message."""
    try:
        result = task()
    except (UserError, RunError) as error:
        gather([error.status, f"Process {jax.process_index()}: {error}"])
        raise
    failures: list[Any] = gather(None)
    for status, message in filter(None, failures):
        raise ERRORS[status](message)
    return result


def on_leader(task: Callable[[], T]) -> T:
    """Run `task` on the leader alone. All get its JSON result, or its error."""
    results: list[Any] = gather(together(lambda: task() if is_leader() else None))
    return results[0]


def leader_first(task: Callable[[], T]) -> T:
    """Run `task` on the leader and then on the rest, so that they find what it has cached."""
    first = together(lambda: [task()] if is_leader() else [])
    return together(lambda: first[0] if first else task())


class Vote:
    """Each host casts a few integers that are not negative, and all learn the largest of each at the same call."""

    def __init__(self) -> None:
        mesh = Mesh(np.array(jax.devices()), ("voters",))
        self._ballots = NamedSharding(mesh, PartitionSpec("voters"))
        self._count = jax.jit(lambda ballots: ballots.max(0), out_shardings=NamedSharding(mesh, PartitionSpec()))
        self._previous: jax.Array | None = None

    def __call__(self, ballot: Sequence[int], wait: bool) -> list[int]:
        """The devices count, after the work in their queue. Unless it may `wait`, this returns the previous count."""
        if jax.process_count() == 1:
            return list(ballot)
        mine = np.tile(np.array(ballot, np.int32), (jax.local_device_count(), 1))
        current = self._count(jax.make_array_from_process_local_data(self._ballots, mine))
        counted = current if wait else self._previous
        self._previous = current
        return [0] * len(ballot) if counted is None else np.asarray(counted).tolist()
