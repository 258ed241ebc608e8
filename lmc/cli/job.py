"""This process as one of a job's: joining the others, and leaving them when it fails."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from lmc.cli.main import say
from lmc.cli.signals import leave_soon
from lmc.config import HostsConfig
from lmc.errors import RunError, TransientError, UserError, is_out_of_memory

NETWORK_LAYERS = ("Gloo", "NCCL", "coordination service", "CoordinationService")


@contextmanager
def joined_job(config: HostsConfig) -> Iterator[bool]:
    """Join the job, if there is one, and yield whether this process is its leader.

    After a failure JAX would wait at exit for hosts that are gone or stuck, so the process gives them a few seconds,
    or none if the job itself has broken.
    """
    import jax

    from lmc.parallel import hosts

    launched = config.distributed or config.coordinator
    if launched:
        _reserve_standard_output()
    hosts.join(config)
    if jax.process_count() == 1:
        try:
            yield True
        except Exception as error:
            if launched and _broke_the_job(error):  # a launcher restarts a job of one host as it does any other
                raise TransientError(f"The job failed: {error}") from None
            raise
        return
    if not hosts.is_leader():
        logging.getLogger("lmc").setLevel(logging.ERROR)
    try:
        yield hosts.is_leader()
    except BaseException as error:
        if _broke_the_job(error):
            say(f"error: The job failed on process {jax.process_index()}: {error}")
            _leave(TransientError.status)
        leave_soon(_status(error))
        raise


def _broke_the_job(error: BaseException) -> bool:
    """Whether the devices or the network failed. A lost host and a bad set-up look alike: only a restart tells."""
    import jax

    if isinstance(error, UserError | RunError) or is_out_of_memory(error):
        return False
    return isinstance(error, jax.errors.JaxRuntimeError) or any(layer in str(error) for layer in NETWORK_LAYERS)


def _status(error: BaseException) -> int:
    if isinstance(error, UserError | RunError):
        return error.status
    if isinstance(error, SystemExit):
        return int(error.code or 0)
    return 130 if isinstance(error, KeyboardInterrupt) else 1


def _reserve_standard_output() -> None:
    """Gloo and NCCL report on descriptor 1, which would spoil the results. From here on only Python writes there."""
    if sys.__stdout__ and sys.stdout is sys.__stdout__:
        sys.stdout.flush()
        sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)
        os.dup2(2, 1)


def _leave(status: int) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
