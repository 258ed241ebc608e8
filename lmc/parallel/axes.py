"""How logical axes, the only ones that modules know, map to the axes of the mesh."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

# Outermost first: the later an axis, the more often it communicates and the closer together its devices are.
MESH_AXES = ("data", "stage", "fsdp", "expert", "context", "tensor")
# An extra axis of size 1 whose presence turns sequence parallelism on, so that the mesh alone describes a layout.
SEQUENCE_PARALLEL = "sequence_parallel"

# Outside the pipeline and the routed experts, `stage` and `expert` devices take rows of their own.
ROW_AXES = ("data", "fsdp", "expert", "stage")
RULES: dict[str | None, tuple[str, ...]] = {
    "batch": ROW_AXES,
    "length": ("context",),
    "sequence": ("context", "tensor"),  # the residual stream's tokens; like "length" without sequence parallelism
    "heads": ("tensor",),
    "kv_heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
    "experts": ("expert",),
    "embed": (),
    None: (),
}
# The axes over which a weight is stored in slices, and gathered where it is used.
STORAGE_AXES = ("fsdp", "expert", "context", "stage")


def free_axes() -> dict[str, int]:
    """The sizes of the active mesh's axes that have several devices and that no enclosing `shard_map` has taken."""
    mesh = jax.sharding.get_abstract_mesh()
    return {name: size for name, size in mesh.shape.items() if size > 1 and name not in mesh.manual_axes}


def on_cpu() -> bool:
    """Whether the code being traced is for a CPU. The active mesh decides, since it may be a pod's that is not here."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return (device.platform if device else jax.default_backend()) == "cpu"


def split(size: int, logical: str | None) -> tuple[str, ...]:
    """The free mesh axes that split an array axis of this size and logical name, less any that do not divide it."""
    if logical == "sequence" and SEQUENCE_PARALLEL not in jax.sharding.get_abstract_mesh().axis_names:
        logical = "length"
    return _dividing(size, RULES[logical], free_axes())


def layout(shape: Sequence[int], *logical_axes: str | None) -> P:
    """How the active mesh splits an activation, given a logical name for each of its axes.

    Where `context` cannot split the tokens, as with an image's 197 patches or one decoded token, it splits rows.
    """
    parts = [split(size, name) for size, name in zip(shape, logical_axes, strict=True)]
    if logical_axes[0] == "batch" and not any("context" in part for part in parts):
        parts[0] = _dividing(shape[0], (*ROW_AXES, "context"), free_axes())
    return P(*parts)


def constrain(x: jax.Array, *logical_axes: str | None) -> jax.Array:
    """Give an activation its `layout`."""
    if not free_axes():
        return x
    if "sequence" in logical_axes:
        # So that the gradient is gathered over `tensor` here, and the products before this one find it whole.
        x = constrain(x, *("length" if name == "sequence" else name for name in logical_axes))
    return jax.lax.with_sharding_constraint(x, layout(x.shape, *logical_axes))


def per_device(
    function: Callable[..., Any], in_specs: Any, out_specs: Any, automatic: Sequence[str] = ()
) -> Callable[..., Any]:
    """Have each device call `function` on its own part of the arguments, as kernels need: no compiler can split one.

    Work along the `automatic` axes is still the compiler's to split.
    """
    mesh = jax.sharding.get_abstract_mesh()
    remaining = set(mesh.axis_names) - set(mesh.manual_axes) - (free_axes().keys() & set(automatic))
    # XLA cannot mix automatic axes with manual ones that all have size 1.
    if not remaining or mesh.size == 1 or (automatic and not remaining & free_axes().keys()):
        return function
    return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, axis_names=remaining, check_vma=False)


def per_row(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` on each device's own rows. Every array in and out starts with the same row axis."""
    rows = P(split(len(jax.tree.leaves(arguments)[0]), "batch"))
    return per_device(function, rows, rows)(*arguments)


def param_sharding(mesh: Mesh | AbstractMesh, axes: Sequence[str | None], shape: Sequence[int]) -> NamedSharding:
    """Where a weight with these logical axes is stored.

    Each storage axis takes the first dimension that it divides, trying `embed` first and then the longest. If it
    divides none, the weight is replicated over it. Vectors are too small to be worth gathering.
    """
    unused = {name: size for name, size in mesh.shape.items() if size > 1}
    spec: list[tuple[str, ...]] = [()] * len(shape)
    left = list(shape)

    def take(dim: int, candidates: Sequence[str]) -> None:
        for name in _dividing(left[dim], candidates, unused):
            spec[dim] += (name,)
            left[dim] //= unused.pop(name)

    for dim, logical in enumerate(axes):
        take(dim, RULES[logical])
    if len(shape) > 1:
        for dim in sorted(range(len(shape)), key=lambda dim: (axes[dim] != "embed", -left[dim])):
            # A table with an odd vocabulary is sliced over `tensor` too, and the loss splits it after padding.
            take(dim, ("tensor", *STORAGE_AXES) if "vocab" in axes else STORAGE_AXES)
    return NamedSharding(mesh, P(*spec) if any(spec) else P())


def batch_sharding(mesh: Mesh) -> NamedSharding:
    """The layout of every leaf of a batch: whole rows."""
    return NamedSharding(mesh, P(ROW_AXES))


def _dividing(size: int, candidates: Sequence[str], sizes: Mapping[str, int]) -> tuple[str, ...]:
    chosen = []
    for name in candidates:
        if name in sizes and size % sizes[name] == 0:
            chosen.append(name)
            size //= sizes[name]
    return tuple(chosen)
