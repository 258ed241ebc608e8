"""Any mesh computes what one device does with images, video and audio in the batch, and dropout on."""

import functools

import jax
import numpy as np
import pytest

from lmc.parallel.mesh import build_mesh, check_mesh, to_devices
from lmc.training.step import Trainer
from tests.modalities import media_batch, tower, whisper
from tests.parallel.test_equivalence import options
from tests.support import MOE, build, randomized, tiny_config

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
    config = tiny_config(MODELS[model], options(layout), {"optim.beta1": 0.0, "optim.clip_norm": 0.0})
    mesh = build_mesh(config.mesh)
    check_mesh(config, mesh)
    trainer = Trainer(config, build(config), mesh)
    shardings = {name: leaf.sharding for name, leaf in trainer.abstract_state.params.items()}
    state = trainer.initial_state(jax.device_put(randomized(trainer.model), shardings))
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
