"""Any mesh computes what one device does with images, video and audio in the batch, and dropout on."""

import functools

import jax
import numpy as np
import pytest

from lmc.parallel.mesh import to_devices
from tests.modalities import media_batch, tower, whisper
from tests.parallel.layouts import placed, trainer_on
from tests.support import MOE

# Context devices can split Whisper's 4 tokens, but not the tower's 5, and so split its tiles.
BOTH = tower("internvit", dropout=0.1) | whisper(dropout=0.1) | {"compute.scan_layers": True}
MODELS = {
    "image": tower("internvit", dropout=0.1) | {"compute.scan_layers": True},
    "all": BOTH | {"model.video.pool": True},
    "recomputed": BOTH | tower("radio", layers=2) | {"compute.remat_image": "full", "compute.remat_projectors": True},
    "routed": BOTH | MOE,
    "lora": BOTH | {"init.base": "unused", "adapter.kind": "lora", "adapter.rank": 2, "optim.train": ["projector"]},
}


@functools.cache
def one_step(model, layout=""):
    # Without momentum, AdamW's first moment after a step is that step's gradient.
    trainer = trainer_on(layout, MODELS[model], {"optim.beta1": 0.0, "optim.clip_norm": 0.0})
    config, mesh, state = trainer.config, trainer.mesh, trainer.initial_state(placed(trainer))
    batch = media_batch(config.model, {"image": ["image"], "all": None}.get(model, ["image", "audio"]))
    with jax.set_mesh(mesh):
        state, metrics = trainer.step(state, to_devices(batch, mesh))
    return jax.device_get((state.opt_state["mu"], metrics["loss"]))


FULL = [
    ("all", "data=8"),
    ("all", "fsdp=4 accumulate"),
    ("all", "context tensor sequence"),
    ("recomputed", "data stage fsdp remat"),
    ("routed", "data expert context accumulate"),
    ("lora", "fsdp stage tensor"),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layout"),
    [("image", "stage context tensor"), *(pytest.param(*case, marks=pytest.mark.full) for case in FULL)],
)
def test_a_step_with_media_is_the_same_on_any_mesh(model, layout):
    (grads, loss), (wanted_grads, wanted_loss) = one_step(model, layout), one_step(model)
    np.testing.assert_allclose(loss, wanted_loss, rtol=1e-5)
    assert any(name.startswith("image.projector") for name in grads)
    for name, wanted in wanted_grads.items():
        # Softmax ignores a bias on keys that are not rotated: its gradient is nothing but rounding.
        size = np.linalg.norm(wanted_grads[name.replace("key.bias", "query.bias")])
        assert size > 0, name
        assert np.linalg.norm(grads[name] - wanted) <= 1e-5 * size, name
