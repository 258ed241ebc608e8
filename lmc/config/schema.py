"""The whole configuration of a run."""

from typing import Any, Literal, Self

from pydantic import model_validator

from lmc.config.adapter import AdapterConfig
from lmc.config.answers import AnswersConfig
from lmc.config.data import DataConfig
from lmc.config.model import ModelConfig, check_layers
from lmc.config.section import OpenSection, Section, option, setting

DType = Literal["float32", "bfloat16", "float16"]
QUANTIZED = ("int8", "nf4")
MAX_STEPS = 2**31 - 1


class InitConfig(Section):
    base: str | None = setting(None, "Start from this model: a run folder, a Hugging Face folder or a hub name")
    fork: str | None = setting(None, "RUN@STEP: go on from that run's whole state, under its options and those given")
    layers: tuple[int, ...] = option((), "Layers of init.base that are drawn afresh, and that alone train")
    redraw: Literal["attention", "ffn", "both"] | None = option(
        None, "Part of those layers to draw afresh; default the part that MLA or MoE options change, else both"
    )
    upcycle: bool = option(False, "Turn a dense init.base into an MoE, whose experts start as copies of its MLPs")
    image: tuple[str, ...] = option((), "A model for each vision tower to come from, instead of init.base")
    audio: tuple[str, ...] = option((), "A model for each audio encoder to come from, instead of init.base")
    projector: str | None = option(None, "A model for the projectors to come from, instead of init.base")
    base_media: bool = option(True, "Take the encoders and projectors of init.base too, and not its decoder alone")
    allow_missing_projector: bool = setting(False, "Among pretrained parts, draw a projector that no model supplies")
    seed: int | None = option(None, "Seed of the initial weights alone; default seed", ge=0, lt=2**32)


AttentionKernel = Literal[
    "auto", "plain", "blockwise", "splash", "splash-1024", "splash-2048", "cudnn", "cudnn-packed", "cudnn-masked"
]


class ObjectiveConfig(OpenSection):
    section = "objective"
    name: str = option("next_token", "What is minimised", kind="objective")
    teacher: str | None = setting(None, "The model to distil: a run folder, a Hugging Face folder or a hub name")


class OptimConfig(OpenSection):
    section = "optim"
    name: str = option("adamw", "Optimiser; muon leaves all but the layers' matrices to AdamW", kind="optimizer")
    learning_rate: float | None = option(None, "Peak rate; default 2.5e-4, the adapter's own, or 0.1 for sgd", gt=0)
    muon_learning_rate: float = option(0.015, "Muon's peak rate", gt=0)
    muon_momentum: float = option(0.95, "Muon's momentum", ge=0, lt=1)
    sgd_momentum: float = option(0.9, "SGD's momentum; 0 is plain SGD", ge=0, lt=1)
    rate_scales: tuple[str, ...] = option((), "PATTERN=FACTOR items that multiply the rate of matching parameters")
    weight_decay: float = option(0.01, "Decay of matrices and embeddings; gains and biases never decay", ge=0)
    beta1: float = option(0.9, "Decay of the first moment", ge=0, lt=1)
    beta2: float = option(0.999, "Decay of the second moment", ge=0, lt=1)
    eps: float = option(1e-8, "Added to AdamW's denominator", gt=0)
    clip_norm: float = option(1.0, "Largest global gradient norm; 0 turns clipping off", ge=0)
    z_loss: float = option(0.0, "Weight of the mean squared logsumexp of the output logits; try 1e-4", ge=0)
    qk_clip: float | None = option(None, "Shrink the weights of a head whose scores pass this; try 100", gt=0)
    mup_base_width: int | None = option(None, "Use muP: the width that rates and model.init_std are given for", gt=0)
    train: tuple[str, ...] = option((), "Patterns of parameters that train along with an adapter or redrawn layers")
    freeze: tuple[str, ...] = option((), "Patterns of parameters that do not train")
    steps: int | None = setting(None, "Length of the run in steps; default 500,000", gt=0, le=MAX_STEPS)
    epochs: float | None = setting(None, "Length of the run in passes over the data", gt=0, le=MAX_STEPS)
    schedule: Literal["cosine", "wsd", "constant"] = setting(
        "cosine", "After warm-up: cosine decay, stable then linear decay, or no decay"
    )
    warmup_steps: int | None = setting(None, "Steps of warm-up; default 2,000, or a tenth of a shorter run", ge=0)
    min_learning_rate: float = setting(1e-8, "The rate at the end; other rates fall in proportion", ge=0)
    decay_fraction: float = setting(0.2, "Share of the run over which wsd decays", ge=0, le=1)
    accumulate: int = setting(1, "Microbatches into which a step's batch is cut", gt=0)
    rows_per_device: int | None = setting(
        None, "Most rows that a device runs at once. optim.accumulate then follows from the mesh", gt=0
    )
    max_bad_steps: int = setting(20, "Stop after this many non-finite gradients in a row", gt=0)

    @property
    def scales(self) -> dict[str, float]:
        return {item.rpartition("=")[0]: float(item.rpartition("=")[2]) for item in self.rate_scales}

    @model_validator(mode="after")
    def _check(self) -> Self:
        try:
            sound = all(pattern and 0 <= factor < float("inf") for pattern, factor in self.scales.items())
        except ValueError:
            sound = False
        if not sound:
            raise ValueError("optim.rate_scales takes PATTERN=FACTOR items, such as embed=10")
        if self.steps and self.epochs:
            raise ValueError("give optim.steps or optim.epochs, not both")
        if self.learning_rate and self.min_learning_rate > self.learning_rate:
            raise ValueError("optim.min_learning_rate exceeds optim.learning_rate")
        if self.steps and self.warmup_steps and self.warmup_steps > self.steps:
            raise ValueError(f"optim.warmup_steps ({self.warmup_steps}) exceeds optim.steps ({self.steps})")
        if self.mup_base_width and self.name not in ("adamw", "muon"):
            raise ValueError(f"optim.mup_base_width has rules for adamw and muon, and none for {self.name}")
        self.refuse_unused(
            "optim.",
            ("muon_*", self.name == "muon", "optim.name muon"),
            ("sgd_momentum", self.name == "sgd", "optim.name sgd"),
            ("beta1 beta2 eps", self.name != "sgd", "optim.name adamw or muon"),
            ("decay_fraction", self.schedule == "wsd", "optim.schedule wsd"),
            ("min_learning_rate", self.schedule != "constant", "optim.schedule cosine or wsd"),
        )
        return self


