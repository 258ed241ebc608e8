"""The settings change the whole process, so each test starts one."""

import os
import platform
import subprocess
import sys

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
COMPILES = """
from lmc.cli.process import tune
tune()
import jax
jax.monitoring.register_event_listener(lambda event, **_: print(event))
jax.jit(lambda x: x * 3)(1.0)
"""


def output(program, cache, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "LMC_"))}
    env = inherited | {"XDG_CACHE_HOME": str(cache), "JAX_PLATFORMS": "cpu"} | variables
    return subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True, check=True).stdout


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
def test_freed_memory_stays_in_the_process_unless_refused(tmp_path):
    pages = 2**26 / os.sysconf("SC_PAGE_SIZE")
    assert int(output(PAGES_KEPT, tmp_path)) > 0.9 * pages
    assert int(output(PAGES_KEPT, tmp_path, LMC_MALLOC="default")) < 0.1 * pages


def test_a_second_process_compiles_nothing_even_after_a_failed_write(tmp_path):
    assert "cache_misses" in output(COMPILES, tmp_path)
    for entry in (tmp_path / "lmc/compiled").iterdir():
        entry.write_bytes(b"")
    assert "cache_hits" not in output(COMPILES, tmp_path)
    events = output(COMPILES, tmp_path)
    assert "cache_hits" in events and "cache_misses" not in events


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
