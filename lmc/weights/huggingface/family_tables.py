"""Where each family of transformers keeps each of our parameters."""

from lmc.config import ModelConfig
from lmc.weights.huggingface.tables import Entry, Table


def _layers(prefix: str, table: Table) -> Table:
    return {
        f"layers.#.{ours}": f"{prefix}.#.{theirs}"
        if isinstance(theirs, str)
        else theirs._replace(name=f"{prefix}.#.{theirs.name}")
        for ours, theirs in table.items()
    }


def _mlp(ours: str, theirs: str, names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")) -> Table:
    return {f"{ours}.{part}": f"{theirs}.{name}" for part, name in zip(("gate", "up", "down"), names, strict=True)}


def gpt2_table(model: ModelConfig) -> Table:
    block: Table = {
        "attention_norm": "ln_1",
        **{f"attention.{part}": Entry("attn.c_attn", inputs_first=True) for part in ("query", "key", "value")},
        "attention.out": Entry("attn.c_proj", inputs_first=True),
        "ffn_norm": "ln_2",
        "ffn.up": Entry("mlp.c_fc", inputs_first=True),
        "ffn.down": Entry("mlp.c_proj", inputs_first=True),
    }
    ends = {"embed": "transformer.wte", "positions": "transformer.wpe", "final_norm": "transformer.ln_f"}
    return {**ends, "head": "lm_head", **_layers("transformer.h", block)}


def llama_table(model: ModelConfig, changes: Table | None = None) -> Table:
    block: Table = {
        "attention_norm": "input_layernorm",
        **{f"attention.{part}": f"self_attn.{part[0]}_proj" for part in ("query", "key", "value", "out")},
        "ffn_norm": "post_attention_layernorm",
        **_mlp("ffn", "mlp"),
        **(changes or {}),
    }
    ends = {"embed": "model.embed_tokens", "final_norm": "model.norm", "head": "lm_head"}
    return {**ends, **_layers("model.layers", block)}


def mixtral_table(model: ModelConfig) -> Table:
    experts = _mlp("ffn.experts", "block_sparse_moe.experts.*", ("w1", "w3", "w2"))
    return llama_table(model, {"ffn.router": "block_sparse_moe.gate", **experts})


def deepseek_table(model: ModelConfig) -> Table:
    block: Table = {
        "attention.query_down": "self_attn.q_a_proj",
        "attention.query_norm": "self_attn.q_a_layernorm",
        "attention.query": "self_attn.q_b_proj" if model.mla.q_rank else "self_attn.q_proj",
        "attention.kv_down": "self_attn.kv_a_proj_with_mqa",
        "attention.kv_norm": "self_attn.kv_a_layernorm",
        **{f"attention.{part}": Entry("self_attn.kv_b_proj", by_head=True) for part in ("key", "value")},
        "ffn.router": "mlp.gate",
        "ffn.router.balance_bias": "mlp.gate.e_score_correction_bias",
        **_mlp("ffn.experts", "mlp.experts.*"),
        **_mlp("ffn.shared", "mlp.shared_experts"),
    }
    return llama_table(model, block)
