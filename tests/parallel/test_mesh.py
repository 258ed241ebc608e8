"""Arranging devices, and refusing sizes that a mesh cannot split."""

from types import SimpleNamespace

import numpy as np
import pytest
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from lmc.cli.arguments import parse_run
from lmc.config import MeshConfig
from lmc.config.files import recipes
from lmc.errors import UserError
from lmc.parallel.axes import param_sharding
from lmc.parallel.mesh import arrange, build_mesh, check_mesh, describe_mesh, mesh_shape, row_multiple
from lmc.parallel.peak_flops import peak_flops
from tests.parallel.layouts import options
from tests.support import MOE, tiny_config


def test_spare_devices_go_to_data_and_megatrons_spellings_work():
    assert describe_mesh(build_mesh(MeshConfig())) == "data 8"
    flags = "--tensor-model-parallel-size 2 --context-parallel-size 2 --sequence-parallel"
    mesh = build_mesh(parse_run(flags.split(), "train")[0].mesh)
    assert describe_mesh(mesh) == "data 2 x context 2 x tensor 2, sequence parallel"
    flags = "--pipeline-model-parallel-size 2 --expert-model-parallel-size 4"
    assert describe_mesh(build_mesh(parse_run(flags.split(), "train")[0].mesh)) == "stage 2 x expert 4"


@pytest.mark.parametrize(
    ("mesh", "message"),
    [
        ({"tensor": 3}, "does not divide the 8 devices. Nearest products that do: 2 or 4"),
        ({"fsdp": 4, "tensor": 4}, "needs 16 devices, but JAX finds 8"),
        ({"fsdp": 4, "tensor": 16, "shrink": True}, "^mesh.tensor 16 needs 16 devices"),
        ({"sequence_parallel": True}, "needs mesh.tensor above 1"),
        ({"microbatches": 4}, "needs mesh.stage above 1"),
    ],
)
def test_a_mesh_that_does_not_suit_the_devices_is_refused(mesh, message):
    with pytest.raises(UserError, match=message):
        build_mesh(MeshConfig(**mesh))


def imagined(config, count):
    shape = mesh_shape(config, count)
    return AbstractMesh(tuple(shape.values()), tuple(shape))


@pytest.mark.parametrize(
    ("others", "count", "expected"),
    [
        ({}, 128, "data 2 x fsdp 16 x expert 4"),
        ({}, 24, "data 3 x fsdp 2 x expert 4"),
        ({}, 2, "expert 2"),
        ({"tensor": 2}, 16, "fsdp 2 x expert 4 x tensor 2"),
        ({"data": 4}, 16, "data 4 x expert 4"),
    ],
)
def test_a_mesh_that_may_shrink_gives_up_fsdp_and_then_expert(others, count, expected):
    assert describe_mesh(imagined(MeshConfig(fsdp=16, expert=4, shrink=True, **others), count)) == expected


COUNTS = [2**power for power in range(9)]


@pytest.mark.parametrize("recipe", ["gpt2-124m", "dense-7b", "moe-16b"])
def test_a_recipe_for_accelerators_serves_1_to_256_devices_as_it_is(command, recipe):
    config = parse_run([recipe], "train")[0]
    for count in COUNTS:
        check_mesh(config, mesh := imagined(config.mesh, count))
        rows = config.microbatch_rows(row_multiple(mesh)) / count
        assert mesh.size == count and rows == min(config.optim.rows_per_device, config.data.batch_size / count)
    assert command("plan", recipe, "--devices=2").status == 0


@pytest.mark.parametrize("recipe", recipes())
def test_every_recipe_serves_as_many_devices_as_can_share_its_rows(recipe):
    config = parse_run([recipe, "--init-from=base"], "train")[0]
    for count in COUNTS:
        mesh = imagined(config.mesh, count)
        if config.data.batch_size % count:
            with pytest.raises(UserError, match=rf"data.batch_size is \d+, which does not divide by {count} .* would"):
                check_mesh(config, mesh)
        else:
            check_mesh(config, mesh)


