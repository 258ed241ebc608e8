"""examples/plugin, as installed by `make test-example`."""

import ast
import json
from pathlib import Path

import jax
import numpy as np
import pytest

import lmc
from lmc import plugins
from lmc.model.accounting import flops_per_token
from lmc.model.parameters import bind
from lmc.parallel.mesh import to_devices
from tests.parallel.layouts import placed, trainer_on
from tests.runs import checksums, metrics
from tests.support import LLAMA, as_batch, assert_close, build, logits, random_batch, randomized, tiny_config

pytestmark = pytest.mark.example
DIFFERENTIAL = {"model.attention": "differential", "model.heads": 2}


@pytest.fixture(autouse=True)
def installed():
    assert "lmc_example" in [entry.name for entry in plugins.installed()]
    plugins.load_installed()


def gradients(layout, *options):
    trainer = trainer_on(layout, *options)
    state, batch = trainer.initial_state(placed(trainer)), to_devices(random_batch(), trainer.mesh)
    with jax.set_mesh(trainer.mesh):
        return jax.device_get(jax.jit(trainer.gradients)(state, batch))


def test_it_imports_nothing_of_lmc_but_extend():
    files = list(Path(__file__).parents[2].glob("examples/plugin/lmc_example/*.py"))
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    assert {module for module in modules if module.partition(".")[0] == "lmc"} == {"lmc.extend"}


@pytest.mark.parametrize(
    "flags",
    [
        "--model.attention differential --model.lambda_std 0.2 --mesh.tensor 2 --mesh.fsdp 2",
        "--objective focal --objective.gamma 1",
        "--optim.name lion --learning-rate 0.003",
        "--dataset chat --data.format flashcards --data-path {cards} --tgt_len 32",
        "--run.probes weight_rank",
    ],
)
def test_each_trains_resumes_exactly_and_generates(command, train_tiny, tiny_run, tmp_path, flags):
    cards = [{"front": f"{n} + 1", "back": str(n + 1)} for n in range(200)]
    (tmp_path / "cards.jsonl").write_text("\n".join(map(json.dumps, cards)))
    words = [*flags.format(cards=tmp_path / "cards.jsonl").split(), "--keep-every=4"]
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    for run, more in ((whole, []), (resumed, [f"--run.restore={whole}@4"])):
        status, _, err = train_tiny(run, *words, *more)
        assert status == 0, err
    assert checksums(resumed) == checksums(whole) and metrics(resumed) == metrics(whole)
    assert (checksums(whole) == checksums(tiny_run)) == ("probes" in flags)
    losses = [line["eval_loss"] for line in metrics(whole) if "eval_loss" in line]
    assert losses[-1] < losses[0]
    assert json.loads(command("eval", f"{whole}@12", "--json").out)["loss"] == pytest.approx(losses[-1], rel=1e-5)
    assert command("generate", whole, "--prompt=a", "--no-chat", "--max-new-tokens=4").status == 0
    if "probes" in flags:
        kernel = np.asarray(lmc.load_model(f"{whole}@12").params["layers.0.attention.query.kernel"]).reshape(16, 16)
        rank = np.linalg.norm(kernel) ** 2 / np.linalg.norm(kernel, 2) ** 2
        assert metrics(whole)[-1]["weight_rank/layers.0.attention.query.kernel"] == pytest.approx(rank, rel=1e-4)


