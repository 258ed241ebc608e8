import subprocess
import sys
from unittest.mock import Mock

import pytest

from lmc.cli.main import COMMANDS, main
from lmc.config.aliases import ALIASES
from lmc.config.loading import OPTIONS
from lmc.config.resolve import resolve
from lmc.errors import UserError
from tests.support import load_config

# flag: the option behind it, its default once resolved, and another value
REFERENCE = {
    "n_layer": ("model.layers", 12, 3),
    "n_head": ("model.heads", 10, 5),
    "n_embd": ("model.width", 500, 40),
    "n_inner": ("model.ffn_width", 1000, 7),
    "dtype": ("compute.dtype", "bfloat16", "float16"),
    "position-embeddings": ("model.positions", "sinusoidal", "rope"),
    "rotary-dim": ("model.rope.dim", 0, 4),
    "q_lora_rank": ("model.mla.q_rank", 8, 9),
    "kv_lora_rank": ("model.mla.kv_rank", 8, 10),
    "qk_nope_head_dim": ("model.mla.nope_size", 64, 11),
    "qk_rope_head_dim": ("model.mla.rope_size", 64, 12),
    "v_head_dim": ("model.mla.value_size", 64, 13),
    "attention-bias": ("model.attention_bias", None, True),
    "num-shared-experts": ("model.moe.shared_experts", 1, 2),
    "num-routed-experts": ("model.moe.experts", 0, 6),
    "topk": ("model.moe.top_k", 0, 3),
    "routed-scaling-factor": ("model.moe.scaling_factor", 1.0, 2.5),
    "lmc-layer-indices": ("init.layers", (), (1,)),
    "dataset": ("data.dataset", "wt103", "enwik8"),
    "data-path": ("data.path", "", "some folder"),
    "batch-size": ("data.batch_size", 96, 14),
    "tgt_len": ("data.length", 256, 15),
    "eval_tgt_len": ("data.eval_length", None, 16),
    "ext_len": ("data.context", 0, 17),
    "seed": ("seed", 0, 18),
    "learning-rate": ("optim.learning_rate", 2.5e-4, 0.5),
    "max_step": ("optim.steps", 500_000, 19),
    "warmup_step": ("optim.warmup_steps", 2000, 4),
    "eta_min": ("optim.min_learning_rate", 1e-8, 0.125),
    "weight-decay-rate": ("optim.weight_decay", 0.01, 0.25),
    "adamw-beta1": ("optim.beta1", 0.9, 0.75),
    "adamw-beta2": ("optim.beta2", 0.999, 0.875),
    "adamw-eps": ("optim.eps", 1e-8, 1e-5),
    "logging-frequency": ("run.log_every", 200, 20),
    "eval-frequency": ("run.eval_every", 4000, 21),
    "save-frequency": ("run.save_every", 4000, 22),
    "model-save-dir": ("run.save_dir", "artifacts/", "elsewhere"),
    "restore-checkpoint-path": ("run.restore", None, "old"),
    "wandb-project": ("wandb.project", "GPT2-Wikitext103", "007"),
    "wandb-entity": ("wandb.entity", "", "no"),
    "wandb-group": ("wandb.group", "", "1e3"),
    "wandb-run-dir": ("wandb.dir", ".wandb", "logs"),
}


def resolved(line, accelerator=False):
    return resolve(load_config(line.split()), vocab_size=50, steps_per_epoch=10, accelerator=accelerator)


def test_the_reference_defaults():
    config = resolved("--mem_len 0", accelerator=True)
    assert len(REFERENCE) + 1 == 43
    assert {flag: config.flat()[name] for flag, (name, *_) in REFERENCE.items()} == {
        flag: default for flag, (_, default, _) in REFERENCE.items()
    }
    assert not (config.model.mla_layers or config.model.moe_layers or config.wandb.on)
    assert (config.model.dropout, config.model.max_positions, config.data.eval_row_length) == (0.1, 256, 256)
    assert resolved("").compute.dtype == "float32"


@pytest.mark.parametrize("spell", [str, lambda flag: flag.replace("_", "-"), lambda flag: flag.replace("-", "_")])
def test_each_reference_flag_sets_its_option(spell):
    argv = ["--model.mla.layers", "0"]
    for flag, (_, _, value) in REFERENCE.items():
        argv += [f"--{spell(flag)}", *(() if value is True else map(str, value if type(value) is tuple else [value]))]
    values = load_config(argv).flat()
    assert [values[name] for name, *_ in REFERENCE.values()] == [value for *_, value in REFERENCE.values()]


def test_a_switch_takes_only_its_own_words_and_values_stay_as_they_are():
    switches = ("--model.gated_mlp", "--Model.Gated-MLP off", "--model.gated_mlp=1", "--no-model.gated_mlp")
    configs = [load_config([*switch.split(), "demo"]) for switch in switches]
    assert [config.model.gated_mlp for config in configs] == [True, False, True, False]
    assert {config.model.width for config in configs} == {128}
    config = load_config(["--wandb-group=--A_b", "--run.sample_prompt", "-- A_b"])
    assert (config.wandb.group, config.run.sample_prompt) == ("--A_b", "-- A_b")


def test_every_alias_has_an_option():
    assert set(ALIASES.values()) <= set(OPTIONS)


def test_what_the_reference_leaves_open():
    assert resolved("--v_head_dim 64").model.mla_layers == tuple(range(12))
    assert resolved("--num-routed-experts 4").model.moe.top_k == 2
    assert resolved("--max_step 500").optim.warmup_steps == 50
    assert resolved("--epochs 2.5").optim.steps == 25
    assert resolved("--wandb-group g").wandb.on
    assert resolved("--max_step 5e5").optim.steps == 500_000


