"""What scoring and generation take from the devices at hand."""

from jax.sharding import Mesh

from lmc.config import ComputeConfig
from lmc.parallel.mesh import row_multiple


def rows_for(mesh: Mesh, rows: int) -> int:
    """A batch size, rounded up to one that the mesh can split."""
    return rows + -rows % row_multiple(mesh)


def dtype_for(mesh: Mesh, compute: ComputeConfig) -> str:
    return compute.chosen_dtype(accelerator=mesh.devices.flat[0].platform != "cpu")
