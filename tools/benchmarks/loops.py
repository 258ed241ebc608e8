"""The two training loops that are timed: lmc's own, and the usual one for a transformers model."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.turns import Clock
from lmc.config import Config
from lmc.config.merging import merge

ENDLESS = 10**9
LEARNING_RATE = 1e-3


def train_lmc(clock: Clock, options: dict[str, Any], scratch: Path) -> None:
    """`lmc train` with these options and nothing compiled: data loading, metrics and logging are all on the clock."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder / "compiled")

    import jax

    from lmc.model.accounting import flops_per_token
    from lmc.model.decoder import Decoder
    from lmc.model.parameters import specs
    from lmc.training.run import train
    from lmc.training.state import trainable_names
    from lmc.training.trackers import Progress, Tracker

    class Ticks(Tracker):
        def start(self, config: Config, folder: Any, step: int) -> None:
            model = Decoder(config.model, config.adapter, config.compute)
            trainable = trainable_names(config, specs(model))
            slots = {"image": 1} if config.model.image.on else {}
            clock.facts["flops_per_token"] = flops_per_token(model, config.data.row_length, trainable, slots)
            self.tokens = config.data.batch_size * config.data.length
            # The loop has always queued the next step by the time it reports one.
            clock.start(settle=lambda: jax.block_until_ready(jax.live_arrays()))

        def advance(self, progress: Progress) -> None:
            clock.tick(self.tokens)

    fixed = dict.fromkeys(("optim.steps", "run.eval_every", "run.save_every"), ENDLESS)
    fixed |= {"run.save_minutes": 0, "run.watchdog_minutes": 0}  # these clocks would count the other sides' turns
    fixed_paths = {"run.dir": str(folder / "run"), "data.cache_dir": str(folder / "tokens")}
    rate = {"optim.learning_rate": LEARNING_RATE, "optim.warmup_steps": 0}
    train(merge([rate, options, fixed, fixed_paths]), [Ticks()])


def train_torch(clock: Clock, build: Callable[[], Any], draw: Callable[[Any], dict[str, Any]], compiled: bool) -> None:
    """Fused AdamW and clipping on `build()`, in bfloat16 on a GPU. `draw(model)` makes a batch, off the clock."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    gpu = torch.cuda.is_available()
    device = "cuda" if gpu else "cpu"
    model = build().to(device).train()
    batches = [{name: value.to(device) for name, value in draw(model).items()} for _ in range(16)]
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, LEARNING_RATE, fused=True)

    def objective(batch: dict[str, Any]) -> Any:
        return model(**batch, use_cache=False).loss

    forward = torch.compile(objective) if compiled else objective
    clock.start(settle=torch.cuda.synchronize if gpu else lambda: None)
    while True:
        for batch in batches:
            with torch.autocast(device, torch.bfloat16, enabled=gpu):
                loss = forward(batch)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            clock.tick(batch["input_ids"].numel())
