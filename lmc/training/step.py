"""The one jitted training step."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from lmc.batch import Batch
from lmc.config import Config
from lmc.config.schema import QUANTIZED
from lmc.errors import UserError
from lmc.model import mup, routing
from lmc.model.accounting import forward_flops
from lmc.model.adapters import is_adapter
from lmc.model.decoder import Decoder
from lmc.model.parameters import Params, bind, full, specs
from lmc.objectives import FrozenWeights, Metrics, chosen_objective, run_frozen
from lmc.ops.dropout import row_keys
from lmc.ops.precision import full_precision
from lmc.parallel.axes import free_axes
from lmc.parallel.compiler_flags import compiler_flags
from lmc.parallel.mesh import row_multiple
from lmc.training import auxiliary_losses, qk_clip
from lmc.training.state import Settings, TrainState, trainable_names
from lmc.training.update import Optimizer, Schedule, learning_rate
from lmc.training.working_copy import Stacked, WorkingCopy
from lmc.weights.loading import abstract_params

INITIAL_LOSS_SCALE, MAX_LOSS_SCALE = 2.0**15, 2.0**24
LOSS_SCALE_GROWS_EVERY = 2000


class Trainer:
    """The step of one resolved config on one mesh. Call `step` and `gradients` under `jax.set_mesh(mesh)`."""

    def __init__(self, config: Config, model: Decoder, mesh: Mesh, teacher: Decoder | None = None) -> None:
        self.config, self.model, self.mesh, self.teacher = config, model, mesh, teacher
        all_specs = specs(model)
        names = trainable_names(config, all_specs)
        trained = {name: spec for name, spec in all_specs.items() if name in names}
        self.optimizer = Optimizer(config.optim, trained, mup.scalings(model, config.optim))
        if config.optim.qk_clip:
            qk_clip.check(model, names)
        self.objective = chosen_objective(config.objective)
        self.accumulation = config.data.batch_size // config.microbatch_rows(row_multiple(mesh))
        buffers = routing.moving_biases(all_specs, names)

        params = abstract_params(model, mesh, frozen=set(all_specs) - names)
        if config.compute.frozen_dtype in QUANTIZED and not config.adapter.kind:
            raise UserError(f"compute.frozen_dtype {config.compute.frozen_dtype} needs an adapter: use bfloat16.")
        beside = {}
        if "reference" in self.objective.frozen:
            beside["reference"] = {name: value for name, value in params.items() if name in names | buffers}
        if teacher:
            beside["teacher"] = abstract_params(teacher, mesh, {n for n in specs(teacher) if not is_adapter(n)})
        schedule = Schedule(*(np.int32(x) if isinstance(x, int) else np.float32(x) for x in Schedule.of(config.optim)))
        self._settings = Settings(np.uint32(config.seed), schedule)
        replicated = NamedSharding(mesh, PartitionSpec())
        counter: Any = jax.ShapeDtypeStruct((), jnp.int32, sharding=replicated)
        self.abstract_state: Any = TrainState(
            step=counter,
            trainable={name: value for name, value in params.items() if name in names},
            frozen={name: value for name, value in params.items() if name not in names | buffers},
            buffers={name: params[name] for name in buffers},
            opt_state=self.optimizer.abstract_state(params, replicated),
            loss_scale=counter.update(dtype=jnp.float32),
            bad_steps=counter,
            beside=beside,
            settings=jax.tree.map(lambda number: counter.update(dtype=number.dtype), self._settings),
        )
        shardings = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)
        options = compiler_flags(mesh) if isinstance(mesh, Mesh) else None
        self.step = jax.jit(
            self._step, donate_argnums=0, out_shardings=(shardings, replicated), compiler_options=options
        )

    def initial_state(self, params: Params, teacher: Params | None = None) -> TrainState:
        """Step 0. `params` must match `abstract_state.params`, and are the state's from now on."""
        abstract = self.abstract_state
        parts = {part: {n: params[n] for n in getattr(abstract, part)} for part in ("trainable", "frozen", "buffers")}
        whole, beside = abstract.step.sharding, {"teacher": teacher} if teacher else {}
        if reference := abstract.beside.get("reference"):  # a copy, since the step takes over the weights' memory
            shardings = {name: leaf.sharding for name, leaf in reference.items()}
            copied = jax.jit(partial(jax.tree.map, jnp.copy), out_shardings=shardings)
            beside["reference"] = copied({name: params[name] for name in reference})
        return TrainState(
            step=full((), np.int32(0), whole),
            opt_state=self.optimizer.initial_state(parts["trainable"], abstract.opt_state),
            loss_scale=full((), np.float32(INITIAL_LOSS_SCALE), whole),
            bad_steps=full((), np.int32(0), whole),
            beside=beside,
            settings=self.settings(),
            **parts,
        )

    def settings(self) -> Settings:
        return jax.tree.map(lambda number: full((), number, self.abstract_state.step.sharding), self._settings)

    def frozen_flops(self) -> int:
        """What the objective's frozen models add to a token's FLOPs."""
        models = [self.teacher if name == "teacher" else self.model for name in self.objective.frozen]
        return sum(forward_flops(model, self.config.data.row_length) for model in models if model)

    def schedule(self, step: int) -> float:
        return float(learning_rate(self.config.optim, step))

    def _step(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        with full_precision(self.model.dtype):
            return self._update(state, *self.gradients(state, batch))

    def _update(self, state: TrainState, grads: Params, metrics: Metrics) -> tuple[TrainState, Metrics]:
        grads = self.optimizer.unmultiplied(grads)
        norm = jnp.sqrt(sum(jnp.sum(jnp.square(grad)) for grad in grads.values()))
        finite = jnp.isfinite(norm) & jnp.isfinite(metrics["loss"][0])
        if limit := self.config.optim.clip_norm:
            shrink = limit / jnp.maximum(norm, limit)
            grads = {name: grad * shrink for name, grad in grads.items()}

        loss = jnp.nan_to_num(jnp.divide(*metrics["loss"]))  # a batch with no targets has a loss of 0
        rate = state.settings.schedule.rate(self.config.optim.schedule, state.step)
        trainable, opt_state = self.optimizer.update(state.trainable, grads, state.opt_state, rate, value=loss)
        if self.config.optim.qk_clip:
            trainable, metrics = qk_clip.clipped(self.model, trainable, metrics, self.config.optim.qk_clip)
        buffers = routing.rebalanced(state.buffers, metrics, self.config.model.moe.bias_rate)
        trainable, buffers, opt_state = jax.tree.map(
            lambda new, old: jnp.where(finite, new, old),
            (trainable, buffers, opt_state),
            (state.trainable, state.buffers, state.opt_state),
        )
        step, bad_steps = state.step + 1, jnp.where(finite, 0, state.bad_steps + 1)

        # A skipped step adds nothing to the averages, which would otherwise be NaN.
        one, scale = jnp.ones(()), state.loss_scale
        metrics = jax.tree.map(lambda value: jnp.where(finite, value, 0), metrics | {"grad_norm": (norm, one)})
        metrics |= {"skipped": ((~finite).astype(jnp.float32), one), "bad_steps": (bad_steps, one)}
        if self.model.dtype == jnp.float16:
            metrics["loss_scale"] = (scale, one)
            growth = jnp.where(step % LOSS_SCALE_GROWS_EVERY == 0, 2.0, 1.0)
            scale = jnp.clip(scale * jnp.where(finite, growth, 0.5), 1.0, MAX_LOSS_SCALE)
        state = state._replace(trainable=trainable, buffers=buffers, opt_state=opt_state)
        return state._replace(step=step, loss_scale=scale, bad_steps=bad_steps), metrics

    def gradients(self, state: TrainState, batch: Batch) -> tuple[Params, Metrics]:
        """Gradients of the mean objective of the whole batch, however it is cut among devices and microbatches."""
        replicas = self.mesh.shape["data"]
        scale = state.loss_scale if self.model.dtype == jnp.float16 else 1.0
        count = self.objective.counts(batch).sum()
        unit = scale * replicas / jnp.where(count > 0, count, 1.0)  # one target's weight in its replica's objective
        keys = row_keys(state.settings.seed, state.step, jnp.arange(len(batch.tokens)))

        def across_replicas(*args: Any) -> tuple[Params, Metrics]:
            grads, metrics = self._accumulate(*args)
            add, maximum = (partial(pool, axis_name="data") for pool in (jax.lax.psum, jax.lax.pmax))
            return jax.lax.pmean(grads, "data"), qk_clip.pooled(add, maximum, metrics)

        # Without check_vma, each replica's gradient is its own, and the pmean is the only time that they meet.
        whole, split = PartitionSpec(), PartitionSpec("data")
        run: Any = self._accumulate
        if replicas > 1:
            in_specs = (whole, whole, whole, whole, split, split)
            # Nested maps must take their axes in the mesh's order, or the compiler of JAX 0.11.2 aborts.
            manual = set(self.mesh.axis_names) if replicas == self.mesh.size else {"data"}
            run = jax.shard_map(across_replicas, in_specs=in_specs, out_specs=whole, axis_names=manual, check_vma=False)
        grads, metrics = run(state.trainable, state.frozen | state.buffers, state.beside, unit, batch, keys)
        return {name: grad / scale for name, grad in grads.items()}, metrics

    def _accumulate(
        self, trainable: Params, fixed: Params, beside: FrozenWeights, unit: jax.Array, batch: Batch, keys: jax.Array
    ) -> tuple[Params, Metrics]:
        count = self.accumulation
        # A pipeline stacks its layers in another order.
        copy = WorkingCopy(self.model, self.model.compute.scan_layers and self.mesh.shape["stage"] == 1)
        working, constant = copy.make(trainable, cast=True), copy.make(fixed, cast=False)

        def objective(working: Stacked, rows: tuple[Batch, jax.Array]) -> tuple[jax.Array, Metrics]:
            return self._objective(copy.by_name(constant) | copy.by_name(working), beside, unit, *rows)

        def microbatch(rows: tuple[Batch, jax.Array]) -> tuple[Stacked, Metrics]:
            grads, metrics = jax.grad(objective, has_aux=True)(working, rows)
            if free_axes():  # no device is to hold more of a gradient than it does of the weight
                grads = jax.lax.with_sharding_constraint(grads, {names: self._stored(names) for names in grads})
            return jax.tree.map(lambda grad: grad.astype(jnp.float32), grads), metrics

        if count == 1:
            grads, metrics = microbatch((batch, keys))
            return copy.by_name(grads), metrics
        # Every microbatch takes rows from all over the batch, so that it stays spread over the devices.
        pieces = jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), (batch, keys))
        jitted = jax.jit(microbatch)  # traced once, for its shapes and for the scan
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(jitted, jax.tree.map(lambda x: x[0], pieces)))

        def add(sums: tuple[Stacked, Metrics], rows: tuple[Batch, jax.Array]) -> tuple[tuple[Stacked, Metrics], None]:
            grads, metrics = jitted(rows)
            return (jax.tree.map(jnp.add, sums[0], grads), qk_clip.pooled(jnp.add, jnp.maximum, sums[1], metrics)), None

        sums, _ = jax.lax.scan(add, zeros, pieces)
        return copy.by_name(sums[0]), sums[1]

    def _stored(self, names: tuple[str, ...]) -> PartitionSpec:
        spec = self.abstract_state.trainable[names[0]].sharding.spec
        return PartitionSpec(None, *spec) if len(names) > 1 else spec

    def _objective(
        self, params: Params, beside: FrozenWeights, unit: jax.Array, batch: Batch, keys: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        model = bind(self.model, params)
        optim, key = self.config.optim, keys if self.objective.dropout else None
        (hidden, *deeper), notes = model.for_training(batch, key, peaks=bool(optim.qk_clip))
        frozen = run_frozen(self.model, self.teacher, params, beside, batch)
        if optim.z_loss:
            total, metrics = auxiliary_losses.next_token_with_z_loss(model, hidden, batch, unit, optim.z_loss)
        else:
            total, metrics = self.objective.scaled_loss(model, hidden, batch, unit, **frozen)
        counts = self.objective.counts(batch)
        metrics = metrics | {"loss": (total / unit, counts.sum())} | qk_clip.peak_metrics(notes)
        routers, routed = auxiliary_losses.router_losses(model.config.moe, notes, batch, counts, unit)
        further, predicted = auxiliary_losses.mtp_losses(model, deeper, batch, unit)
        return total + routers + further, metrics | routed | predicted
