"""--init-from, end to end: added tokens, a run as the base, and layers that are drawn afresh."""

import numpy as np
import pytest

from lmc.config.migration import continuing
from lmc.data.tokenizers import load_tokenizer
from lmc.errors import UserError
from lmc.weights.huggingface.export import export
from lmc.weights.init_base import apply_base
from tests.exports import FAMILIES, GPT2, LETTERS, in_memory, loaded
from tests.support import load_config


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return export(in_memory(GPT2)[0], tmp_path_factory.mktemp("base") / "model").folder


@pytest.fixture
def train_from(command, tiny_text, tmp_path, monkeypatch):
    monkeypatch.setattr("lmc.training.trackers.draw_curves", lambda runs: b"")

    def run(base, *flags):
        shared = ["--dataset=text", "--tgt_len=16", "--batch-size=8", "--max_step=2", "--mesh.data=1", "--dropout=0"]
        return command(
            "train", f"--init-from={base}", f"--data-path={tiny_text}", f"--run-dir={tmp_path}/run", *shared, *flags
        )

    return run


@pytest.mark.slow
def test_added_tokens_grow_the_table_and_start_as_the_average_token(train_from, base, tmp_path):
    assert train_from(base, "--special-tokens", "<a>", "<b>", "--learning-rate=1e-5").status == 0
    before, after = loaded(base)[1], loaded(tmp_path / "run")[1]
    table = before["embed.table"]
    np.testing.assert_allclose(after["embed.table"], [*table, table.mean(0), table.mean(0)], atol=1e-4)
    assert not np.array_equal(after["final_norm.scale"], before["final_norm.scale"])
    assert load_tokenizer(tmp_path / "run").encode("<b>") == [LETTERS.vocab_size + 1]


@pytest.mark.slow
def test_a_run_is_a_base_with_its_own_architecture_and_tokenizer(train_from, tiny_run, tmp_path):
    assert train_from(f"{tiny_run}@last", "--learning-rate=1e-5").status == 0
    before, after = loaded(f"{tiny_run}@last")[1], loaded(tmp_path / "run")[1]
    assert before.keys() == after.keys()
    assert 0 < max(np.abs(after[name] - before[name]).max() for name in before) < 1e-4
    assert load_tokenizer(tmp_path / "run").fingerprint == load_tokenizer(tiny_run).fingerprint


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "part", "new"),
    [
        (["--num-routed-experts=4", "--topk=2"], "layers.1.ffn.", "experts.up.kernel"),
        pytest.param(["--kv_lora_rank=4"], "layers.1.attention.", "kv_down.kernel", marks=pytest.mark.full),
    ],
)
def test_only_the_layer_under_study_is_new_and_trains(train_from, base, tmp_path, flags, part, new):
    status, _, err = train_from(base, "--lmc-layer-indices", "1", *flags, "--save-frequency=1", "--keep-every=1")
    assert status == 0 and f"Redrawn: the {'MoE' if 'ffn' in part else 'attention'} of layer 1" in err, err
    before, first, second = loaded(base)[1], loaded(f"{tmp_path}/run@1")[1], loaded(f"{tmp_path}/run@2")[1]
    studied = {name for name in second if name.startswith(part)}
    assert part + new in studied
    assert {name for name in second if not np.array_equal(second[name], first[name])} == studied
    assert all(np.array_equal(second[name], before[name]) for name in second.keys() - studied)


@pytest.mark.parametrize(
    ("flags", "part"),
    [(["--num-routed-experts=4", "--topk=2"], "ffn"), (["--kv_lora_rank=4"], "attention"), ([], "both")],
)
def test_options_that_repeat_the_base_s_redraw_nothing_more(tiny_run, flags, part):
    for files in ([], [str(tiny_run / "config.yaml")]):
        if files and part == "attention":
            flags = [*flags, "--model.attention=mla"]
        command = load_config([*files, f"--init-from={tiny_run}", "--lmc-layer-indices=0", *flags])
        assert apply_base(command)[0].init.redraw == part
    first_release = command.replace({"data.holdout": "tail", "init.redraw": "both"})
    for again in (command, command.replace({"data.holdout": "tail"})):
        assert apply_base(continuing(again, first_release))[0].init.redraw == "both"


def test_the_experts_of_other_layers_fix_the_options_of_redrawn_ones(tmp_path):
    export(in_memory(FAMILIES["mixtral"])[0], tmp_path / "base")
    command = load_config([f"--init-from={tmp_path}/base", "--lmc-layer-indices=0"])
    unset = command.replace({"model.moe.experts": 4, "model.moe.normalize": None})
    assert apply_base(unset)[0].model.moe.normalizes
    with pytest.raises(UserError, match="is 8, but 4 in the base"):
        apply_base(command.replace({"model.moe.experts": 8}))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--n_layer=3"], "is 3, but 2 in the base"),
        (["--num-routed-experts=4"], "--lmc-layer-indices"),
        (["--lmc-layer-indices", "2"], "numbered 0 to 1"),
        (["--lmc-layer-indices=1", "--optim.freeze=query"], "layers.1.attention.query.kernel at random values"),
        (["--tokenizer=byte"], "not the tokenizer"),
        (["--tgt_len=64"], "only 32 positions"),
    ],
)
def test_flags_that_contradict_the_base_are_refused(train_from, base, flags, message):
    status, _, err = train_from(base, *flags)
    assert status == 2 and message in err
