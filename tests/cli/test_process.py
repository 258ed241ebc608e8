"""The settings change the whole process, so each test starts one."""

import os
import platform
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from lmc.cli import process

PAGES_KEPT = """
from lmc.cli.process import tune
tune()
resident = lambda: int(open("/proc/self/statm").read().split()[1])
before, block = resident(), b"x" * 2**26
del block
print(resident() - before)
"""
RUNS_AT_ONCE = """
from lmc.cli.process import tune
tune()
import jax, numpy
from lmc.config import MeshConfig
from lmc.parallel.mesh import build_mesh, to_devices
rows = to_devices(numpy.ones((2048, 2048), "float32")[:, 1:], build_mesh(MeshConfig()))
print(rows.is_ready(), jax.jit(lambda x: x @ x.T)(rows).is_ready())
"""
COMPILES = """
from lmc.cli.process import tune
tune()
import jax
jax.monitoring.register_event_listener(lambda event, **_: print(event))
jax.jit(lambda x: x * 3)(1.0)
"""
JOINS = """
import os
from lmc.cli.process import tune
tune()
from lmc.config import HostsConfig
from lmc.parallel import hosts
hosts.join(HostsConfig(coordinator=os.environ["PEER"], num_processes=2, process_id=os.environ["ID"]))
import jax
jax.jit(lambda x: x * 3)(1.0)
"""


def output(program, cache, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "LMC_", "XLA_"))}
    env = inherited | {"XDG_CACHE_HOME": str(cache), "JAX_PLATFORMS": "cpu"} | variables
    return subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True, check=True).stdout


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
def test_freed_memory_stays_in_the_process_unless_refused(tmp_path):
    pages = 2**26 / os.sysconf("SC_PAGE_SIZE")
    assert int(output(PAGES_KEPT, tmp_path)) > 0.9 * pages
    assert int(output(PAGES_KEPT, tmp_path, LMC_MALLOC="default")) < 0.1 * pages


@pytest.mark.slow
def test_a_cpu_runs_programs_in_the_thread_whose_heap_keeps_its_pages(tmp_path):
    assert output(RUNS_AT_ONCE, tmp_path).split() == ["True", "True"]


@pytest.mark.slow
@pytest.mark.parametrize("size", [0, 200])
def test_a_second_process_compiles_nothing_even_after_a_failed_write(tmp_path, size):
    assert "cache_misses" in output(COMPILES, tmp_path)
    for entry in (tmp_path / "lmc/compiled").iterdir():
        entry.write_bytes(entry.read_bytes()[:size])
    assert "cache_hits" not in output(COMPILES, tmp_path)
    events = output(COMPILES, tmp_path)
    assert "cache_hits" in events and "cache_misses" not in events


@pytest.mark.slow
@pytest.mark.parametrize(("homes", "kept"), [(["a", "a"], True), (["a", "b"], False)])
def test_a_job_keeps_the_cache_only_if_all_its_hosts_see_one_folder(tmp_path, homes, kept):
    with socket.create_server(("127.0.0.1", 0)) as free:
        peer = f"127.0.0.1:{free.getsockname()[1]}"
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda number: output(JOINS, tmp_path / homes[number], PEER=peer, ID=str(number)), (0, 1)))
    assert [file.name.endswith("-cache") for file in tmp_path.glob("*/lmc/compiled/*")] == [True] * kept


@pytest.mark.parametrize(
    ("variables", "fraction"),
    [({}, "0.9"), ({"XLA_PYTHON_CLIENT_MEM_FRACTION": ".5"}, "0.5"), ({"XLA_CLIENT_MEM_FRACTION": ".6"}, "0.6")],
)
def test_a_gpu_s_backend_gets_nine_tenths_of_its_memory_or_the_user_s_share(tmp_path, variables, fraction):
    program = """
from lmc.cli.process import tune
tune()
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options as options
print(options()["memory_fraction"])
"""
    assert output(program, tmp_path, **variables).strip() == fraction


@pytest.fixture
def environment(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path)})
    return os.environ


def test_the_cache_keeps_the_programs_used_last(environment, monkeypatch, tmp_path):
    monkeypatch.setattr(process, "CACHE_BYTES", 25)
    (folder := tmp_path / "lmc/compiled").mkdir(parents=True)
    for name, used, written in (("old", 1, 1), ("new", 3, 3), ("reused", 4, 0)):
        (folder / f"{name}-cache").write_bytes(b"x" * 10)
        os.utime(folder / f"{name}-cache", (used, written))
    process.cache_compilations()
    assert sorted(path.name for path in folder.iterdir()) == ["new-cache", "reused-cache"]


def test_a_cache_that_cannot_be_made_is_done_without(environment, tmp_path):
    (tmp_path / "lmc").touch()
    process.cache_compilations()
    assert "JAX_COMPILATION_CACHE_DIR" not in environment


def test_the_users_own_cache_wins(environment, tmp_path):
    environment["JAX_COMPILATION_CACHE_DIR"] = "elsewhere"
    process.cache_compilations()
    assert environment["JAX_COMPILATION_CACHE_DIR"] == "elsewhere" and not list(tmp_path.iterdir())
