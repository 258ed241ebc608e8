"""DPO with LoRA, against TRL's trainer. The pairs are random words."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.loops import ENDLESS, LEARNING_RATE, train_lmc
from benchmarks.report import Row
from benchmarks.setting import Bench
from benchmarks.turns import Clock, Side
from lmc.config.loading import read_options
from lmc.config.merging import merge

WORDS = [" the", " cat", " sat", " on", " a", " mat", " and", " dog"]  # each is one token
PAIRS, PROMPT, ANSWER = 4, 32, 32  # in a step; and in tokens, with the end token


def dpo(bench: Bench) -> list[Row]:
    """The dpo recipe (distilgpt2, rank 8 on attention) on 4 pairs of 32 + 32 tokens, against TRL"""
    rng, path = np.random.default_rng(0), bench.scratch / "pairs.jsonl"
    sizes = {"prompt": PROMPT, "chosen": ANSWER - 1, "rejected": ANSWER - 1}
    records = [{name: "".join(rng.choice(WORDS, size)) for name, size in sizes.items()} for _ in range(256)]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    options = read_options("dpo")
    options |= {"data.path": str(path), "data.batch_size": PAIRS, "data.length": 2 * (PROMPT + ANSWER)}
    ours = Side("lmc", partial(train_lmc, options=options, scratch=bench.scratch), keep_memory=True)
    return bench.race(ours, *bench.torch_sides(partial(_trl, options=options, records=records, folder=bench.scratch)))


def _trl(clock: Clock, options: dict[str, Any], records: list[Any], folder: Path, compiled: bool) -> None:
    """It recomputes no layer, although by default it would, since lmc's side does not."""
    import datasets
    import peft
    import torch
    import transformers
    import trl

    class Ticks(transformers.TrainerCallback):
        def on_train_begin(self, *args: Any, **others: Any) -> None:
            clock.start(settle=torch.cuda.synchronize if gpu else lambda: None)

        def on_step_end(self, *args: Any, **others: Any) -> None:
            clock.tick(PAIRS * 2 * (PROMPT + ANSWER))

    gpu, config = torch.cuda.is_available(), merge([options])
    settings = trl.DPOConfig(
        str(folder / "trl"),
        per_device_train_batch_size=PAIRS,
        max_steps=ENDLESS,
        learning_rate=LEARNING_RATE,
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        bf16=gpu,
        use_cpu=not gpu,
        torch_compile=compiled,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trl.DPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(config.init.base),
        args=settings,
        train_dataset=datasets.Dataset.from_list(records),
        peft_config=peft.LoraConfig(
            r=config.adapter.size, target_modules=["c_attn", "attn.c_proj"], fan_in_fan_out=True
        ),
        callbacks=[Ticks()],
    ).train()
