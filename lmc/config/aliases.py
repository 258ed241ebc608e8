"""Other spellings of options: our short ones, and those of the reference systems."""

import re

# The spellings that --help shows.
COMMON = {
    # Our own
    "run-dir": "run.dir",
    "fresh": "run.fresh",
    "keep-every": "run.keep_every",
    "tensorboard": "run.tensorboard",
    "wandb": "wandb.enabled",
    "wandb-name": "wandb.name",
    "wandb-tags": "wandb.tags",
    "init-from": "init.base",
    "fork-from": "init.fork",
    "tokenizer": "data.tokenizer",
    "dropout": "model.dropout",
    "adapter": "adapter.kind",
    "objective": "objective.name",
    "teacher": "objective.teacher",
    "epochs": "optim.epochs",
    "distributed": "hosts.distributed",
    "coordinator": "hosts.coordinator",
    "num-processes": "hosts.num_processes",
    "process-id": "hosts.process_id",
    # The reference LM trainer
    "n_layer": "model.layers",
    "n_head": "model.heads",
    "n_embd": "model.width",
    "n_inner": "model.ffn_width",
    "dtype": "compute.dtype",
    "position-embeddings": "model.positions",
    "rotary-dim": "model.rope.dim",
    "q_lora_rank": "model.mla.q_rank",
    "kv_lora_rank": "model.mla.kv_rank",
    "qk_nope_head_dim": "model.mla.nope_size",
    "qk_rope_head_dim": "model.mla.rope_size",
    "v_head_dim": "model.mla.value_size",
    "attention-bias": "model.attention_bias",
    "num-shared-experts": "model.moe.shared_experts",
    "num-routed-experts": "model.moe.experts",
    "topk": "model.moe.top_k",
    "routed-scaling-factor": "model.moe.scaling_factor",
    "lmc-layer-indices": "init.layers",
    "dataset": "data.dataset",
    "data-path": "data.path",
    "batch-size": "data.batch_size",
    "tgt_len": "data.length",
    "eval_tgt_len": "data.eval_length",
    "ext_len": "data.context",
    "learning-rate": "optim.learning_rate",
    "max_step": "optim.steps",
    "warmup_step": "optim.warmup_steps",
    "eta_min": "optim.min_learning_rate",
    "weight-decay-rate": "optim.weight_decay",
    "adamw-beta1": "optim.beta1",
    "adamw-beta2": "optim.beta2",
    "adamw-eps": "optim.eps",
    "logging-frequency": "run.log_every",
    "eval-frequency": "run.eval_every",
    "save-frequency": "run.save_every",
    "model-save-dir": "run.save_dir",
    "restore-checkpoint-path": "run.restore",
    "wandb-project": "wandb.project",
    "wandb-entity": "wandb.entity",
    "wandb-group": "wandb.group",
    "wandb-run-dir": "wandb.dir",
}
MEGATRON = {
    "tensor-model-parallel-size": "mesh.tensor",
    "pipeline-model-parallel-size": "mesh.stage",
    "context-parallel-size": "mesh.context",
    "expert-model-parallel-size": "mesh.expert",
    "sequence-parallel": "mesh.sequence_parallel",
    "special-tokens": "data.special_tokens",
    "tokenizer-prompt-format": "data.prompt_format",
    "packing-buffer-size": "data.packing_buffer",
    "tokenizer-model": "data.tokenizer",
    "num-layers": "model.layers",
    "hidden-size": "model.width",
    "ffn-hidden-size": "model.ffn_width",
    "num-attention-heads": "model.heads",
    "num-query-groups": "model.kv_heads",
    "rotary-base": "model.rope.base",
    "global-batch-size": "data.batch_size",
    "train-iters": "optim.steps",
    "lr": "optim.learning_rate",
    "min-lr": "optim.min_learning_rate",
    "lr-warmup-iters": "optim.warmup_steps",
    "save": "run.dir",
    "pretrained-checkpoint": "init.base",
    # LLaVA and MIMO
    "img-h": "model.image.height",
    "img-w": "model.image.width",
    "image-size": "model.image.height",
    "patch-dim": "model.image.encoder.patch",
    "disable-vision-class-token": "model.image.encoder.drop_class_tokens",
    "max-num-tiles": "model.image.max_tiles",
    "use-thumbnail": "model.image.thumbnail",
    "use-tile-tags": "model.image.tile_tags",
    "image-tag-type": "model.image.wrapper",
    "num-frames": "model.video.frames",
    "language-huggingface-model-name-or-path": "init.base",
    "vision-huggingface-model-name-or-path": "init.image",
    "audio-encoder-model": "init.audio",
    "allow-missing-vision-projection-checkpoint": "init.allow_missing_projector",
    "decoder-seq-length": "data.length",
    "total-seq-length": "data.length",
    "num-workers": "data.workers",
    "prompt-path": "data.caption_prompts",
}
# NeMo's files put these at the top or under `model`.
NEMO = {
    "language_model_path": "init.base",
    "nemo_path": "adapter.output",
    "task_templates": "data.task_templates",
    "adapter_tuning.type": "adapter.type",
    "adapter_tuning.adapter_dim": "adapter.rank",
    "adapter_tuning.adapter_dropout": "adapter.dropout",
    "adapter_tuning.norm_position": "adapter.norm_position",
    "adapter_tuning.column_init_method": "adapter.column_init",
    "adapter_tuning.row_init_method": "adapter.row_init",
}
ALIASES = COMMON | MEGATRON | NEMO
NEMO_KEYS = ("language_model_path", "nemo_path", "task_templates", "adapter_tuning")

