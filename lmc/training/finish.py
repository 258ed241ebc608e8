"""What a finished run makes of its best checkpoint: final scores, a sample of text, and an exported adapter."""

import logging
import math

from lmc.config import Config
from lmc.data.loader import Data
from lmc.data.prompts import Prompt, Prompter
from lmc.data.records import Record
from lmc.errors import UserError
from lmc.inference.generation import Decoding, checked, generate
from lmc.inference.perplexity import Score
from lmc.inference.sampling import Sampling
from lmc.model.parameters import Params
from lmc.parallel import hosts
from lmc.training.loop import Loop
from lmc.training.resume import saved_arrays
from lmc.weights.arrays import Damaged
from lmc.weights.checkpoints import PARAMS
from lmc.weights.loading import open_model
from lmc.weights.storage import locate

log = logging.getLogger(__name__)

SAMPLE_TOKENS, SAMPLE_TEMPERATURE = 256, 0.7


def check(config: Config, data: Data) -> None:
    """Refuse now what would otherwise fail only after all the training."""
    _sample_prompt(config, data)
    if output := config.adapter.output:
        from lmc.weights.huggingface.export import check_destination

        if locate(str(config.run.dir)).is_relative_to(locate(output)):
            raise UserError("adapter.output would replace the run's folder. Give it a folder of its own.")
        hosts.on_leader(lambda: str(check_destination(output, overwrite=True, base=config.init.base)))


def examine_best(loop: Loop) -> tuple[dict[str, Score], str | None]:
    """Its scores on what training has not looked at, which join the last line of metrics, and its sample."""
    if loop.last_score and loop.last_score.tokens and not math.isfinite(loop.last_score.loss):
        raise loop.diverged(f"the validation loss at step {loop.step} is not finite")
    config, prompt = loop.config, _sample_prompt(loop.config, loop.data)
    splits = [split for split in ["valid"] * bool(config.run.eval_batches) + ["test"] if split in loop.data.splits]
    if not (splits or prompt):
        return {}, None
    params = _best_params(loop)
    scores = {split: loop.score(params, split) for split in splits}
    if loop.interrupts.signal:
        return {}, None
    if scores:
        line = {"best_step": (best := loop.checkpoints.best) and best.step}
        for split, score in scores.items():
            line |= loop.named("test" if split == "test" else "best_eval", score)
        loop.record(loop.step, line)
    if not prompt:
        return scores, None
    decoding = Decoding(SAMPLE_TOKENS, Sampling(SAMPLE_TEMPERATURE), config.seed)
    [completion] = generate(loop.trainer.model, params, loop.data.tokenizer, [prompt], decoding, loop.mesh)
    return scores, completion.text


def export_adapter(config: Config, model: str) -> None:
    if output := config.adapter.output:
        from lmc.weights.huggingface.export import export

        hosts.on_leader(lambda: export(open_model(model), output, overwrite=True))


def _best_params(loop: Loop) -> Params:
    """The weights of the best sound checkpoint, or else the last ones. The loop cannot go on afterwards."""
    loop.state = loop.state._replace(opt_state={})  # room for them
    wanted = saved_arrays(loop.trainer.abstract_state, loop.config)
    while (best := loop.checkpoints.best) and best.step != loop.step:
        loop.checkpoints.wait()
        try:
            arrays = best.read({name: like for name, like in wanted.items() if name.startswith(PARAMS)})
        except Damaged as error:
            log.warning("%s", error)
            loop.checkpoints.set_aside(best.step)
            continue
        return loop.state.params | {name.removeprefix(PARAMS): array for name, array in arrays.items()}
    return loop.state.params


def _sample_prompt(config: Config, data: Data) -> Prompt | None:
    if (text := config.run.sample_prompt) is None:
        return None
    fields = {"messages": [{"role": "user", "content": text}]} if config.data.chats else {"prompt": text}
    prompt = Prompter(config.model, config.data, data.tokenizer).prompt(Record("run.sample_prompt", fields))
    return checked(prompt, config.model, data.tokenizer, "run.sample_prompt")
