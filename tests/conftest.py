"""Eight simulated devices, caches that stay out of the user's home, and the real data sets."""

import os
import tempfile
from pathlib import Path

import pytest

# Compiling is most of the suite's time, so it skips LLVM's optimisations, and is kept for subprocesses and reruns.
SCRATCH = Path(__file__).parent.parent / ".pytest_cache"
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(SCRATCH / "compiled"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true")
os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "huggingface"))
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_DISABLE_TELEMETRY="1")

import jax  # noqa: E402

from tests.bucket import gs, s3  # noqa: E402, F401
from tests.hub import hub  # noqa: E402, F401
from tests.runs import children, command, tiny_run, tiny_text, train_tiny  # noqa: E402, F401

jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(scope="session", autouse=True)
def private_cache():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", folder)
        yield


@pytest.fixture(scope="session", autouse=True)
def queued_steps():
    """The loop queues a step ahead, as on an accelerator: that is the path on which work is the easier to lose."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lmc.training.loop.is_one_cpu", lambda mesh: False)
        yield


@pytest.fixture(scope="session")
def real_data():
    """The folder that holds shakespeare/, wikitext-mini/ and the other published data sets."""
    if not os.environ.get("LMC_TEST_DATA"):
        pytest.skip("LMC_TEST_DATA does not name a folder of real data")
    return Path(os.environ["LMC_TEST_DATA"])


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