class ComputeConfig(Section):
    dtype: DType | None = setting(None, "Type of activations; default bfloat16 on accelerators and float32 on CPUs")
    frozen_dtype: Literal["float32", "bfloat16", "int8", "nf4"] = option(
        "float32", "Type in which frozen matrices are held; the last two quantise an adapter's base"
    )
    remat: Literal["none", "matmuls", "full"] = setting(
        "none", "Recompute blocks in the backward pass: all but their matrix products, or fully"
    )
    remat_keep: tuple[Literal["qkv", "attention", "out", "mlp"], ...] = setting(
        (), "With compute.remat full, results that a layer keeps all the same"
    )
    remat_offload: tuple[Literal["input", "qkv", "attention", "out", "mlp"], ...] = setting(
        (), "With compute.remat full, results that a layer keeps in the host's memory"
    )
    remat_image: Literal["none", "matmuls", "full"] = setting("none", "The same for the vision towers")
    remat_audio: Literal["none", "matmuls", "full"] = setting("none", "The same for the audio encoders")
    remat_projectors: bool = setting(False, "Recompute the projectors in the backward pass")
    scan_layers: bool = setting(False, "Compile each run of like layers once, at the cost of a copy of their weights")
    attention: AttentionKernel = setting("auto", "Attention kernel; auto takes the fastest that proves right")
    encoder_attention: AttentionKernel | None = setting(None, "The same for the encoders; default compute.attention")
    experts: Literal["auto", "tiled", "batched", "megablox", "tokamax"] = setting(
        "auto", "Kernel for the routed experts"
    )
    exchange: Literal["auto", "gather", "ragged"] = setting("auto", "How tokens reach the experts under mesh.expert")

    def chosen_dtype(self, accelerator: bool) -> DType:
        return self.dtype or ("bfloat16" if accelerator else "float32")


class MeshConfig(Section):
    data: int | None = setting(None, "Replicas; default all the devices that the other axes leave", gt=0)
    fsdp: int = setting(1, "Devices that share the rows and each hold a slice of every weight", gt=0)
    tensor: int = setting(1, "Devices that split heads, hidden units and the vocabulary", gt=0)
    expert: int = setting(1, "Devices that split the routed experts", gt=0)
    context: int = setting(1, "Devices that split each row's tokens", gt=0)
    stage: int = setting(1, "Pipeline stages", gt=0)
    sequence_parallel: bool = setting(False, "Between sublayers, also split tokens over the tensor axis")
    microbatches: int | None = setting(None, "Microbatches in the pipeline; default mesh.stage", gt=0)
    shrink: bool = setting(False, "Where the devices are too few, shrink mesh.fsdp and then mesh.expert to fit them")


