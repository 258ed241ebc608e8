"""What a finished run makes of its best checkpoint: final scores, a sample of text, and an exported adapter."""

import logging
import math

from lmc.config import Config
from lmc.data.opened import Data
from lmc.data.prompts import Prompt, Prompter, typed_record
from lmc.data.records import Record
from lmc.errors import UserError
from lmc.inference.generation import Decoding, checked_prompt, generate
from lmc.inference.perplexity import Score
from lmc.inference.sampling import Sampling
from lmc.model.parameters import Params
from lmc.parallel import hosts
from lmc.training.loop import Loop, named
from lmc.training.saved_state import saved_arrays
from lmc.weights.arrays import Damaged
from lmc.weights.checkpoints import PARAMS
from lmc.weights.opening import open_model
from lmc.weights.run_folder import RunFolder
from lmc.weights.source import Source
from lmc.weights.storage import exists, free_name, listing, locate, reading, writing

log = logging.getLogger(__name__)

SAMPLE_TOKENS, SAMPLE_TEMPERATURE = 256, 0.7


def check(config: Config, data: Data) -> None:
    """Refuse now what would otherwise fail only after all the training."""
    _sample_prompt(config, data)
    if output := config.adapter.output:
        if locate(str(config.run.dir)).is_relative_to(locate(output)):
            raise UserError("adapter.output would replace the run's folder. Give it a folder of its own.")
        hosts.on_leader(lambda: _check_output(config, output))


def _check_output(config: Config, output: str) -> None:
    """An export that is already there must be an adapter, in the place that this run has named before."""
    from lmc.weights.huggingface.export import check_destination
    from lmc.weights.huggingface.files import ADAPTER_WEIGHTS

    held = listing(locate(check_destination(output, overwrite=True, base=config.init.base)))
    run = RunFolder(str(config.run.dir))
    with reading(run.path):
        named = run.config().adapter.output if held and exists(run.config_file) else None
    if held and not (ADAPTER_WEIGHTS in held and named and locate(named) == locate(output)):
        raise UserError(f"adapter.output: {output} holds an export that this run did not write. Give a new folder.")


def evaluate_best(loop: Loop) -> tuple[dict[str, Score], str | None]:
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
            line |= named("test" if split == "test" else "best_eval", score)
        loop.record(loop.step, line)
    if not prompt:
        return scores, None
    decoding = Decoding(SAMPLE_TOKENS, Sampling(SAMPLE_TEMPERATURE), config.seed)
    [completion] = generate(loop.trainer.model, params, loop.data.tokenizer, [prompt], decoding, loop.mesh)
    return scores, completion.text


def export_adapter(config: Config, model: str) -> None:
    if output := config.adapter.output:
        hosts.on_leader(lambda: _export(open_model(model), output))


def _export(source: Source, output: str) -> None:
    """An export of other weights may be all that is left of them, so it is moved aside."""
    from lmc.weights.huggingface.export import check_destination, export, stop_advice
    from lmc.weights.huggingface.files import NOTES, Folder

    folder = locate(check_destination(output, overwrite=True))
    if listing(folder) and Folder(str(folder)).json(NOTES).get("checkpoint") != source.fingerprint():
        with writing(folder):
            log.info("Moved the earlier export to %s.", folder.rename(free_name(folder, "old")))
    if advice := stop_advice(export(source, output, overwrite=True), source):
        log.info("%s", advice)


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
    fields = typed_record(text, config.data.chats)
    prompt = Prompter(config.model, config.data, data.tokenizer).prompt(Record("run.sample_prompt", fields))
    return checked_prompt(prompt, config.model, data.tokenizer, "run.sample_prompt")