# Flags with no option behind them: what to do instead.
REFUSED = {
    "mem_len": "there is no recurrent memory; --ext_len adds unscored context to each window",
    "image-token-id": "media are placed by position, so a placeholder has no id; leave it out",
    "pad-token-id": "padding is masked by position, so it has no id; leave it out",
    **dict.fromkeys(
        ("use-te", "transformer-impl", "use-flash-attn", "attention-backend"),
        "XLA fuses the layers on every device, and --compute.attention chooses cudnn or splash attention",
    ),
    "use-distributed-optimizer": "--mesh.fsdp slices the optimiser's state along with the weights",
    "bf16": "use --dtype bfloat16",
    "fp16": "use --dtype float16",
    "micro-batch-size": "give --global-batch-size, and --optim.rows_per_device for a device's microbatch",
    "recompute-method": "--recompute-granularity applies to every layer",
    "recompute-num-layers": "--recompute-granularity applies to every layer",
    "load": "a run resumes from --save by itself, and --init-from starts from another model's safetensors",
    "resume": "repeating a command resumes its run, and so does lmc train RUN",
    "dataloader-save": "a checkpoint already holds the run's place in its data",
    "dataloader-seq-length": "rows always have --decoder-seq-length tokens, media included",
    "packing-seq-length": "--packing-buffer-size fills rows of --decoder-seq-length tokens",
    "use-loss-scaling": "every target weighs the same",
    "adapter_tuning.norm_type": "both are LayerNorm, which adapter.norm_position places or removes",
}
# The values at which they ask for what lmc does anyway, and so are accepted.
HARMLESS = {
    "mem_len": ("0",),
    "image-token-id": ("32000",),
    "pad-token-id": ("0",),
    "adapter_tuning.norm_type": ("mixedfusedlayernorm", "layernorm"),
}


def canonical(name: str) -> str:
    """In a flag or a key, `-` and `_` are the same, and so are capitals."""
    return name.replace("-", "_").lower()


def spellings(option: str) -> list[str]:
    return [alias for alias, name in (COMMON | MEGATRON).items() if name == option]


def with_spellings(message: str) -> str:
    """Put the flag that the user may have typed beside the first mention of each dotted name."""
    seen = set()

    def add(match: re.Match[str]) -> str:
        name, known = match[0], match[0] in seen
        seen.add(name)
        return name if known or not spellings(name) else f"{name} [--{spellings(name)[0]}]"

    return re.sub(r"(?<![\w./'-])[a-z]+(?:\.[a-z_0-9]+)+", add, message)