class HostsConfig(Section):
    distributed: bool = setting(False, "Find the other hosts on a TPU pod, or under Slurm or Open MPI")
    coordinator: str | None = setting(None, "HOST:PORT of process 0")
    num_processes: int | None = setting(None, "Processes in the job", gt=0)
    process_id: int | None = setting(None, "This process's number, from 0", ge=0)
    heartbeat_seconds: int = setting(100, "The job ends when a host has been silent this long", gt=0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        given = [value is not None for value in (self.coordinator, self.num_processes, self.process_id)]
        if any(given) and not all(given) and not self.distributed:
            raise ValueError("give hosts.coordinator, hosts.num_processes and hosts.process_id together")
        if self.num_processes and self.process_id is not None and self.process_id >= self.num_processes:
            raise ValueError(f"hosts.process_id must be below hosts.num_processes ({self.num_processes})")
        host, _, port = (self.coordinator or "host:1").rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 65536):
            raise ValueError(f"hosts.coordinator must be HOST:PORT; got {self.coordinator}")
        joins = self.distributed or self.coordinator
        self.refuse_unused("hosts.", ("heartbeat_seconds", joins, "hosts.distributed or hosts.coordinator"))
        return self


class RunConfig(OpenSection):
    section = "run"
    dir: str | None = setting(None, "The run's folder; default one under run.save_dir, named after what it trains")
    save_dir: str = setting("artifacts/", "Where run folders go")
    restore: str | None = setting(None, "A run or checkpoint to continue, if the run's folder has no checkpoint")
    fresh: bool = setting(False, "Move an existing run aside and start again")
    log_every: int = setting(200, "Steps between lines of metrics", gt=0)
    eval_every: int = setting(4000, "Steps between evaluations", gt=0)
    save_every: int = setting(4000, "Steps between checkpoints", gt=0)
    save_minutes: float = setting(30.0, "Also save once this long has passed since the last save; 0 never", ge=0)
    watchdog_minutes: float = setting(30.0, "Exit with status 75 when training stalls for this long; 0 never", ge=0)
    keep_every: int | None = setting(None, "Besides best and last, keep a checkpoint every so many steps", gt=0)
    keep_steps: tuple[int, ...] = setting((), "Also keep the checkpoints of these steps")
    eval_batches: int | None = setting(None, "Cap on the batches of an evaluation during training", gt=0)
    probes: tuple[str, ...] = setting((), "Probes, which log numbers about the model as it trains", kind="probe")
    plugin_code: tuple[str, ...] = option(
        (), "Hashes of the code of the plug-ins that began the run; lmc fills them in"
    )
    probe_every: int | None = setting(None, "Steps between probes; default run.log_every", gt=0)
    profile: tuple[int, ...] = setting((), "First and last step of a profiler trace")
    tensorboard: bool = setting(False, "Also write TensorBoard events")
    sample_prompt: str | None = setting(None, "At the end, print the best checkpoint's continuation of this text")

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.refuse_unused("run.", ("probe_every", self.probes, "run.probes"))
        if min(self.keep_steps, default=1) < 1:
            raise ValueError("run.keep_steps takes steps counted from 1")
        if self.profile and not (len(self.profile) == 2 and 1 <= self.profile[0] <= self.profile[1]):
            raise ValueError("run.profile takes a first and a last step, counted from 1")
        return self


class WandbConfig(Section):
    enabled: bool | None = setting(None, "Log to Weights & Biases; default on if another wandb option is given")
    project: str = setting("GPT2-Wikitext103", "W&B project")
    entity: str = setting("", "W&B user or team")
    group: str = setting("", "W&B group")
    name: str = setting("", "The run's name in W&B; default its folder's")
    tags: tuple[str, ...] = setting((), "W&B tags")
    dir: str = setting(".wandb", "Folder for W&B's own files")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not all(0 < len(tag) <= 64 for tag in self.tags):
            raise ValueError("wandb.tags have 1 to 64 characters each")
        return self

    @property
    def on(self) -> bool:
        return bool(self.model_fields_set - {"enabled"}) if self.enabled is None else self.enabled


