"""The architecture. Together with the adapter, it alone fixes the parameter tree."""

from typing import Any, Literal, Self

from pydantic import model_validator

from lmc.config.layers import LayerSpec, NormPlacement
from lmc.config.media import Activation, AudioConfig, ImageConfig, VideoConfig
from lmc.config.rope import RopeConfig
from lmc.config.section import OpenSection, Section, option

MAX_LAYERS = 1024
MAX_SIZE = 2**24
# Options that change how a model trains, but not what given weights compute.
TRAINING_ONLY: tuple[str, ...] = ("dropout", "attention_dropout", "embedding_dropout", "init_std", "zero_init_outputs")
TRAINING_ONLY += ("moe.balance_loss", "moe.bias_rate", "moe.z_loss", "mtp_depth", "mtp_weight")


def check_layers(name: str, chosen: tuple[int, ...] | None, layers: int) -> None:
    """Refuse a list of layer numbers that repeats one or names one that the model lacks."""
    for index in chosen or ():
        if not 0 <= index < layers:
            raise ValueError(f"{name} names layer {index}, but the model's layers are numbered 0 to {layers - 1}")
    if chosen and len(set(chosen)) < len(chosen):
        raise ValueError(f"{name} names a layer twice")


class MlaConfig(Section):
    q_rank: int = option(8, "Width of the query latent; 0 projects queries directly", ge=0, le=MAX_SIZE)
    kv_rank: int = option(8, "Width of the key/value latent", gt=0, le=MAX_SIZE)
    nope_size: int = option(64, "Unrotated values in each query and key head", gt=0, le=MAX_SIZE)
    rope_size: int = option(64, "Rotated values in each query head, and in the key that heads share", gt=0, le=MAX_SIZE)
    value_size: int = option(64, "Values in each value head", gt=0, le=MAX_SIZE)
    scale_factor: float = option(1.0, "Multiplies the scores, as DeepSeek's YaRN does", gt=0)
    layers: tuple[int, ...] | None = option(None, "Layers with latent attention; default all")


