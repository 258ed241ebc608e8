"""The names that a plug-in needs. docs/extending.md shows them in use."""

from lmc.batch import Batch
from lmc.config.section import Section, option, setting
from lmc.data.example import Example, Span
from lmc.data.formats import FormatContext
from lmc.data.formats._media import medium
from lmc.data.records import BadRecord, Fields, text_of
from lmc.data.templates import Turn
from lmc.errors import UserError
from lmc.model.attention.ordinary import OrdinaryAttention
from lmc.model.context import Context
from lmc.model.decoder import Decoder
from lmc.model.ffn.mlp import Mlp
from lmc.model.ffn.moe import Moe
from lmc.model.layers import Linear, Norm
from lmc.model.parameters import parameter
from lmc.model.sublayers import Attention, FeedForward, LayerArgs, LayerCache, head_projection, output_projection
from lmc.objectives import Frozen, Metrics, Objective, pair_sums, whole_pairs
from lmc.ops.shapes import Heads
from lmc.ops.target_scores import summed_scores, target_scores
from lmc.plugins import register
from lmc.symmetry.groups import General, Order, Orthogonal
from lmc.symmetry.slots import Place, Slot, Symmetry
from lmc.training.probing import Snapshot
from lmc.training.update import OptimizerArgs
from lmc.weights.families._llama_like import LlamaLike
from lmc.weights.huggingface.family import Family
from lmc.weights.huggingface.weight_names import TensorLayout