@pytest.mark.parametrize(
    ("line", "unused"),
    [
        ("--num-routed-experts 0", "--topk 2 --num-shared-experts 3 --routed-scaling-factor 2.5"),
        ("--position-embeddings learned", "--rotary-dim 4 --topk 1"),
        ("--position-embeddings rope --kv_lora_rank 4", "--rotary-dim 4"),
        ("--model.attention ordinary", "--q_lora_rank 4 --v_head_dim 6"),
        ("demo --optim.name sgd --optim.schedule constant", "--adamw-beta2 0.5 --adamw-eps 1e-5 --eta_min 1e-6"),
    ],
)
def test_a_reference_flag_that_a_run_has_no_use_for_is_named_and_changes_nothing(line, unused, monkeypatch):
    monkeypatch.setattr("lmc.config.unused_flags.log", log := Mock())
    assert resolved(f"{line} {unused}").flat() == resolved(line).flat()
    [(_, remark)] = [call.args for call in log.info.call_args_list]
    assert all(flag in remark for flag in unused.split()[::2])


def test_a_reference_flag_that_some_layer_uses_is_kept_and_a_file_is_refused(tmp_path):
    assert resolved("--position-embeddings rope --model.mla.layers 0 --rotary-dim 4").model.rope.dim == 4
    assert load_config(["--init-from=model", "--position-embeddings=rope", "--rotary-dim=4"]).model.rope.dim == 4
    (tmp_path / "a.yaml").write_text("topk: 2")
    with pytest.raises(UserError, match="top_k"):
        load_config([str(tmp_path / "a.yaml")])


def test_resolving_twice_changes_nothing():
    once = resolved("--epochs 3 --num-routed-experts 4 --kv_lora_rank 4")
    assert resolve(once, vocab_size=50, steps_per_epoch=10, accelerator=True) == once


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--n_layers 2", "Did you mean --n_layer"),
        ("--optim.learnin_rate 1", "Did you mean --optim.learning_rate"),
        ("--heads 2", "--model.heads"),
        ("--no-n_layer", "Unknown option --no-n_layer"),
        ("dmeo", "Did you mean demo"),
        ("--n_layer", "--model.layers: expected one argument"),
        ("--n_layer 0", "--n_layer"),
        ("--n_layer two", "--n_layer"),
        ("--n_layer 99999999", "1024"),
        ("--n_head 7", "must divide"),
        ("--num-routed-experts 2 --topk 3", "more than the 2"),
        ("--model.moe.top_k 2", "--num-routed-experts"),
        ("--model.moe.scaling_factor 2", "would change nothing"),
        ("--num-routed-experts 2 --topk 1 --model.moe.normalize", "could not learn"),
        ("--batch-size 10 --optim.accumulate 4", "must divide"),
        ("--model.rope.dim 4", "rope"),
        ("--topk 2 --model.moe.top_k 2", "--num-routed-experts"),
        ("--optim.name sgd --optim.beta2 0.5", "would change nothing"),
        ("--optim.schedule constant --min-lr 1e-5", "would change nothing"),
        ("--hosts.heartbeat_seconds 5", "would change nothing: it needs hosts.distributed"),
        ("--model.positions none --kv_lora_rank 4 --model.rope.base 50", "would change nothing"),
        ("--position-embeddings rope --rotary-dim 3", "even"),
        ("--position-embeddings rope --rotary-dim 52", "head size"),
        ("--position-embeddings alibi", "'learned'"),
        ("--position-embeddings learned --eval_tgt_len 512", "256 positions"),
        ("--lmc-layer-indices 12", "0 to 11"),
        ("--mem_len 64", "--ext_len"),
        ("--learning-rate nan", "finite"),
        ("--learning-rate -1", "greater than 0"),
        ("--max_step 5 --warmup_step 6", "exceeds"),
        ("--num-routed-experts 4 --model.moe.layers", "cannot be empty"),
        ("--no-init.base_media", "needs init.base"),
        ("--adapter lora", "--init-from"),
        ("--init-from m --adapter ia3 --adapter.rank 4", "not ia3"),
    ],
)
def test_a_mistake_is_named(line, words):
    with pytest.raises(UserError) as error:
        load_config(line.split())
    assert words in str(error.value)


def test_a_table_smaller_than_the_tokenizer_is_refused_with_both_sizes():
    with pytest.raises(UserError, match=r"40.*50"):
        resolved("--model.vocab_size 40")


def test_a_mistake_exits_2_without_a_traceback(capsys):
    assert (
        main(["train", "--n_layers", "2"])
        == main(["trian"])
        == main(["train", "--run-dir=a", "--model-save-dir=b"])
        == 2
    )
    out, err = capsys.readouterr()
    assert not out and "Did you mean train?" in err and "give only one" in err and "Traceback" not in err


def test_help_and_mistakes_import_no_heavy_library():
    script = f"""
import sys, lmc
from lmc.cli.main import main
assert [main([command, "--help"]) for command in {list(COMMANDS)}] == [0] * {len(COMMANDS)}
assert main(["train", "--n_head", "7"]) == 2
assert [main([command, "--misspelt"]) for command in {list(COMMANDS)}] == [2] * {len(COMMANDS)}
assert main(["train", "demo", "--optim.steps=-1"]) == main(["train", "--optim.name=adamx"]) == 2
assert not {{"jax", "numpy", "transformers", "matplotlib", "scipy", "etils", "rich", "fsspec"}} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "--n_layer" in result.stdout


def test_the_first_step_waits_for_no_library_that_only_saves_plots_or_other_data_need():
    script = "import sys, lmc.cli.progress, lmc.training.run; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    later = {"orbax.checkpoint", "matplotlib", "scipy.linalg", "scipy.optimize", "transformers", "pyarrow", "jinja2"}
    assert "jax" in imported and not later & set(imported)
