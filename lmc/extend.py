"""The names that a plug-in needs. docs/extending.md shows them in use."""

from lmc.config.section import Section, option, setting
from lmc.data.example import Example, Span
from lmc.data.formats import FormatContext
from lmc.data.formats._media import medium
from lmc.data.records import BadRecord, Fields, text_of
from lmc.data.templates import Turn
from lmc.plugins import register
from lmc.weights.families._llama_like import LlamaLike
from lmc.weights.huggingface.family import Family
from lmc.weights.huggingface.tables import TensorLayout

__all__ = [
    "BadRecord",
    "Example",
    "Family",
    "Fields",
    "FormatContext",
    "LlamaLike",
    "Section",
    "Span",
    "TensorLayout",
    "Turn",
    "medium",
    "option",
    "register",
    "setting",
    "text_of",
]