@pytest.mark.parametrize(
    ("layout", "changes", "message"),
    [
        ("data fsdp accumulate", {"data.batch_size": 12}, r"batch_size is 12, .* by 8 .*; 8 or 16 would"),
        ("fsdp=4", {"data.eval_batch_size": 3}, r"eval_batch_size is 3, .*; 4 would"),
        ("stage microbatches", {"data.batch_size": 6}, r"batch_size is 6, .*microbatches 4.*; 4 or 8 would"),
        ("stage", {"mesh.microbatches": 3, "data.batch_size": 6}, r"microbatches is 3, .*; 2 or 4 would"),
        ("context=4", {"data.length": 12}, r"data.length is 12, .*; 8 or 16 would"),
        ("context", {"data.eval_length": 10}, r"eval_length is 10, .*; 8 or 12 would"),
        ("tensor=4 sequence", {"data.length": 10}, r"data.length is 10, .*; 8 or 12 would"),
        ("tensor=4", {"model.heads": 10, "model.width": 20}, r"model.heads is 10, .*; 8 or 12 would"),
        ("tensor=4", {"model.kv_heads": 2}, r"kv_heads is 2, .*; 4 would"),
        ("tensor=4", {"model.ffn_width": 30}, r"ffn_width is 30, .*; 28 or 32 would"),
        ("tensor=4", MOE | {"model.moe.expert_width": 6}, r"expert_width is 6, .*; 4 or 8 would"),
        ("expert=4", MOE | {"model.moe.experts": 6}, r"experts is 6, .*; 4 or 8 would"),
        ("tensor=8", {"model.ffn_width": 30}, r"heads is 4, .*ffn_width is 30"),
        ("expert", {}, "the model has none"),
        ("stage=4", {}, r"mesh.stage \(4\) exceeds model.layers \(2\)"),
    ],
)
def test_a_size_that_does_not_divide_is_refused_with_the_nearest_that_do(layout, changes, message):
    config = tiny_config(options(layout), changes)
    with pytest.raises(UserError, match=message):
        check_mesh(config, build_mesh(config.mesh))


@pytest.mark.parametrize(
    ("axes", "shape", "spec"),
    [
        (("vocab", "embed"), (32_000, 512), P("tensor", "fsdp")),
        (("vocab", "embed"), (50_257, 768), P(None, ("tensor", "fsdp"))),
        (("vocab", "embed"), (267_735, 500), P(None, "tensor")),
        (("embed", "mlp"), (410, 2048), P(None, ("tensor", "fsdp"))),
        (("embed", None), (410, 41), P()),
        ((None,), (512,), P()),
    ],
)
def test_fsdp_picks_a_dimension_that_divides_or_replicates(axes, shape, spec):
    assert param_sharding(build_mesh(MeshConfig(fsdp=4, tensor=2)), axes, shape).spec == spec


def two_slices():
    chip = {"platform": "tpu", "device_kind": "TPU v5p", "core_on_chip": 0}
    places = [(part, (x, y, 0)) for x in range(2) for y in range(2) for part in range(2)]
    return [SimpleNamespace(id=n, slice_index=part, coords=at, **chip) for n, (part, at) in enumerate(places)]


def test_only_data_crosses_between_slices():
    grid = arrange(two_slices(), (4, 1, 2))
    assert sorted(device.id for device in grid.flat) == list(range(8))
    assert np.vectorize(lambda device: device.slice_index)(grid)[:, 0].tolist() == [[0, 0], [0, 0], [1, 1], [1, 1]]
    with pytest.raises(UserError, match="must divide the 4 devices of one slice"):
        arrange(two_slices(), (1, 1, 8))


@pytest.mark.parametrize(
    ("kind", "dtype", "peak"),
    [
        ("TPU v5 lite", "bfloat16", 197e12),
        ("TPU v5", "bfloat16", 459e12),
        ("TPU v5", "float32", None),
        ("cpu", "float16", None),
    ],
)
def test_peak_flops_are_given_only_where_they_are_known(kind, dtype, peak):
    assert peak_flops(SimpleNamespace(device_kind=kind), dtype) == peak
