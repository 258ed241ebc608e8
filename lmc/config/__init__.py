"""The schema of a run's options, and how they are read. Nothing here imports JAX."""

from lmc.config.adapter import AdapterConfig
from lmc.config.data import DataConfig
from lmc.config.model import MlaConfig, ModelConfig, MoeConfig
from lmc.config.rope import RopeConfig
from lmc.config.schema import ComputeConfig, Config, HostsConfig, InitConfig, MeshConfig, OptimConfig, RunConfig
