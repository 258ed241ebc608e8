from types import SimpleNamespace

import jax
import pytest

from lmc.parallel import compiler_flags as flags

KNOWN, OTHER = "xla_cpu_copy_insertion_use_region_analysis", "xla_cpu_enable_fast_min_max"


@pytest.fixture
def on_gpu(monkeypatch):
    """The CPU's compiler answers for the GPU's."""
    accepted = flags._accepted.__wrapped__
    monkeypatch.setattr(flags, "_accepted", lambda _, *pairs: accepted(jax.devices()[0], *pairs))
    monkeypatch.setitem(flags.FLAGS, "gpu", {KNOWN: True, OTHER: True})
    return SimpleNamespace(local_devices=[SimpleNamespace(platform="gpu")])


@pytest.mark.parametrize("variable", flags.USER_VARIABLES)
def test_a_flag_that_the_user_has_set_is_left_alone(on_gpu, monkeypatch, variable):
    assert flags.compiler_flags(on_gpu) == {KNOWN: True, OTHER: True}
    monkeypatch.setenv(variable, f"--{OTHER}=false")
    assert flags.compiler_flags(on_gpu) == {KNOWN: True}


def test_a_flag_that_the_compiler_no_longer_knows_is_left_out(on_gpu):
    flags.FLAGS["gpu"]["xla_gpu_renamed_since"] = 1
    assert flags.compiler_flags(on_gpu) == {KNOWN: True, OTHER: True}


def test_flags_can_be_asked_for_under_a_mesh_of_several_devices(on_gpu):
    with jax.set_mesh(jax.sharding.Mesh(jax.devices(), ("data",))):
        assert flags.compiler_flags(on_gpu) == {KNOWN: True, OTHER: True}
