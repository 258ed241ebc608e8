"""Asking a model questions and scoring what it generates, during training or after it."""

import json
import logging
from collections import deque
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from etils import epath
from jax.sharding import Mesh

from lmc.config import Config
from lmc.data.fingerprint import hash_of
from lmc.data.opened import Data
from lmc.data.prompts import Prompter
from lmc.data.questions import Question, prepare, read_questions, shuffle_media
from lmc.data.sampling import consecutive, sample
from lmc.data.tokenizers import Tokenizer
from lmc.errors import UserError
from lmc.inference.generation import Decoding, generate
from lmc.inference.grading import SCORES
from lmc.inference.perplexity import eval_batch_size
from lmc.inference.sampling import Sampling
from lmc.model.decoder import Decoder
from lmc.model.parameters import Params
from lmc.parallel import hosts
from lmc.weights.storage import write_file, write_new

log = logging.getLogger(__name__)

LEAST_NEW_TOKENS = 32


class AnswerEvaluator:
    """The questions that `config.answers` names, or else those of a split. Every fault in them is raised here."""

    def __init__(self, config: Config, tokenizer: Tokenizer, data: Data | None, split: str = "valid") -> None:
        options = config.answers
        if options.path:
            sources = [list(read_questions(options.path, options.media_root))]
        else:
            assert data is not None
            sources = data.records(split)
        every = list(chain.from_iterable(sources))
        records = [every[number] for number in sample(consecutive([len(own) for own in sources]), options.limit)]
        self.config, self.options, self.tokenizer = config, options, tokenizer
        prompter = Prompter(config.model, config.data, tokenizer)
        self.questions = prepare(records, prompter)
        if not self.questions:
            place = options.path or f"the {split} split, which would need chats or tasks"
            raise UserError(f"There is no question to score in {place}.")
        too_long = sum(question.prompt is None for question in self.questions)
        if too_long == len(self.questions):
            raise UserError(f"Every question is longer than the {prompter.length:,} tokens that the model reads.")
        self.shuffled = shuffle_media(self.questions, prompter, config.seed) if options.shuffle_media else []
        if options.shuffle_media and not self.shuffled:
            raise UserError("answers.shuffle_media needs two or more questions with the same kinds of media.")

        counts = {
            "questions": len(self.questions),
            "questions_too_long": too_long,
            "questions_bad": len(records) - len(self.questions),
            "questions_unsampled": len(every) - len(records),
            "questions_shuffled": len(self.shuffled),
        }
        self.counts = {name: count for name, count in counts.items() if count}

        needed = (len(tokenizer.encode(f" {text}")) + 1 for each in self.questions for text in each.references)
        self.max_new_tokens = options.max_new_tokens or max(LEAST_NEW_TOKENS, *needed)
        several_references = any(len(question.references) > 1 for question in self.questions)
        chosen = options.chosen or ("vqa" if several_references and options.path else "exact_match",)
        if "vqa" in chosen and not several_references:
            raise UserError("The vqa score needs several people's answers to each question. For one, use exact_match.")
        self.scores = {name: score for group in SCORES if group in chosen for name, score in SCORES[group].items()}

    def measure(self, score: str) -> str:
        """What a score is taken on. Two scores can be compared if these are equal."""
        asked = [[each.text, each.references, [Path(file).name for file in each.files]] for each in self.questions]
        decoding = [self.max_new_tokens, self.options.temperature, self.options.top_k, self.options.top_p]
        sampled = "a sample of " if "questions_unsampled" in self.counts else ""
        return f"{score} on {sampled}{len(asked)} questions (data {hash_of([asked, decoding])[:8]})"

    def run(
        self, model: Decoder, params: Params, mesh: Mesh, file: epath.Path | None, stop: Callable[[], int] = lambda: 0
    ) -> dict[str, Any]:
        """The scores, or none if `stop` ends it. All hosts call this, and the leader writes the answers to `file`.

        Where the questions are of several kinds, each score is also given for each, as in `exact_match_audio`.
        A question that is too long for the model is graded as left blank.
        """
        options, rows = self.options, eval_batch_size(self.config, mesh)
        sampling = Sampling(options.temperature, options.top_k, options.top_p)
        decoding = Decoding(self.max_new_tokens, sampling, self.config.seed, batch_size=rows)
        asked = [*self.questions, *self.shuffled]
        prompts, replies = [each.prompt for each in asked if each.prompt], deque[str]()
        for completion in generate(model, params, self.tokenizer, prompts, decoding, mesh):
            replies.append(completion.text.strip())
            if len(replies) % rows == 0 and stop():
                return {}
        answers = [replies.popleft() if each.prompt else "" for each in asked]
        count = len(self.questions)
        if file is not None:
            hosts.on_leader(lambda: self._write(file, asked, answers))
        scores = self._graded(self.questions, answers[:count], "")
        return self.counts | scores | self._graded(self.shuffled, answers[count:], "_shuffled")

    def _graded(self, questions: Sequence[Question], answers: Sequence[str], suffix: str) -> dict[str, float]:
        groups: dict[str, list[tuple[str, list[str]]]] = {}
        mixed = len({question.kind for question in self.questions}) > 1
        for question, answer in zip(questions, answers, strict=True):
            for group in ("", f"_{question.kind}") if mixed else ("",):
                groups.setdefault(group, []).append((answer, question.references))
        return {name + key + suffix: score(groups[key]) for name, score in self.scores.items() for key in groups}

    def _write(self, file: epath.Path, questions: Sequence[Question], answers: Sequence[str]) -> None:
        lines = [
            {"id": question.id, "question": question.text, "media": question.files, "answer": answer}
            | {"references": question.references, "shuffled": number >= len(self.questions)}
            for number, (question, answer) in enumerate(zip(questions, answers, strict=True))
        ]
        content = "".join(json.dumps(line) + "\n" for line in lines).encode()
        try:
            if not self.options.dir:
                write_file(file, content)
            elif (written := write_new({file: content})[0]) != file:  # other runs may share a folder that is named
                log.info("%s holds other answers, so these are in %s.", file, written.name)
        except OSError as error:  # The scores, and the run, are worth more than this file.
            log.warning("Cannot write the answers to %s: %s", file, error.strerror or error)
