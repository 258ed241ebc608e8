"""Which runs a study has, with their options and folders. Nothing here imports JAX."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lmc.config import Config
from lmc.config.merging import merge
from lmc.connectivity.study.catalogue import FORKS, PARTS, STUDIES, Study
from lmc.errors import UserError
from lmc.training.layering import layered

FINETUNE_STEPS = 500
OURS = ("run.dir", "run.restore", "run.fresh", "run.save_dir", "init.base", "init.fork", "adapter.", "hosts.")


@dataclass(frozen=True)
class Design:
    """The runs of some studies, which all start from one config."""

    config: Config
    out: str
    chosen: Mapping[str, Study]
    seeds: int = 3
    finetune_steps: int = FINETUNE_STEPS
    forks: Sequence[int] = ()

    def check(self) -> None:
        """Refuse, before anything trains, what would change nothing or fail later."""
        default, studies = Config().flat(), [*self.chosen.values(), *map(self._study, self._bases())]
        for name, value in self.config.flat(given=True).items():
            if name in default and value == default[name]:  # a run's own config spells out every option
                continue
            _refuse_ours(name, (*OURS, "init.redraw"))
            part = name.removeprefix("model.").partition(".")[0]
            if part in ("moe", "mla") and not any(part in study.parts for study in studies):
                raise UserError(f"{name} would change nothing: none of the --studies has {part}.")
        if (self.config.init.layers or self.finetune_steps != FINETUNE_STEPS) and not self._bases():
            raise UserError("--lmc-layer-indices and --finetune-steps need one of the --studies that redraw layers.")
        if self.seeds < 2:
            raise UserError("--seeds must be at least 2, to make a pair.")
        if len(set(self.forks)) < len(self.forks):
            raise UserError("--forks names a step twice.")
        for name in (*self._bases(), *self.chosen):
            try:
                self._check_study(name)
            except UserError as error:
                raise UserError(f"Study {name}: {error}") from None

    def _check_study(self, name: str) -> None:
        for option in self._study(name).options:
            _refuse_ours(option, (*OURS, "seed"))
        run = self.run(name, self.seeds - 1)
        if name in STUDIES and "moe" in STUDIES[name].parts and not run.model.moe.experts:
            raise UserError("it needs experts, but model.moe.experts is 0.")
        if name in self.chosen and self.forks and run.optim.steps and max(self.forks) >= run.optim.steps:
            raise UserError(f"its runs end at step {run.optim.steps}, so --forks {max(self.forks)} is too late.")

    def _study(self, name: str) -> Study:
        return self.chosen.get(name) or STUDIES[name]

    def _bases(self) -> list[str]:
        return [study.base for study in self.chosen.values() if study.base]

    def frozen_base(self, name: str) -> list[Config]:
        """The run in which a study redraws layers, if it does."""
        base = self._study(name).base
        return [self.run(base, 0)] if base else []

    def run(self, name: str, number: int) -> Config:
        """Run `number` of a study. Redrawn layers start from the seeds after the base's, so none repeats its start."""
        study, config, given = self._study(name), self.config, self.config.flat(given=True)
        optional = tuple(f"model.{part}." for part in PARTS if part != config.model.positions)  # all may have RoPE
        options = {key: value for key, value in given.items() if not key.startswith((*optional, "init.layers"))}
        if study.base:
            options = {key: value for key, value in options.items() if not key.startswith("model.")}
            options |= {"init.base": f"{self.out}/{study.base}/seed{config.seed}", "init.redraw": study.redraw}
            options |= {"init.layers": config.init.layers or (0,), "optim.epochs": None}
            options |= {"optim.steps": self.finetune_steps, "optim.warmup_steps": self.finetune_steps // 10}
        for part in study.parts:
            options |= PARTS[part] if name in STUDIES else {}
            options |= {key: value for key, value in given.items() if key.startswith(f"model.{part}.")}
        seed = config.seed + number + bool(study.base)
        return merge([options, study.options, {"seed": seed, "run.dir": f"{self.out}/{name}/seed{seed}"}])

    def parent(self, name: str) -> Config:
        """The run that is forked. Step 0 needs no checkpoint, since its weights can be drawn again."""
        run = self.run(name, 0)
        kept = sorted({*run.run.keep_steps, *self.forks} - {0})
        return run.replace({"run.dir": f"{self.out}/{FORKS}/{name}/parent", "run.keep_steps": kept})

    def fork_folder(self, name: str, step: int) -> str:
        return f"{self.out}/{FORKS}/{name}/step{step}"

    def fork(self, name: str, step: int, number: int) -> Config:
        """It reads the parent's folder. Its seed is never the parent's, so every fork of a step meets new noise."""
        run = self.run(name, 0)
        seed = run.seed + 1 + number
        own = {"seed": seed, "run.dir": f"{self.fork_folder(name, step)}/seed{seed}"}
        own |= {"init.fork": f"{self.parent(name).run.dir}@{step}", "run.keep_steps": run.run.keep_steps}
        shared = {key: value for key, value in run.flat(given=True).items() if not key.startswith("init.")}
        return layered([shared, own])


def _refuse_ours(option: str, ours: tuple[str, ...]) -> None:
    if option.startswith(ours):
        raise UserError(f"{option} does not apply: a study trains its own bases and seeds, on one host, under --out.")
