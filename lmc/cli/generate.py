"""lmc generate: continue a text, answer a question, or do so for each record of a file."""

import argparse
import json
import logging
import sys
from pathlib import Path
from typing import Any

from lmc.cli.arguments import model_parser, parse_with_options
from lmc.cli.job import joined_job
from lmc.cli.main import printable
from lmc.config import Config
from lmc.data.media.files import ANYWHERE, MediaRoot
from lmc.data.records import Record
from lmc.data.sources.readers import read_records
from lmc.errors import UserError

log = logging.getLogger(__name__)

MEDIA = ("image", "video", "audio")
DATA_OPTIONS = ("data.prompt_format", "data.max_pixels", "data.max_seconds")


def _parser() -> argparse.ArgumentParser:
    parser = model_parser("generate", "Continue a text, or answer as in a chat.")
    add = parser.add_argument
    add("--prompt", metavar="TEXT", help="the text to continue, or the user's turn in a chat")
    add("--input", metavar="FILE", help="records as in training, or with a `prompt` field; final answers are ignored")
    for kind in MEDIA:
        add(f"--{kind}", action="append", metavar="FILE", help=f"shown at <{kind}> in the prompt, or first; repeatable")
    add("--media-root", metavar="DIR", help="where the paths in --input start; default that file's folder")
    add("--chat", action=argparse.BooleanOptionalAction, help="default on for a run that trained on chats")
    add("--system", metavar="TEXT", help="the chat's system message")
    add("--max-new-tokens", type=int, metavar="N", help="default the model's, or 128")
    add("--temperature", type=float, metavar="T", help="0 is greedy; default the model's, or 0, or 1 with a cut below")
    add("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens; 0 is all")
    add("--top-p", type=float, metavar="P", help="sample among the fewest tokens that hold this probability")
    add("--min-p", type=float, metavar="P", help="sample among tokens at least P times as likely as the likeliest")
    add("--repetition-penalty", type=float, metavar="R", help="shrink the logits of tokens already seen; 1 is none")
    add("--no-generation-config", action="store_true", help="of the model's own settings, use only the stop tokens")
    add("--seed", type=int, default=0, metavar="N", help="default 0")
    add("--stop", action="append", default=[], metavar="TEXT", help="also stop before this text or token; repeatable")
    add("--ignore-eos", action="store_true", help="go on past the tokens that end a text or an answer")
    add("--batch-size", type=int, default=8, metavar="N", help="prompts decoded together; default 8")
    add("--no-adapter", action="store_true", help="use an adapter's base alone")
    add("--json", action="store_true", help="print a line for each prompt: text, tokens, finish, prompt_tokens")
    return parser


def run(argv: list[str]) -> int:
    args, options = parse_with_options(_parser(), argv, ("mesh", "compute", "hosts", *DATA_OPTIONS))
    if (args.prompt is None) == (args.input is None):
        raise UserError("Give either --prompt TEXT or --input FILE.jsonl.")
    if args.input is not None and (args.chat is not None or args.system):
        raise UserError("--chat and --system go with --prompt. Each record of --input says what it is.")
    if (args.input is not None or args.chat is False) and any(getattr(args, kind) for kind in MEDIA):
        raise UserError("--image, --video and --audio go with --prompt, in a chat. Records name their own media.")
    if options.get("data.prompt_format") and args.chat is False:
        raise UserError("--tokenizer-prompt-format lays out a chat, so it cannot go with --no-chat.")
    if args.media_root and args.input is None:
        raise UserError("--media-root goes with --input.")
    records = None if args.input is None else list(read_records(args.input))
    if records == []:
        raise UserError(f"{args.input} has no records.")
    with joined_job(Config().replace(options).hosts) as leader:
        _generate(args, options, records, leader)
    return 0


def _generate(args: argparse.Namespace, options: dict[str, Any], records: list[Record] | None, leader: bool) -> None:
    from lmc.inference.generation_config import DecodingRequest
    from lmc.inference.sampling import Sampling
    from lmc.inference.serving import Served
    from lmc.weights.opening import open_together

    sampling = Sampling(args.temperature, args.top_k, args.top_p, args.min_p)
    request = DecodingRequest(
        args.max_new_tokens, sampling, args.repetition_penalty, args.seed, args.stop, args.batch_size
    )
    served = Served(open_together(args.model, args.base, not args.no_adapter), options)
    decoding = request.decoding if args.no_generation_config else request.for_model(served.source)
    if records is None:
        media = {kind: getattr(args, kind) for kind in MEDIA if getattr(args, kind)}
        fields = served.text_record(args.prompt, bool(media) or args.chat, args.system)
        records = [Record("The prompt", fields | media)]
        if "prompt" in records[0].value and args.chat is None and served.tokenizer.chat_template:
            log.info("Continuing the prompt as plain text. To have it answered in the model's chat format: --chat")
    root = ANYWHERE
    if args.input is not None:
        root = MediaRoot(Path(args.input).parent, Path(args.media_root) if args.media_root else None, "--media-root")
    prompts = [served.prompt(record, root) for record in records]
    if args.ignore_eos:
        prompts = [prompt._replace(stop_ids=[]) for prompt in prompts]
    if leader and len(prompts) == 1 and sys.stdout.isatty() and not args.json:
        try:
            next(served.generate(prompts, decoding, lambda news: print(printable(news), end="", flush=True)))
        finally:
            print()
        return
    for prompt, completion in zip(prompts, served.generate(prompts, decoding), strict=True):
        if leader and args.json:
            print(json.dumps(completion._asdict() | {"prompt_tokens": len(prompt.ids)}), flush=True)
        elif leader:
            print(printable(completion.text), flush=True)
