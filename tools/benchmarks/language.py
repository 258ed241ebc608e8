"""Training language models, against transformers' models of the same shape. The text is random."""

import string
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.loops import train_lmc, train_torch
from benchmarks.report import Row
from benchmarks.setting import Bench
from benchmarks.turns import Side
from lmc.config.loading import read_options
from lmc.config.merging import merge

Options = dict[str, Any]
ALPHABET = string.ascii_letters + " \n.,;:!?'-&$3"
WORDS = 15_005
GPT2_DROPOUTS = ("resid_pdrop", "embd_pdrop", "attn_pdrop")
GPT2: Options = {"model.layers": 4, "model.heads": 4, "model.positions": "learned", "model.dropout": 0.0}
CHAR: Options = GPT2 | {"model.width": 128, "model.ffn_width": 512, "data.batch_size": 12, "data.length": 64}
WORD = GPT2 | {"model.width": 256, "model.ffn_width": 1024, "data.batch_size": 8, "data.length": 256}
DEEPSEEK = WORD | {
    "model.positions": "rope",
    "model.norm": "rms",
    "model.bias": False,
    "model.gated_mlp": True,
    "model.activation": "silu",
    "model.tie_embeddings": False,
    "model.mla.q_rank": 128,
    "model.mla.kv_rank": 64,
    "model.mla.nope_size": 32,
    "model.mla.rope_size": 32,
    "model.mla.value_size": 64,
    "model.moe.top_k": 2,
    "model.moe.expert_width": 512,
    "model.moe.router": "sigmoid",
    "model.moe.balance_loss": 0.01,  # keeps every expert at work
}


def char(bench: Bench) -> list[Row]:
    """GPT-2 with 4 layers of width 128 on 65 characters, 12 rows of 64"""
    return bench.race(_ours(bench, CHAR | characters(bench.scratch)), *char_peers(bench))


def char_peers(bench: Bench) -> list[Side]:
    return _peers(bench, partial(_gpt2, CHAR, len(ALPHABET)), CHAR)


def word(bench: Bench, dropout: float = 0.0) -> list[Row]:
    """GPT-2 with 4 layers of width 256 on 15,005 words, 8 rows of 256"""
    options = WORD | {"model.dropout": dropout}
    peers = _peers(bench, partial(_gpt2, options, WORDS), options)
    return bench.race(_ours(bench, options | _words(bench.scratch)), *peers)


def word_dropout(bench: Bench) -> list[Row]:
    """The same as word, with dropout 0.1"""
    return word(bench, 0.1)


def experts(bench: Bench) -> list[Row]:
    """DeepSeek-V3 with 4 layers of width 256, MLA, the top 2 of 8 experts and a shared one, 8 rows of 256"""
    few, many = (DEEPSEEK | characters(bench.scratch) | {"model.moe.experts": count} for count in (8, 32))
    peers = _peers(bench, partial(_deepseek, few), few)
    return bench.race(_ours(bench, few), _ours(bench, many, "lmc, 32 experts"), *peers)


def lora(bench: Bench, others: Sequence[Side] = ()) -> list[Row]:
    """The lora recipe (distilgpt2, rank 8 on attention, 4 rows of 128), against PEFT"""
    options = _recipe(bench, "lora")
    return bench.race(_ours(bench, options, "lmc, lora"), *others, *_peers(bench, partial(_peft, options), options))


def adapters(bench: Bench) -> list[Row]:
    """The same, beside the ia3 and houlsby recipes and training all of the model"""
    recipes = {name: _recipe(bench, name) for name in ("ia3", "houlsby")}
    recipes["all weights"] = recipes["ia3"] | {"adapter.kind": None}
    return lora(bench, [_ours(bench, options, f"lmc, {name}") for name, options in recipes.items()])


def _recipe(bench: Bench, name: str) -> Options:
    return read_options(name) | {"data.path": characters(bench.scratch)["data.path"]}


def _ours(bench: Bench, options: Options, name: str = "lmc") -> Side:
    return Side(name, partial(train_lmc, options=options, scratch=bench.scratch), keep_memory=True)


def _peers(bench: Bench, build: Any, options: Options) -> list[Side]:
    data = merge([options]).data
    draw = partial(_random_rows, (data.batch_size, data.length))
    return bench.torch_sides(partial(train_torch, build=build, draw=draw))


def characters(folder: Path) -> Options:
    path = folder / "characters.txt"
    path.write_text("".join(np.random.default_rng(0).choice(list(ALPHABET), 200_000)))
    return {"data.dataset": "text", "data.tokenizer": "char", "data.path": str(path)}


def _words(folder: Path) -> Options:
    """With the mark for the end of a line, the vocabulary has WORDS entries."""
    (folder := folder / "words").mkdir(exist_ok=True)
    rng, words = np.random.default_rng(0), [f"w{number}" for number in range(WORDS - 1)]
    for split, lines in (("train", 16), ("valid", 1), ("test", 1)):
        (folder / f"{split}.txt").write_text("".join(" ".join(rng.permutation(words)) + "\n" for _ in range(lines)))
    return {"data.dataset": "wt2", "data.path": str(folder)}


def _random_rows(shape: tuple[int, int], model: Any) -> dict[str, Any]:
    import torch

    tokens = torch.randint(model.config.vocab_size, shape)
    return {"input_ids": tokens, "labels": tokens}


def _gpt2(options: Options, vocabulary: int) -> Any:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=vocabulary,
        n_positions=options["data.length"],
        n_layer=options["model.layers"],
        n_head=options["model.heads"],
        n_embd=options["model.width"],
        n_inner=options["model.ffn_width"],
        **dict.fromkeys(GPT2_DROPOUTS, options["model.dropout"]),
    )
    return GPT2LMHeadModel(config)


def _deepseek(options: Options) -> Any:
    from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

    config = DeepseekV3Config(
        vocab_size=len(ALPHABET),
        num_hidden_layers=options["model.layers"],
        num_attention_heads=options["model.heads"],
        num_key_value_heads=options["model.heads"],
        hidden_size=options["model.width"],
        q_lora_rank=options["model.mla.q_rank"],
        kv_lora_rank=options["model.mla.kv_rank"],
        qk_nope_head_dim=options["model.mla.nope_size"],
        qk_rope_head_dim=options["model.mla.rope_size"],
        v_head_dim=options["model.mla.value_size"],
        n_routed_experts=options["model.moe.experts"],
        num_experts_per_tok=options["model.moe.top_k"],
        moe_intermediate_size=options["model.moe.expert_width"],
        n_shared_experts=1,
        first_k_dense_replace=0,
        n_group=1,
        topk_group=1,
    )
    return DeepseekV3ForCausalLM(config)


def _peft(options: Options) -> Any:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(options["init.base"], **dict.fromkeys(GPT2_DROPOUTS, 0.0))
    adapter = merge([options]).adapter
    return get_peft_model(
        base, LoraConfig(r=adapter.size, target_modules=["c_attn", "attn.c_proj"], fan_in_fan_out=True)
    )
