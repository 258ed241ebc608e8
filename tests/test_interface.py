"""Programs and saved runs rely on these names and defaults. A line may join a list, but never change or leave it."""

import argparse
import inspect
import json
from pathlib import Path

import pytest

import lmc
from lmc import plugins
from lmc.cli.main import COMMANDS, main
from lmc.config import Config
from lmc.config.aliases import ALIASES, HARMLESS
from lmc.config.data import TaskTemplate
from lmc.config.files import recipes
from lmc.config.media import PRESETS
from lmc.config.megatron import FLAGS
from lmc.config.section import choices, role
from tests.runs import TINY

FIXTURES = Path(__file__).parent / "fixtures"


def assert_listed(lines, file, start=""):
    listed = {line for line in (FIXTURES / file).read_text(encoding="utf-8").splitlines() if line.startswith(start)}
    gone, new = ("".join(f"\n{line}" for line in sorted(part)) for part in (listed - lines, lines - listed))
    assert not (gone or new), f"Gone:{gone}\nTo add to {file}:{new}"


def options():
    """Defaults and roles are here because a run's folder is named after the fixed options that are off theirs."""
    yield from (f"{name} = {field.default!r} ({role(field)})" for name, field in Config.options())
    for objective in ("distill", "dpo"):
        for name, field in plugins.entry("objective", objective).options.options("objective."):
            yield f"{name} = {field.default!r} ({role(field)})"
    for name, field in (*Config.options(), *FLAGS.items()):
        yield from (f"{name} takes {word}" for word in choices(field))
    yield from (f"data.task_templates takes {name}" for name in TaskTemplate.model_fields)
    yield from (f"--{name}" for name in FLAGS)
    yield from (f"--{alias} is {option}" for alias, option in ALIASES.items())
    yield from (f"--{flag} takes {word}" for flag, words in HARMLESS.items() for word in words)
    yield from (f"preset {kind}: {name} = {value!r}" for kind in PRESETS for name, value in PRESETS[kind].items())
    yield from (f"recipe {name}" for name in recipes())


def flags():
    for command in COMMANDS:
        parsers = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(argparse.ArgumentParser, "print_help", lambda parser, found=parsers: found.append(parser))
            assert main([command, "--help"]) == 0
        for action in parsers[0]._actions:
            if action.metavar in ("X", "BOOL") and action.container.title != "options":  # listed by `options`
                continue
            for name in action.option_strings or [action.metavar]:
                yield f"lmc {command} {name}"
                yield from (f"lmc {command} {name} {word}" for word in action.choices or ())


def api():
    from lmc.inference.perplexity import Score
    from lmc.inference.replies import Completion
    from lmc.training.run import Result
    from lmc.weights.huggingface.export import Exported

    for name in lmc.__all__:
        yield f"lmc.{name}"
        if inspect.isfunction(function := getattr(lmc, name)):
            for number, parameter in enumerate(inspect.signature(function).parameters.values()):
                place = "by name" if parameter.kind is parameter.KEYWORD_ONLY else number
                yield f"lmc.{name}({parameter.replace(annotation=parameter.empty)}) {place}"
    for kind in (lmc.Model, Result, Score, Completion, Exported):
        yield from (f"{kind.__name__}.{name}" for name in vars(kind) if not name.startswith("_"))


def keys(value, path):
    """The paths of the keys in JSON, through any lists."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from (f"{path}.{key}", *keys(inner, f"{path}.{key}"))
    elif isinstance(value, list):
        for item in value:
            yield from keys(item, path)


def test_the_options_flags_and_api_are_those_on_the_list():
    assert_listed({*options(), *flags(), *api()}, "interface.txt")


@pytest.mark.parametrize(
    "line",
    [
        "inspect {tiny}",
        "plan {tiny} --mesh.data=1 --compile",
        "runs {run}",
        "eval {run} --mesh.data=1",
        "generate {run} --mesh.data=1 --prompt=the --max-new-tokens=8",
        "connect {run}@12 {other} --points=3 --batches=1 --out={out}",
        "merge {run}@12 {other} --batches=1 --out={out}",
    ],
    ids=lambda line: line.split()[0],
)
def test_the_keys_of_json_output_are_those_on_the_list(command, train_tiny, tiny_run, tiny_text, tmp_path, line):
    if "{other}" in line:
        assert train_tiny(tmp_path / "other", "--init.seed=1").status == 0
    tiny = " ".join([*TINY, f"--data-path={tiny_text}"])
    words = line.format(tiny=tiny, run=tiny_run, other=tmp_path / "other", out=tmp_path / "out").split()
    status, out, err = command(*words, "--json")
    assert status == 0, err
    assert_listed(set(keys(json.loads(out), words[0])), "output-keys.txt", f"{words[0]}.")


def test_the_keys_of_a_run_s_metrics_are_those_on_the_list(tiny_run):
    lines = list(map(json.loads, (tiny_run / "metrics.jsonl").read_text().splitlines()))
    assert_listed(set(keys(lines, "metrics")), "output-keys.txt", "metrics.")
