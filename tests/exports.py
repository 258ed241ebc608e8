"""Tiny models that exist only in memory, as sources to export and to generate from."""

import json

import jax
import numpy as np
from safetensors.numpy import load_file, save_file

from lmc.data.tokenizers import END, Vocabulary
from lmc.model.adapters import is_adapter
from lmc.weights.huggingface.export import export
from lmc.weights.huggingface.weight_names import place
from lmc.weights.loading import load_weights
from lmc.weights.opening import open_model
from lmc.weights.source import BaseRef, Source
from tests.support import LLAMA, MLA, build, randomized, tiny_config

LETTERS = Vocabulary("char", [ord(letter) for letter in "abcdefghijklmnopqrstuvwxyz \n:?AUSé.,"], (END,))
CONTEXT = {"model.max_positions": 32}
GPT2 = {"model.positions": "learned"}
LATENT = {name: value for name, value in LLAMA.items() if name != "model.kv_heads"} | MLA
LATENT |= {"model.rope.pairing": "adjacent"}
ROUTED = {"model.moe.experts": 4, "model.moe.expert_width": 8, "model.moe.layers": (1,)}
YARN = {"model.rope.scaling": "yarn", "model.rope.factor": 4.0, "model.rope.original_length": 8}
NORMED = LLAMA | {"model.qk_norm": True}
OLMO = NORMED | {"model.qk_norm_all_heads": True}
SPARSE = {"model.moe.experts": 4, "model.moe.shared_experts": 0}
ONE_WINDOW = {"model.window": 5, "model.window_layers": (0,)}
# A model of ours for each family of transformers.
FAMILIES = {
    "gpt2": GPT2,
    "llama": LLAMA | {"model.bias": True, "model.rope.scaling": "llama3", "model.rope.original_length": 8},
    "mistral": LLAMA | {"model.window": 5, "model.head_size": 6},
    "ministral": LLAMA | {"model.window": 5, "model.window_layers": (0,)},
    "qwen2": LLAMA | YARN | {"model.attention_bias": True, "model.attention_out_bias": False},
    "mixtral": LLAMA | {"model.moe.experts": 4, "model.moe.shared_experts": 0, "model.moe.normalize": True},
    "deepseek_v2": LATENT | ROUTED | {"model.mla.q_rank": 0, "model.moe.groups": 2, "model.moe.top_groups": 1},
    "deepseek_v3": LATENT | ROUTED | YARN | {"model.moe.router": "sigmoid", "model.mla.scale_factor": 1.2},
    "qwen3": NORMED | ONE_WINDOW,
    "qwen3_moe": NORMED | SPARSE | ROUTED,
    "gemma3_text": NORMED
    | ONE_WINDOW
    | {"model.norm_placement": "both", "model.scale_embeddings": True, "model.attention_scale": 1 / 3}
    | {"model.window_rope_base": 50, "model.tie_embeddings": True},
    "olmo2": OLMO | {"model.norm_placement": "post"},
    "olmo3": OLMO | ONE_WINDOW | YARN | {"model.norm_placement": "post"},
    "olmoe": OLMO | SPARSE | {"model.qkv_limit": 1.0},
    "smollm3": LLAMA | {"model.rope_layers": (1,)},
    "gpt_neox": {"model.positions": "rope", "model.rope.pairing": "halves", "model.rope.dim": 2}
    | {"model.parallel_branches": True},
    "gpt_oss": LLAMA
    | SPARSE
    | ONE_WINDOW
    | {"model.attention_sinks": True, "model.glu_limit": 1.0, "model.moe.biases": True, "model.moe.normalize": True},
}


def in_memory(*changes, tokenizer=LETTERS, seed=0):
    """A source with random weights, and those weights."""
    config = tiny_config(CONTEXT, *changes, vocab_size=tokenizer.vocab_size)
    params = randomized(build(config), seed)

    def read(wanted):
        return {name: place(params[name], like) for name, like in wanted.items()}

    return Source("memory", config.model, config.adapter, tokenizer, read, lambda: "0"), params


def adapted(folder, model, adapter, along=(), tokens=()):
    """Export a base to `folder`; return an adapter on it, with trained-looking values, and all its weights."""
    export(in_memory(model)[0], folder)
    base, originals = open_model(folder), in_memory(model)[1]
    options = {"init.base": str(folder), "adapter.new_tokens": len(tokens), "model.vocab_size": LETTERS.vocab_size}
    options["model.vocab_size"] += len(tokens)
    source, params = in_memory(model, adapter, options, tokenizer=LETTERS.with_tokens(tokens), seed=1)
    own = frozenset(name for name in params if is_adapter(name) or any(part in name for part in along))
    params.update({name: value for name, value in originals.items() if name not in own})
    return Source(**vars(source) | {"base": BaseRef(base.name, None, base.fingerprint()), "names": own}), params


def loaded(folder, **options):
    model, params = load_weights(open_model(folder, **options))
    return model, jax.tree.map(np.asarray, params)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, change):
    save_file(change(load_file(path)), path)