def test_differential_attention_equals_its_definition():
    model = build(tiny_config(DIFFERENTIAL, {"model.bias": False}))
    params, batch = randomized(model), as_batch([[3, 1, 4, 1, 5]])
    seen = jax.jit(lambda params: bind(model, params).activations(batch))(params)
    p = {name.removeprefix("layers.1."): value.astype(float) for name, value in params.items()}
    x = np.asarray(seen["layers.0.stream"][0], float)
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * p["attention_norm.scale"]
    q, k, v = (np.tensordot(x, p[f"attention.{name}.kernel"], 1) for name in ("query", "key", "value"))
    maps = np.tril(np.exp(np.einsum("thk,shk->hts", q, k) / 2))
    maps /= maps.sum(-1, keepdims=True)
    start, (q1, k1, q2, k2) = 0.8 - 0.6 * np.exp(-0.3), p["attention.lambdas"]
    heads = np.einsum("hts,shk->thk", maps[0::2] - (np.exp(q1 @ k1) - np.exp(q2 @ k2) + start) * maps[1::2], v)
    heads *= (1 - start) * p["attention.norm.scale"] / np.sqrt((heads**2).mean(-1, keepdims=True) + 1e-5)
    assert_close(seen["layers.1.attention.output"][0], np.tensordot(heads, p["attention.out.kernel"], 2))
    ordinary = build(tiny_config({"model.heads": 2, "model.bias": False}))
    assert flops_per_token(model, 8) - flops_per_token(ordinary, 8) == 2 * 6 * 16 * 4.5  # values are read twice


@pytest.mark.parametrize("layout", ["data fsdp tensor", "stage context remat"])
def test_the_layer_and_the_objective_compute_the_same_on_a_mesh(layout):
    options = DIFFERENTIAL, LLAMA, {"model.kv_heads": None, "objective.name": "focal", "compute.scan_layers": True}
    assert_close(gradients(f"{layout} accumulate", *options), gradients("", *options))


def test_the_layer_decodes_from_its_cache_and_exports(command, train_tiny, tmp_path):
    flags = "--model.attention=differential", "--model.positions=rope", "--model.lambda_std=0.3"
    assert train_tiny(tmp_path / "run", *flags).status == 0
    assert lmc.export(lmc.load_model(tmp_path / "run"), tmp_path / "export").format == "lmc"
    model = lmc.load_model(tmp_path / "export")
    assert (model.config.attention, model.config.lambda_std) == ("differential", 0.3)
    (completion,) = lmc.generate(model, "the cat", max_new_tokens=8)
    ids = lmc.forward(model, "the cat").tokens + completion.tokens
    whole = logits(build(lmc.load_config(tmp_path / "run")), jax.device_get(model.params), as_batch([ids]))[0]
    assert whole.argmax(-1)[6:-1].tolist() == completion.tokens
    for more in ([], ["--adapter=lora"]):
        status, _, err = train_tiny(tmp_path / f"tuned{len(more)}", f"--init-from={tmp_path}/export", *more)
        assert status == 0 and "differential attention" in err
    assert (
        "The attention differential states no symmetries"
        in command("connect", tmp_path / "run", tmp_path / "tuned0").err
    )


def test_focal_loss_equals_its_definition_and_at_gamma_0_is_cross_entropy():
    plain = {"model.dropout": 0}
    grads, measured = gradients("", plain, {"objective.name": "focal", "objective.gamma": 0})
    assert_close(grads, gradients("", plain)[0])
    batch, model = random_batch(), build(tiny_config(plain))
    odds = np.exp(logits(model, randomized(model), batch))
    p = np.take_along_axis(odds, batch.targets[..., None], -1)[..., 0] / odds.sum(-1)
    focal = gradients("", plain, {"objective.name": "focal"})[1]
    assert focal["loss"][0] == pytest.approx(np.sum(-((1 - p) ** 2) * np.log(p) * batch.weights), rel=1e-5)
    assert focal["cross_entropy"][0] == pytest.approx(measured["loss"][0], rel=1e-5)


def test_perplexity_is_the_next_token_s_under_any_objective(command, train_tiny, tmp_path):
    assert train_tiny(tmp_path, "--objective=focal").status == 0
    focal, plain = (
        json.loads(command("eval", tmp_path, "--json", *more).out) for more in ([], ["--objective=next_token"])
    )
    assert (focal["objective"], plain["objective"]) == ("focal", "next_token") and focal["loss"] < plain["loss"]
    assert focal["ppl"] == pytest.approx(plain["ppl"]) == pytest.approx(np.exp(focal["metrics"]["cross_entropy"]))
    assert not any("ppl" in line for line in metrics(tmp_path))
