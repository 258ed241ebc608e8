"""The bridge to lm-evaluation-harness: a model of ours behind its three kinds of request."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array

from lmc.batch import Batch
from lmc.data.prompts import Prompt
from lmc.data.templates import Chat, ChatTemplate, Turn, stop_ids
from lmc.errors import UserError, import_extra
from lmc.inference.generation import Decoding, check_ids, padded_width, prefill_batch
from lmc.inference.sampling import Sampling
from lmc.inference.serving import Served
from lmc.model.decoder import Decoder
from lmc.model.parameters import Params, bind
from lmc.parallel.mesh import rows_for

TemplateLM: Any = import_extra("lm_eval.api.model", "harness").TemplateLM
windows = import_extra("lm_eval.utils", "harness")

DEFAULT_NEW_TOKENS = 256


class HarnessModel(TemplateLM):
    """Texts are cut to the context from the left, as the harness does for transformers' models."""

    def __init__(self, served: Served, batch_size: int = 8) -> None:
        super().__init__()
        self.served, self._tokenizer = served, served.tokenizer
        self._chat_openings: set[str] = set()  # the harness does not say which of its requests are chats
        self.batch_size = Decoding(batch_size=batch_size).batch_size  # which checks it
        self.max_length = int(served.source.model.max_positions or 0)

    @property
    def eot_token_id(self) -> int | None:
        return self._tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        """What a text's first token is predicted from. Without a marker, that is the start of a line."""
        tokenizer = self._tokenizer
        if tokenizer.start_ids:
            return tokenizer.start_ids[0]
        marker = tokenizer.specials.get(tokenizer.template_tokens.get("bos_token", ""), tokenizer.eos_id)
        return tokenizer.encode("\n")[-1] if marker is None else marker

    @property
    def tokenizer_name(self) -> str:
        return f"{self._tokenizer.fingerprint}-{self.served.config.data.prompt_format}"

    @functools.cached_property
    def _chat(self) -> ChatTemplate:
        data = self.served.config.data
        return ChatTemplate(self._tokenizer, data.prompt_format, as_trained=data.extend_template)

    def _is_chat(self, text: str) -> bool:
        return text.startswith(tuple(self._chat_openings))

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        ids = self._tokenizer.encode(string)
        start = (self._chat if self._is_chat(string) else self._tokenizer).start_ids
        return ids if add_special_tokens is False or ids[: len(start)] == start else start + ids

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without `add_generation_prompt`, the text ends inside the last turn, for the model to continue."""
        turns = [Turn(turn["role"], turn["content"]) for turn in chat_history]
        text, other = (
            self._chat.render(Chat([first, *turns[1:]]), prompt=True).text
            for first in (turns[0], turns[0]._replace(content="\0"))
        )
        opening = os.path.commonprefix([text, other])  # noqa: RUF071  (what precedes the first turn's words)
        self._chat_openings.add(opening.rstrip() or turns[0].content.strip())
        last = turns[-1].content.strip()
        return text if add_generation_prompt else text[: text.rindex(last) + len(last)]

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        return self._score([(context or [self.prefix_token_id], answer) for _, context, answer in requests])

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        pairs, owners = [], []
        for number, request in enumerate(requests):
            ids = self.tok_encode(request.args[0], add_special_tokens=False)
            for window in windows.get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1):
                pairs.append(windows.make_disjoint_window(window))
                owners.append(number)
        scores = [score for score, _ in self._score(pairs)]
        return np.bincount(np.array(owners, int), scores, len(requests)).tolist()

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        groups: dict[Decoding, dict[int, Prompt]] = {}
        ends = [*stop_ids(self._tokenizer), *self.served.source.stop_ids]
        for number, (text, options) in enumerate(request.args for request in requests):
            decoding = self._decoding(dict(options), self._is_chat(text))
            kept = max(self.max_length - decoding.max_new_tokens, self.max_length // 2)
            ids = self.tok_encode(text)[-kept:] or [self.prefix_token_id]
            groups.setdefault(decoding, {})[number] = Prompt(ids, ends)
        texts = [""] * len(requests)
        for decoding, prompts in groups.items():
            order = sorted(prompts, key=lambda number: -len(prompts[number].ids))
            for number, done in zip(order, self.served.generate([prompts[n] for n in order], decoding), strict=True):
                texts[number] = done.text
        return texts

    def _decoding(self, options: dict[str, Any], chat: bool) -> Decoding:
        stops = options.pop("until", None) or []
        stops = [stops] if isinstance(stops, str) else stops
        stops = [*stops, self._chat.end] if chat else stops
        count = options.pop("max_new_tokens", options.pop("max_gen_toks", DEFAULT_NEW_TOKENS))
        temperature, top_k, top_p = (options.pop(name, None) for name in ("temperature", "top_k", "top_p"))
        samples = options.pop("do_sample", bool(temperature)) and temperature != 0
        if options.pop("num_beams", 1) != 1 or options:
            raise UserError(
                f"The task generates with {', '.join(options) or 'num_beams'}, which lmc does not implement."
            )
        sampling = Sampling(temperature or 1.0, top_k or None, top_p) if samples else Sampling()
        return Decoding(int(count), sampling, stop=tuple(filter(None, stops)), batch_size=self.batch_size)

    def _score(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        """The log-probability of each answer after its context, and whether greedy decoding would give it."""
        if (longest := max((len(answer) for _, answer in pairs), default=0)) > self.max_length:
            raise UserError(f"The task has an answer of {longest} tokens, but the model reads {self.max_length}.")
        check_ids([max(before + answer) for before, answer in pairs], self.served.source.model, "The task")
        rows, results = rows_for(self.served.mesh, self.batch_size), [(0.0, True)] * len(pairs)
        order = sorted((n for n, pair in enumerate(pairs) if pair[1]), key=lambda n: -sum(map(len, pairs[n])))
        for first in range(0, len(order), rows):
            numbers = order[first : first + rows]
            chosen = [pairs[number] for number in numbers + numbers[-1:] * (rows - len(numbers))]
            batch = prefill_batch(
                [Prompt((before + answer)[-self.max_length - 1 : -1], []) for before, answer in chosen]
            )
            width = padded_width(max(len(answer) for _, answer in chosen))
            targets = np.array([[0] * (width - len(answer)) + answer for _, answer in chosen], np.int32)
            with jax.set_mesh(self.served.mesh):
                scores, hits = jax.device_get(_last_tokens(*self.served.loaded, batch._replace(targets=targets)))
            for row, number in enumerate(numbers):
                size = len(pairs[number][1])
                results[number] = float(scores[row, -size:].sum(dtype=np.float64)), bool(hits[row, -size:].all())
        return results


@functools.partial(jax.jit, static_argnums=0)
def _last_tokens(model: Decoder, params: Params, batch: Batch) -> tuple[Array, Array]:
    """`batch.targets` covers only the last columns. Their logits are made a few columns at a time."""
    bound = bind(model, params)

    def column(inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        hidden, targets = inputs
        scores = jax.nn.log_softmax(bound.logits(hidden))
        return jnp.take_along_axis(scores, targets[:, None], -1)[:, 0], scores.argmax(-1) == targets

    hidden = bound(batch)[0][:, -batch.targets.shape[1] :]
    scores, hits = jax.lax.map(column, (hidden.swapaxes(0, 1), batch.targets.T), batch_size=16)
    return jax.lax.with_sharding_constraint((scores.T, hits.T), PartitionSpec())