class Config(Section):
    seed: int = option(0, "Seed of the initial weights, the data order and dropout", ge=0, lt=2**32)
    model: ModelConfig = ModelConfig()
    adapter: AdapterConfig = AdapterConfig()
    init: InitConfig = InitConfig()
    data: DataConfig = DataConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    optim: OptimConfig = OptimConfig()
    compute: ComputeConfig = ComputeConfig()
    mesh: MeshConfig = MeshConfig()
    hosts: HostsConfig = HostsConfig()
    run: RunConfig = RunConfig()
    answers: AnswersConfig = AnswersConfig()
    wandb: WandbConfig = WandbConfig()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.data.batch_size % self.optim.accumulate:
            raise ValueError(
                f"data.batch_size ({self.data.batch_size}) must divide by optim.accumulate ({self.optim.accumulate})"
            )
        if self.optim.rows_per_device and self.optim.accumulate > 1:
            raise ValueError("give optim.rows_per_device or optim.accumulate, not both")
        if both := set(self.compute.remat_keep) & set(self.compute.remat_offload):
            raise ValueError(f"{min(both)} is in both compute.remat_keep and compute.remat_offload")
        if self.adapter.kind and not self.init.base:
            raise ValueError("adapter.kind needs a model to adapt: give init.base")
        if self.adapter.kind and self.init.layers:
            raise ValueError("init.layers redraws layers, which an adapter's base must keep: use adapter.layers")
        if self.init.upcycle and (self.adapter.kind or self.init.layers):
            raise ValueError("init.upcycle cannot be used with an adapter or init.layers: see model.moe.layers")
        if self.model.moe.layers == () and not self.init.base:
            raise ValueError("model.moe.layers cannot be empty: for a dense model, set model.moe.experts to 0")
        redrawn = self.init.base and self.init.layers
        self.refuse_unused(
            "",
            ("compute.remat_keep compute.remat_offload", self.compute.remat == "full", "compute.remat full"),
            ("compute.exchange", self.mesh.expert > 1, "mesh.expert above 1"),
            ("init.redraw", redrawn, "init.base and init.layers"),
            ("init.base_media init.upcycle", self.init.base, "init.base"),
            ("optim.train", self.adapter.kind or redrawn, "an adapter or redrawn layers. All trains but optim.freeze"),
        )
        if not (self.init.base or self.init.image or self.init.audio or self.init.projector):
            self.check_against_model()
        return self

    @property
    def initial_seed(self) -> int:
        return self.seed if self.init.seed is None else self.init.seed

    def implied(self) -> dict[str, Any]:
        """Values that follow from the options that were given or left out, as a file of all options must state them."""
        values = {f"model.{name}": value for name, value in self.model.implied().items()}
        values["wandb.enabled"] = self.wandb.on
        for name, section in self:
            if isinstance(section, OpenSection):
                values |= {f"{name}.{key}": value for key, value in section.plugin_values().items()}
        return values

    def microbatch_rows(self, devices: int = 1) -> int:
        """The rows that run at once, over all the `devices` that share a step's rows."""
        batch, most = self.data.batch_size, self.optim.rows_per_device
        if not most:
            return batch // self.optim.accumulate
        # A pipeline cuts them again. The fallback serves a batch that `check_mesh` will refuse.
        unit = devices * (self.mesh.microbatches or self.mesh.stage) // self.mesh.stage
        fitting = range(unit, min(batch, max(most * devices, unit)) + 1, unit)
        return max((rows for rows in fitting if batch % rows == 0), default=batch)

    def check_against_model(self) -> None:
        """The checks that must wait until a base has supplied the architecture."""
        check_layers("init.layers", self.init.layers, self.model.layers)
        check_layers("adapter.layers", self.adapter.layers, self.model.layers)
        self.model.check_complete()
        self._check_methods()
        self.compute.refuse_unused(
            "compute.",
            ("remat_image", self.model.image.on, "a model with a vision tower"),
            ("remat_audio", self.model.audio.on, "a model with an audio encoder"),
            ("encoder_attention remat_projectors", self.model.slot_tokens, "a model with an encoder"),
        )
        if self.model.positions == "learned":
            known = self.model.max_positions or self.data.row_length
            for name, length in (("length", self.data.row_length), ("eval_length", self.data.eval_row_length)):
                if length > known:
                    raise ValueError(
                        f"data.{name} and data.context make rows of {length} tokens, but the model learns only "
                        f"{known} positions: shorten the rows, or use sinusoidal or rope positions"
                    )

    def _check_methods(self) -> None:
        """Refuse the ways of training that do not go together."""
        model, optim = self.model, self.optim
        adapter = self.adapter.kind and "an adapter"
        media = bool(model.slot_tokens) and "a model that reads media"
        objective = self.objective.name != "next_token" and f"the objective {self.objective.name}"
        redrawn = bool(self.init.base and self.init.layers) and "init.layers"
        latent = optim.name == "muon" and bool(model.mla_layers) and "both muon and latent attention"
        scaled = bool(model.attention_scale) and "model.attention_scale, since muP sets the scale of the scores"
        for name, value, obstacle in (
            ("model.mtp_depth", model.mtp_depth, adapter or media or objective or redrawn),
            ("optim.z_loss", optim.z_loss, objective),
            ("optim.qk_clip", optim.qk_clip, adapter),
            ("optim.mup_base_width", optim.mup_base_width, adapter or media or latent or scaled),
        ):
            if value and obstacle:
                raise ValueError(f"{name} cannot be used with {obstacle}")
