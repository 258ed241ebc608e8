"""Sweep the learning rate at three widths, with and without muP, on the characters of a text, and plot the losses."""

import argparse
import inspect
import json
import math
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

import jax
from matplotlib.figure import Figure

from lmc.batch import Batch
from lmc.config import Config
from lmc.config.resolve import resolve
from lmc.data.loader import open_data
from lmc.inference.perplexity import evaluate
from lmc.model.decoder import Decoder
from lmc.parallel.mesh import build_mesh, to_devices
from lmc.training.state import TrainState
from lmc.training.step import Trainer
from lmc.weights.init_params import initial_params

WIDTHS, HEAD_SIZE = (32, 96, 288), 16
RATES = [2.0**power for power in range(-10, -3)]
SCHEMES = {"Standard": None, "muP": WIDTHS[1]}
EVAL_ROWS, EVAL_BATCHES = 32, 4
SHARED = {
    "model.layers": 2,
    "model.positions": "rope",
    "model.dropout": 0,
    "model.init_std": 0.04,
    "data.dataset": "text",
    "data.tokenizer": "char",
    "data.batch_size": 8,
    "data.length": 64,
    "optim.learning_rate": 1,  # the sweep's rate multiplies this
    "optim.beta2": 0.95,
    "mesh.data": 1,
}
Losses = dict[str, dict[int, list[float]]]  # by scheme and width, for each of RATES


def sweep(path: Path, steps: int, width: int, base_width: int | None) -> Iterator[float]:
    """The validation loss after training at each rate. The rate is an argument of the step, which compiles once."""
    sizes = {"model.width": width, "model.heads": width // HEAD_SIZE, "model.ffn_width": 2 * width}
    run = {"data.path": str(path), "optim.steps": steps, "optim.mup_base_width": base_width}
    config = Config().replace(SHARED | sizes | run)
    data = open_data(config.data, config.seed, None, model=config.model)
    config = resolve(config, vocab_size=data.tokenizer.vocab_size, steps_per_epoch=None, accelerator=False)
    model, mesh = Decoder(config.model, compute=config.compute), build_mesh(config.mesh, jax.local_devices()[:1])
    with closing(data.train_batches(0, range(config.data.batch_size))) as stream:
        batches = [to_devices(batch, mesh) for batch in islice(stream, steps)]
    trainer = Trainer(config, model, mesh)

    def step(state: TrainState, batch: Batch, rate: float) -> TrainState:
        trainer.optimizer.rates = dict.fromkeys(state.trainable, rate)
        return inspect.unwrap(trainer.step)(state, batch)[0]

    compiled = jax.jit(step, donate_argnums=0, out_shardings=jax.tree.map(lambda x: x.sharding, trainer.abstract_state))
    for rate in RATES:
        state = trainer.initial_state(initial_params(config, model, None, trainer.abstract_state.params))
        with jax.set_mesh(mesh):
            for batch in batches:
                state = jax.block_until_ready(compiled(state, batch, rate))
        yield evaluate(model, state.params, data, "valid", mesh, EVAL_ROWS, trainer.objective, EVAL_BATCHES).loss


def draw(losses: Losses, out: Path) -> None:
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    panels = figure.subplots(1, len(losses), sharey=True)
    for panel, (scheme, curves) in zip(panels, losses.items(), strict=True):
        for width, curve in curves.items():
            [line] = panel.plot(RATES, curve, marker=".", label=f"width {width}")
            best = min(filter(math.isfinite, curve))
            panel.plot(RATES[curve.index(best)], best, marker="*", markersize=13, color=line.get_color())
        panel.set_xscale("log", base=2)
        panel.set(title=scheme, xlabel="Peak learning rate (a star marks the best)")
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("Validation loss, nats per character")
    panels[-1].legend()
    figure.savefig(out, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="such as Tiny Shakespeare's input.txt")
    parser.add_argument("--out", type=Path, default=Path("mup.png"), help="the plot; default mup.png")
    parser.add_argument("--steps", type=int, default=150, help="of each run; default 150")
    options = parser.parse_args()
    if not options.text.is_file() or not options.out.parent.is_dir() or options.steps < 1:
        parser.error("the text and the plot's folder must exist, and --steps must be 1 or more")
    losses: Losses = {scheme: {} for scheme in SCHEMES}
    for width in WIDTHS:
        for scheme, base_width in SCHEMES.items():
            curve = losses[scheme][width] = list(sweep(options.text, options.steps, width, base_width))
            print(json.dumps({"scheme": scheme, "width": width, "rates": RATES, "losses": curve}), flush=True)
    draw(losses, options.out)


if __name__ == "__main__":
    main()
