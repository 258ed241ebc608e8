"""From the same records and weights, DPO gives TRL's loss, metrics and gradients."""

import json
from contextlib import closing

import jax
import numpy as np
import pytest

from lmc.data.loader import open_data
from lmc.parallel.mesh import build_mesh, to_devices
from lmc.training.step import Trainer
from lmc.weights.huggingface.export import export
from lmc.weights.opening import open_model
from lmc.weights.run_folder import write_run
from tests.support import LLAMA, assert_close, build, randomized, tiny_config

pytestmark = pytest.mark.parity

RECORDS = [
    {"prompt": "The sky is", "chosen": " blue.", "rejected": " made of old cheese."},
    {"prompt": "Two and two make", "chosen": " four, as a rule", "rejected": " five"},
    {"prompt": "A long one:", "chosen": " it goes on" + " and on" * 20, "rejected": " no"},
]
SIDE = 16  # inputs, so that TRL's max_length is one more


@pytest.mark.parametrize("loss_type", ["sigmoid", "ipo"])
def test_dpo_matches_trl(tmp_path, loss_type):
    import datasets
    import transformers
    import trl

    tokenizer = open_model("distilbert/distilgpt2").tokenizer
    (tmp_path / "data").mkdir()
    for split in ("train", "valid"):
        (tmp_path / f"data/{split}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
    options = {"data.dataset": "chat", "data.path": str(tmp_path / "data"), "data.length": 2 * SIDE}
    options |= {"data.batch_size": 3, "mesh.data": 1, "objective.name": "dpo", "objective.loss_type": loss_type}
    config = tiny_config(LLAMA, {"model.layers": 1, "model.dropout": 0}, options, vocab_size=tokenizer.vocab_size)
    trainer = Trainer(config, build(config), build_mesh(config.mesh))
    policy, reference = (jax.device_put(randomized(trainer.model, seed)) for seed in (0, 1))

    def in_transformers(name, params):
        write_run(tmp_path / f"{name}-run", config, tokenizer, params)
        export(open_model(str(tmp_path / f"{name}-run")), str(tmp_path / name))
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)

    with closing(open_data(config.data, 0, tokenizer, pairs=True).train_batches(0, range(3))) as batches:
        batch = next(batches)
    state = trainer.initial_state(policy)._replace(beside={"reference": reference})
    with jax.set_mesh(trainer.mesh):
        grads, metrics = jax.jit(trainer.gradients)(state, to_devices(batch, trainer.mesh))

    model = in_transformers("policy", policy)
    settings = {"max_length": SIDE + 1, "loss_type": loss_type, "use_cpu": True, "bf16": False, "report_to": "none"}
    theirs = trl.DPOTrainer(
        model,
        in_transformers("reference", reference),
        args=trl.DPOConfig(str(tmp_path / "trl"), gradient_checkpointing=False, **settings),
        train_dataset=datasets.Dataset.from_list(RECORDS),
    )
    loss = theirs.compute_loss(model.train(), theirs.data_collator(list(theirs.train_dataset)))
    loss.backward()

    expected = {name: values[0] for name, values in theirs._metrics["train"].items()} | {"loss": loss.item()}
    for name in metrics.keys() - {"preference_accuracy"}:
        assert np.divide(*metrics[name]) == pytest.approx(expected[name], rel=1e-4), name
    ours = {name: x.detach().numpy() for name, x in in_transformers("gradients", grads).named_parameters()}
    assert_close(ours, {name: weight.grad.numpy() for name, weight in model.named_parameters()}, 1e-4)
