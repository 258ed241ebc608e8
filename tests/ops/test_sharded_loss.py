import jax
import numpy as np
import pytest

from lmc.config import MeshConfig
from lmc.ops.embedding import look_up
from lmc.ops.logits import SoftCap
from lmc.ops.loss import sharded_cross_entropy, sharded_token_losses
from lmc.ops.target_scores import Head, cross_entropies, summed_scores
from lmc.parallel.axes import param_sharding
from lmc.parallel.mesh import build_mesh
from tests.support import assert_close


@pytest.mark.slow
@pytest.mark.parametrize(
    ("vocabulary", "mesh"),
    [(50_257, {"fsdp": 2, "tensor": 4}), (267_735, {"context": 2, "tensor": 2}), (64, {"data": 2, "tensor": 4})],
)
def test_tied_embeddings_and_their_loss_with_any_vocabulary(vocabulary, mesh):
    rng = np.random.default_rng(0)
    table, bias = rng.standard_normal((vocabulary, 8), np.float32), rng.standard_normal(vocabulary, np.float32)
    ids, targets = rng.integers(0, vocabulary, (2, 4, 4), np.int32)
    targets[0, :2] = ids[1, :2] = 0, vocabulary - 1
    weights = rng.random((4, 4), np.float32)

    def ours(table, bias):
        hidden = look_up(table, ids)
        total = sharded_cross_entropy(hidden, table, bias, targets, weights)
        return total, sharded_token_losses(hidden, table, bias, targets)

    mesh = build_mesh(MeshConfig(**mesh))
    with jax.set_mesh(mesh):
        stored = jax.device_put(table, param_sharding(mesh, ("vocab", "embed"), table.shape))
        (total, losses), grads = jax.jit(jax.value_and_grad(ours, (0, 1), has_aux=True))(stored, bias)

    hidden = table[ids].astype(np.float64)
    odds = np.exp(hidden @ table.T + bias)
    chances, wanted = odds / odds.sum(-1, keepdims=True), np.arange(vocabulary) == targets[..., None]
    errors = (chances - wanted) * weights[..., None]
    d_table = np.tensordot(errors, hidden, ((0, 1), (0, 1)))
    np.add.at(d_table, ids, errors @ table)
    np.testing.assert_allclose(losses.ravel(), -np.log(chances[wanted]), rtol=1e-5)
    assert total == pytest.approx(-np.log(chances[wanted]) @ weights.ravel(), rel=1e-5)
    for found, expected in zip(grads, (d_table, errors.sum((0, 1))), strict=True):
        assert np.linalg.norm(found - expected) <= 1e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    "mesh", [{"data": 1}, pytest.param({"data": 2, "tensor": 4}, marks=pytest.mark.slow)], ids=["one", "eight"]
)
def test_every_loss_applies_a_cap_and_keeps_the_tables_padding_out_of_it(mesh):
    rng, cap = np.random.default_rng(0), SoftCap(2.0)
    hidden, table = rng.standard_normal((4, 8, 6), np.float32), rng.standard_normal((301, 6), np.float32)
    targets, weights = jax.device_put((rng.integers(0, 301, (4, 8), np.int32), rng.random((4, 8), np.float32)))

    def plain(hidden, table):
        scores = jax.nn.log_softmax(2 * jax.numpy.tanh(hidden @ table.T / 2))
        return -(jax.numpy.take_along_axis(scores, targets[..., None], -1)[..., 0] * weights).sum()

    losses = (
        lambda hidden, table: sharded_cross_entropy(hidden, table, cap, targets, weights),
        lambda hidden, table: (sharded_token_losses(hidden, table, cap, targets) * weights).sum(),
        lambda hidden, table: summed_scores(cross_entropies, [Head(hidden, table, cap)], targets, weights)[0],
    )
    expected = jax.device_get(jax.jit(jax.value_and_grad(plain, (0, 1)))(hidden, table))
    with jax.set_mesh(build_mesh(MeshConfig(**mesh))):
        for loss in losses:
            total, grads = jax.jit(jax.value_and_grad(loss, (0, 1)))(hidden, table)
            assert total == pytest.approx(expected[0], rel=1e-5)
            assert_close(grads, expected[1])
