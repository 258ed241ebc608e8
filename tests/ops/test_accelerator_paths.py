"""What the ops do in plain XLA on an accelerator, and not on a CPU, gives the same gradients."""

import jax
import numpy as np
import pytest

from lmc.ops import cpu, embedding, experts, local_attention, loss, precision
from lmc.parallel.mesh import to_devices
from tests.parallel.layouts import placed, trainer_on
from tests.support import MLA, MOE, assert_close, random_batch


def leave_the_cpu(patch):
    for module in (embedding, experts, cpu, local_attention, loss, precision):
        patch.setattr(module, "on_cpu", lambda: False)
    patch.setattr(loss, "CHUNK_LOGITS", 1)
    patch.setattr(loss, "MIN_ACCELERATOR_CHUNK", 24)


def traced(layout):
    trainer = trainer_on(layout, MOE, MLA, {"model.layers": 1, "model.head_bias": True, "model.tie_embeddings": False})
    state, batch = trainer.initial_state(placed(trainer)), to_devices(random_batch(), trainer.mesh)
    with jax.set_mesh(trainer.mesh):
        return trainer, state, batch, jax.jit(trainer.gradients).lower(state, batch)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["", "fsdp tensor"])
def test_the_padded_vocabulary_and_the_batched_experts_change_no_gradient(layout, monkeypatch):
    _, *arguments, on_cpu = traced(layout)
    jax.clear_caches()
    leave_the_cpu(monkeypatch)
    elsewhere = traced(layout)[-1]
    jax.clear_caches()
    padded = f"x{128 * (2 if layout else 1)}xf32"
    assert padded in elsewhere.as_text() and padded not in on_cpu.as_text()
    found, wanted = (jax.device_get(program.compile()(*arguments)) for program in (elsewhere, on_cpu))
    assert_close(found[0], wanted[0])
    np.testing.assert_allclose(found[1]["loss"], wanted[1]["loss"], rtol=1e-6)


def test_float32_asks_for_full_precision_unless_the_user_has_chosen(monkeypatch):
    def precision_within(dtype):
        with precision.full_precision(dtype):
            return jax.config.jax_default_matmul_precision

    leave_the_cpu(monkeypatch)
    assert (precision_within("float32"), precision_within("bfloat16")) == ("highest", None)
    with jax.default_matmul_precision("tensorfloat32"):
        assert precision_within("float32") == "tensorfloat32"
