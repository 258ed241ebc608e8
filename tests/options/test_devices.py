"""compute.*, mesh.* and hosts.*: what each device holds and runs. A batch is 8 rows of 8 tokens."""

from functools import cache

import jax
import pytest

from lmc.inference.perplexity import eval_batch_size
from lmc.model.parameters import bind
from lmc.training.step import Trainer
from tests.options.cases import TINY, Has, cases, shown_by
from tests.options.probes import calls, on_mesh, watching, zeros

shown_by(
    "test_two_hosts_score_what_one_does_even_with_fewer_rows_than_hosts",
    "hosts.coordinator",
    "hosts.num_processes",
    "hosts.process_id",
)
shown_by("test_distributed_leaves_the_finding_of_peers_to_jax", "hosts.distributed")
shown_by("test_jax_is_told_the_heartbeat_and_a_job_that_cannot_connect_may_be_started_again", "hosts.heartbeat_seconds")
shown_by("test_a_mesh_that_may_shrink_gives_up_fsdp_and_then_expert", "mesh.shrink")
shown_by("test_the_whole_step_lowers_for_tpu", "compute.exchange")

MOE, QUERY = "--model.moe.experts 4", "a device's query"  # rows, tokens, heads and values


@cases(
    {
        "--compute.dtype bfloat16": {"type": ["bfloat16"]},
        "--compute.attention plain": {"kernel": ["plain"]},
        f"{MOE} --compute.experts batched": {"expert kernel": ["batched"]},
        "--model.layers 3 --compute.scan_layers": {QUERY: [(8, 8, 4, 4)], "program": Has("length=3")},
        "--mesh.data 2": {QUERY: [(4, 8, 4, 4)]},
        "--mesh.fsdp 2": {QUERY: [(4, 8, 4, 4)]},
        "--mesh.context 2": {QUERY: [(8, 4, 4, 4)]},
        "--mesh.tensor 2": {QUERY: [(8, 8, 2, 4)]},
        "--mesh.tensor 2 --mesh.sequence_parallel": {"a device's least stream": (8, 4, 16)},
        "--model.layers 2 --mesh.stage 2": {QUERY: [(4, 8, 4, 4)], "program": Has("ppermute")},
        "--model.layers 2 --mesh.stage 2 --mesh.microbatches 4": {QUERY: [(2, 8, 4, 4)], "program": Has("length=5")},
    },
    TINY,
)
def test_operations(case):
    case.assert_shown(calls)


@cache
def stored(*words):
    config, mesh, model, _ = on_mesh(*words)
    params = Trainer(config, model, mesh).abstract_state.params
    facts = {name: (leaf.sharding.shard_shape(leaf.shape), leaf.dtype.name) for name, leaf in params.items()}
    return facts | {"evaluation rows": eval_batch_size(config, mesh)}


@cases(
    {
        "--mesh.fsdp 2": {"layers.0.ffn.up.kernel": ((8, 24), "float32")},
        "--mesh.tensor 2": {"layers.0.ffn.up.kernel": ((16, 12), "float32")},
        f"{MOE} --mesh.expert 2": {"layers.0.ffn.experts.up.kernel": ((2, 16, 24), "float32")},
        "--optim.freeze up --compute.frozen_dtype bfloat16": {
            "layers.0.ffn.up.kernel": ((16, 24), "bfloat16"),
            "layers.0.ffn.up.bias": ((24,), "float32"),
            "layers.0.ffn.down.kernel": ((24, 16), "float32"),
        },
        "--data.eval_batch_size 3": {"evaluation rows": 3},
    },
    TINY,
)
def test_a_device_s_arrays(case):
    case.assert_shown(stored)


@cases(
    {
        "--compute.remat matmuls": {"hidden units kept": 1},
        "--compute.remat full": {"hidden units kept": 0},
        "--compute.remat full --compute.remat_keep mlp": {"hidden units kept": 1, "heads kept": 0},
        "--compute.remat full --compute.remat_keep qkv attention": {"hidden units kept": 0, "heads kept": 4},
        "--compute.remat full --compute.remat_offload mlp": {"hidden units kept": 1, "on the host": [(8, 8, 24)]},
    },
    TINY,
)
def test_what_the_backward_pass_keeps(case):
    case.assert_shown(residuals)


@cache
def residuals(*words):
    *_, model, batch = on_mesh(*words)
    backward = jax.make_jaxpr(lambda params: jax.vjp(lambda p: bind(model, p)(batch)[0], params)[1])(zeros(model))
    shapes = [kept.shape for kept in backward.out_avals]
    return {
        "hidden units kept": shapes.count((8, 8, 24)),
        "heads kept": shapes.count((8, 8, 4, 4)),
        "on the host": [kept.shape for kept in backward.out_avals if kept.memory_space == jax.memory.Space.Host],
    }


@pytest.mark.slow
@cases(
    {
        "--optim.accumulate 4": {QUERY: [(2, 8, 4, 4)], "program": Has("length=4")},
        "--optim.rows_per_device 3": {QUERY: [(2, 8, 4, 4)], "program": Has("length=4")},
        "--mesh.data 2 --optim.rows_per_device 2": {QUERY: [(2, 8, 4, 4)], "program": Has("length=2")},
    },
    TINY,
)
def test_microbatches(case):
    def step(*words):
        config, mesh, model, batch = on_mesh(*words)
        trainer = Trainer(config, model, mesh)
        with watching() as seen, jax.set_mesh(mesh):
            program = jax.make_jaxpr(trainer.gradients)(trainer.abstract_state, batch)
        return seen | {"program": str(program)}

    case.assert_shown(step)
