"""A saved model on this machine's devices, ready for prompts."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from lmc.config import Config
from lmc.data.media.files import ANYWHERE, MediaRoot
from lmc.data.prompts import Prompt, Prompter, typed_record
from lmc.data.records import Record
from lmc.errors import UserError
from lmc.inference.generation import Decoding, checked_prompt, generate, padded_width
from lmc.inference.replies import Completion, Show
from lmc.model.decoder import Decoder
from lmc.model.kernels import choose_kernels
from lmc.model.parameters import Params
from lmc.ops.kernel_cases import Usage
from lmc.parallel.mesh import build_mesh, check_mesh, row_multiple
from lmc.weights.edits import Edits, find_edits, place_edits
from lmc.weights.loading import load_weights
from lmc.weights.source import Source

SECTIONS = ("mesh", "compute", "hosts", "data")
PROMPT_OPTIONS = ("data.prompt_format", "data.task_templates", "data.text_field", "data.max_pixels", "data.max_seconds")
TRAINING_OPTIONS = ("compute.remat", "compute.scan_layers", "mesh.microbatches")
PROMPT_TOKENS = 512  # the length at which the kernels that read prompts are tried


class Served:
    """`options` choose the mesh, the types and the layout of prompts. The weights are read at their first use."""

    def __init__(self, source: Source, options: Mapping[str, Any]) -> None:
        for name in options:
            usable = name in PROMPT_OPTIONS if name.startswith("data.") else name.startswith(SECTIONS)
            if name.startswith(TRAINING_OPTIONS) or not usable:
                raise UserError(f"{name} does not apply to generation.")
        self.source, self.tokenizer = source, source.tokenizer
        own: dict[str, Any] = {"init.base": source.name, "data.length": source.model.max_positions}
        own |= {f"data.{name}": value for name, value in source.prompting.items()}
        if run := source.config:
            own |= {name: value for name, value in run.flat(given=True).items() if name.startswith("data.")}
            own |= {"compute.dtype": run.compute.dtype, "compute.frozen_dtype": run.compute.frozen_dtype}
        config = Config().replace(own | dict(options)).model_copy(update={"model": source.model})
        self.mesh = build_mesh(config.mesh)
        dtype = config.compute.chosen_dtype(self.mesh.devices.flat[0].platform != "cpu")
        compute = config.compute.replace({"dtype": dtype})
        config = config.model_copy(update={"compute": compute})
        # Rows and lengths are padded to suit the mesh, so only the model's own sizes can fail to.
        shapes = Config().data.replace({"batch_size": row_multiple(self.mesh), "length": 2 * self.mesh.size})
        check_mesh(config.model_copy(update={"data": shapes}), self.mesh)
        self.config, self._prompter = config, Prompter(source.model, config.data, self.tokenizer)
        # Each token reads every matrix, so they are held in the type that they are multiplied in.
        chosen = "compute.frozen_dtype" in options or compute.frozen_dtype != "float32"
        self._held = compute.frozen_dtype if chosen else compute.dtype
        self.params: Params | None = None  # a program's own copy of `stored`, whose edits count

    @property
    def edits(self) -> Edits:
        return {} if self.params is None else find_edits(self.stored, self.params)

    @property
    def loaded(self) -> tuple[Decoder, Params]:
        """The model with its kernels, and its weights as decoding holds them."""
        model, params = self._loaded
        return model, params | place_edits(self.edits, params)

    @cached_property
    def _loaded(self) -> tuple[Decoder, Params]:
        model, rows = self.source.model, row_multiple(self.mesh)
        length = padded_width(min(model.max_positions or PROMPT_TOKENS, PROMPT_TOKENS))
        prompt = (np.arange(length) >= length // 4).astype(np.int32)  # padded on the left
        usage = Usage(rows, length, False, dict.fromkeys(model.slot_tokens, 1), lambda: prompt[None])
        return load_weights(self.source, self.mesh, choose_kernels(self.config, self.mesh, usage), self._held)

    @cached_property
    def stored(self) -> Params:
        """The weights without the rounding that decoding gives them."""
        rounded = self._held != self.config.compute.frozen_dtype
        return load_weights(self.source, self.mesh, self.config.compute)[1] if rounded else self._loaded[1]

    @property
    def chats(self) -> bool:
        """Whether the model is a run that trained on conversations, or was given a format for them."""
        return self.config.data.chats or bool(self.source.config and self.source.model.slot_tokens)

    def text_record(self, text: str, chat: bool | None = None, system: str | None = None) -> dict[str, Any]:
        """Text to continue or, with `chat`, a user's turn to answer."""
        if system and chat is False:
            raise UserError("A system message needs a chat.")
        return typed_record(text, bool(chat or system or (chat is None and self.chats)), system)

    def prompt(self, record: Record, root: MediaRoot = ANYWHERE) -> Prompt:
        """The paths of the record's media start from `root`."""
        prompt = self._prompter.prompt(record, root)
        prompt = prompt._replace(stop_ids=list(dict.fromkeys([*prompt.stop_ids, *self.source.stop_ids])))
        return checked_prompt(prompt, self.source.model, self.tokenizer, record.where)

    def typed_prompt(self, given: str | Mapping[str, Any], chat: bool | None, where: str) -> Prompt:
        """From a text, or from a record's fields."""
        return self.prompt(Record(where, dict(given) if isinstance(given, Mapping) else self.text_record(given, chat)))

    def generate(self, prompts: Sequence[Prompt], decoding: Decoding, show: Show | None = None) -> Iterator[Completion]:
        return generate(*self.loaded, self.tokenizer, prompts, decoding, self.mesh, show)