class MoeConfig(Section):
    experts: int = option(0, "Routed experts; 0 keeps the MLPs dense", ge=0, le=2**16)
    shared_experts: int = option(1, "Experts that every token passes through", ge=0, le=2**16)
    top_k: int = option(0, "Routed experts per token; 0 means 2", ge=0)
    expert_width: int | None = option(None, "Hidden units in one expert; default model.ffn_width", gt=0, le=MAX_SIZE)
    biases: bool = option(False, "Biases in the router and in the experts' projections")
    scaling_factor: float = option(1.0, "Multiplies the routed experts' output", gt=0)
    router: Literal["softmax", "sigmoid"] = option("softmax", "How router logits become scores")
    normalize: bool | None = option(
        None, "Rescale the chosen scores to sum to 1; default on for sigmoid with top_k > 1"
    )
    groups: int = option(1, "Equal groups into which the routed experts fall", gt=0)
    top_groups: int | None = option(None, "Groups within which a token may choose; default all", gt=0)
    balance_loss: float = option(0.0, "Weight of each layer's load-balance loss", ge=0)
    z_loss: float = option(0.0, "Weight of each layer's mean squared logsumexp of router logits; try 1e-3", ge=0)
    bias_rate: float = option(0.0, "Step by which a per-expert bias moves towards an even load", ge=0)
    layers: tuple[int, ...] | None = option(None, "Layers with experts; default all")

    @property
    def chosen(self) -> int:
        """Routed experts per token."""
        return self.top_k or min(2, self.experts)

    @property
    def limits_groups(self) -> bool:
        """Whether a token may choose within only some of the groups."""
        return (self.top_groups or self.groups) < self.groups

    @property
    def normalizes(self) -> bool:
        return self.router == "sigmoid" and self.chosen > 1 if self.normalize is None else self.normalize

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.top_k > self.experts:
            raise ValueError(f"model.moe.top_k is {self.top_k}, more than the {self.experts} of model.moe.experts")
        if self.experts % self.groups:
            raise ValueError(f"model.moe.experts ({self.experts}) must divide by model.moe.groups ({self.groups})")
        top_groups = self.top_groups or self.groups
        if top_groups > self.groups:
            raise ValueError(f"model.moe.top_groups ({top_groups}) exceeds model.moe.groups ({self.groups})")
        if self.chosen > (reachable := top_groups * self.experts // self.groups):
            raise ValueError(f"model.moe.top_k is {self.chosen}, but model.moe.top_groups hold {reachable} experts")
        if self.normalize and self.chosen == 1:
            raise ValueError("model.moe.normalize makes a lone expert's weight 1, so a top-1 router could not learn")
        return self


class ModelConfig(OpenSection):
    section = "model"
    layers: int = option(12, "Transformer blocks", gt=0, le=MAX_LAYERS)
    heads: int = option(10, "Attention heads", gt=0, le=2**16)
    width: int = option(500, "Width of the residual stream", gt=0, le=MAX_SIZE)
    ffn_width: int = option(1000, "Hidden units in an MLP", gt=0, le=MAX_SIZE)
    kv_heads: int | None = option(None, "Key/value heads, for grouped-query attention; default model.heads", gt=0)
    head_size: int | None = option(None, "Values in an ordinary head; default width / heads", gt=0, le=MAX_SIZE)
    vocab_size: int | None = option(
        None, "Rows of the embedding table; default the tokenizer's size", gt=0, le=MAX_SIZE
    )
    max_positions: int | None = option(None, "Context length; default that of a training row", gt=0, le=MAX_SIZE)
    positions: Literal["sinusoidal", "learned", "rope", "none"] = option(
        "sinusoidal", "How the model knows the order of tokens"
    )
    rope_layers: tuple[int, ...] | None = option(None, "Layers whose queries and keys rotate; default all")
    attention: str | None = option(
        None, "Kind of attention; default mla if a model.mla option is given", kind="attention"
    )
    ffn: str | None = option(None, "Kind of feed-forward layer; default moe if there are experts", kind="ffn")
    window: int | None = option(None, "Attend only to this many latest tokens", gt=0)
    window_layers: tuple[int, ...] | None = option(None, "Layers that have that window; default all")
    window_rope_base: float | None = option(None, "Rotary base of those layers, which then do not stretch", gt=1)
    qk_norm: bool = option(False, "RMS-normalise each ordinary query and key head")
    qk_norm_all_heads: bool = option(False, "That norm spans all heads together, with gains for each")
    qkv_limit: float | None = option(None, "Clamp ordinary queries, keys and values to plus or minus this", gt=0)
    attention_scale: float | None = option(None, "Multiplies the scores; default 1 / sqrt(head size)", gt=0)
    attention_sinks: bool = option(False, "A learned score for each head, whose share of the softmax goes to no token")
    parallel_branches: bool = option(False, "Attention and the feed-forward layer both read the block's input")
    norm: Literal["layer", "rms"] = option("layer", "LayerNorm or RMSNorm")
    norm_placement: NormPlacement = option("pre", "Normalise each sublayer's input, its output, or both")
    norm_eps: float = option(1e-5, "Added to the variance in norms", gt=0)
    activation: Activation = option("gelu_tanh", "Activation in MLPs and experts; relu2 is squared ReLU")
    gated_mlp: bool = option(False, "Multiply the activation by a second projection, as in SwiGLU")
    glu_limit: float | None = option(None, "Cap the gate at this; clamp the other projection to it, and add 1", gt=0)
    bias: bool = option(True, "Biases in LayerNorm, ordinary attention and dense MLPs")
    attention_bias: bool | None = option(None, "Biases in attention; default model.bias if ordinary, off if latent")
    attention_out_bias: bool | None = option(None, "Bias in attention's output; default model.attention_bias")
    scale_embeddings: bool = option(False, "Multiply embeddings by sqrt(width), as sinusoidal positions always do")
    tie_embeddings: bool = option(True, "Use the embedding table as the output head")
    head_bias: bool = option(False, "Add a bias to the logits of an untied head")
    logit_cap: float | None = option(None, "Keep the logits within plus or minus this, by a tanh", gt=0)
    dropout: float = option(0.1, "Dropout on embeddings, attention weights and residual branches", ge=0, lt=1)
    attention_dropout: float | None = option(None, "Overrides model.dropout for attention weights", ge=0, lt=1)
    embedding_dropout: float | None = option(None, "Overrides model.dropout for embeddings", ge=0, lt=1)
    init_std: float = option(0.02, "Deviation of initial weights", gt=0)
    zero_init_outputs: bool = option(False, "Start output projections and an untied head at zero")
    mtp_depth: int = option(0, "Further tokens that training predicts, each by one more block", ge=0, le=16)
    mtp_weight: float = option(0.1, "Weight of the mean loss of those further tokens", gt=0)
    rope: RopeConfig = RopeConfig()
    mla: MlaConfig = MlaConfig()
    moe: MoeConfig = MoeConfig()
    image: ImageConfig = ImageConfig()
    video: VideoConfig = VideoConfig()
    audio: AudioConfig = AudioConfig()

    @property
    def slot_tokens(self) -> dict[str, int]:
        """The features that one slot of `Batch.media` yields, for each modality that the model reads."""
        tokens = {}
        if self.image.on:
            tokens = {"image": self.image.tokens(), "video": self.image.tokens(pool=1 + self.video.pool)}
        if self.audio.on:
            tokens["audio"] = self.audio.window_tokens * len(self.audio.encoders)
        return tokens

    @property
    def mla_layers(self) -> tuple[int, ...]:
        latent = self.attention == "mla" if self.attention else bool(self.mla.model_fields_set)
        return self._or_all(self.mla.layers) if latent else ()

    @property
    def moe_layers(self) -> tuple[int, ...]:
        return self._or_all(self.moe.layers) if self.moe.experts else ()

    @property
    def ordinary_head_size(self) -> int:
        return self.head_size or self.width // self.heads

    @property
    def attention_dropout_rate(self) -> float:
        return self.dropout if self.attention_dropout is None else self.attention_dropout

    def _or_all(self, chosen: tuple[int, ...] | None) -> tuple[int, ...]:
        return tuple(range(self.layers)) if chosen is None else chosen

    def attention_biases(self, default: bool) -> tuple[bool, bool]:
        """Whether attention's input projections have a bias, and whether its output has."""
        bias = default if self.attention_bias is None else self.attention_bias
        return bias, bias if self.attention_out_bias is None else self.attention_out_bias

    def layer_specs(self) -> list[LayerSpec]:
        """With `mla.layers` or `moe.layers`, the layers that they leave out are ordinary and dense."""
        specs, latent, routed = [], self.mla_layers, self.moe_layers
        other = "ordinary" if self.attention in (None, "mla") else str(self.attention)
        dense = self.ffn if self.ffn and not self.moe.experts else "mlp"
        qk_norm: Any = ("all heads" if self.qk_norm_all_heads else "each head") if self.qk_norm else None
        for layer in range(self.layers):
            attention = "mla" if layer in latent else other
            ffn = (self.ffn or "moe") if layer in routed else dense
            window = self.window if layer in self._or_all(self.window_layers) else None
            rotates = self.positions == "rope" or (layer in latent and self.positions != "none")
            rope = self.rope if rotates and layer in self._or_all(self.rope_layers) else None
            if rope and window and self.window_rope_base:
                rope = RopeConfig(dim=rope.dim, base=self.window_rope_base, pairing=rope.pairing)
            specs.append(LayerSpec(attention, ffn, window, rope, self.norm_placement, qk_norm, self.parallel_branches))
        return specs

    def implied(self) -> dict[str, Any]:
        """What follows from the options that were given or left out, spelt the one way in which it is saved."""
        attention = "mla" if self.mla_layers else "ordinary" if self.attention in (None, "mla") else self.attention
        return {"attention": attention, "ffn": None if self.ffn in ("mlp", "moe") else self.ffn} | self.plugin_values()

    def without_mtp(self) -> Self:
        """The model that scores, generates and is exported. Only training runs the MTP modules."""
        return (
            self.replace({"mtp_depth": 0, "mtp_weight": self.field("mtp_weight").default}) if self.mtp_depth else self
        )

    def explicit(self) -> Self:
        """The same model, as it must be before every option is written to a file."""
        return self.replace(self.implied())

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_layers("model.mla.layers", self.mla.layers, self.layers)
        check_layers("model.moe.layers", self.moe.layers, self.layers)
        check_layers("model.window_layers", self.window_layers, self.layers)
        check_layers("model.rope_layers", self.rope_layers, self.layers)
        if self.ffn == ("mlp" if self.moe.experts else "moe"):
            raise ValueError(f"model.ffn {self.ffn} needs model.moe.experts {'0' if self.moe.experts else 'above 0'}")
        if self.head_bias and self.tie_embeddings:
            raise ValueError("model.head_bias needs an untied head: set model.tie_embeddings to false")
        if self.head_bias and self.logit_cap:
            raise ValueError("model.logit_cap cannot apply to a head with model.head_bias")
        if self.rope.dim and self.positions != "rope":
            raise ValueError(f"model.rope.dim needs model.positions rope, not {self.positions}")
        if self.positions == "sinusoidal" and self.width % 2:
            raise ValueError(f"sinusoidal positions need an even model.width; got {self.width}")
        if self.mla.rope_size % 2:
            raise ValueError(f"model.mla.rope_size must be even, as values rotate in pairs; got {self.mla.rope_size}")
        if self.mla_layers:
            self.rope.check_size(self.mla.rope_size)
        if len(self.mla_layers) < self.layers:
            self._check_ordinary_attention()
        return self

    def _check_ordinary_attention(self) -> None:
        if self.head_size is None and self.width % self.heads:
            raise ValueError(f"model.width ({self.width}) must divide by model.heads ({self.heads})")
        if self.heads % (self.kv_heads or self.heads):
            raise ValueError(f"model.heads ({self.heads}) must divide by model.kv_heads ({self.kv_heads})")
        size = self.ordinary_head_size
        if self.rope.dim > size:
            raise ValueError(f"model.rope.dim ({self.rope.dim}) exceeds the head size ({size})")
        if self.positions == "rope" and not self.rope.dim and size % 2:
            raise ValueError(f"a head of {size} values cannot rotate in pairs: give an even model.rope.dim")
        if self.positions == "rope":
            self.rope.check_size(self.rope.dim or size)

    def check_complete(self) -> None:
        """The checks that must wait until a base has supplied the architecture."""
        self.image.check("model.image")
        self.audio.check("model.audio")
        if 0 in self.slot_tokens.values():
            raise ValueError("model.video.pool needs frames of at least 2 x 2 tokens")
        latent = len(self.mla_layers)
        rotates = self.positions == "rope" or (latent and self.positions != "none")
        self.refuse_unused(
            "model.",
            ("image.* video.*", self.image.on, "model.image.encoder.kind or init.image"),
            ("audio.*", self.audio.on, "model.audio.encoder.kind or init.audio"),
            ("moe.*", self.moe.experts, "model.moe.experts above 0"),
            ("moe.groups", self.moe.top_groups, "model.moe.top_groups"),
            ("mla.*", latent, "model.attention mla"),
            ("rope.* rope_layers window_rope_base", rotates, "model.positions rope"),
            ("mtp_weight", self.mtp_depth, "model.mtp_depth above 0"),
            ("window_*", self.window, "model.window"),
            ("qk_norm_all_heads", self.qk_norm, "model.qk_norm"),
            ("qkv_limit", any(spec.attention == "ordinary" for spec in self.layer_specs()), "ordinary attention"),
            ("glu_limit", self.gated_mlp, "model.gated_mlp"),
            ("scale_embeddings", self.positions != "sinusoidal", "model.positions learned, rope or none"),
            ("kv_heads head_size qk_norm rope.dim", latent < self.layers, "a layer with ordinary attention"),
        )
