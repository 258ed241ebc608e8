"""The device mesh, the table of logical axes, and hosts."""

import os

import jax

# JAX reads no variable for this flag, and the command line sets it before it may import JAX.
if os.environ.get("JAX_CPU_ENABLE_ASYNC_DISPATCH") == "false":
    jax.config.update("jax_cpu_enable_async_dispatch", False)
