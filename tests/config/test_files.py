import json
import random

import pytest
import yaml

from lmc.config.files import MAX_BYTES, dump_config, parse_saved_config, recipes
from lmc.config.identity import differences, identity, run_name
from lmc.config.loading import OPTIONS
from lmc.config.patterns import matches, select
from lmc.config.resolve import resolve
from lmc.errors import UserError
from tests.support import LLAMA, MLA, MOE, load_config, tiny_config

TEXT = "model:\n  layers: 3\n\noptim:\n  learning_rate: 1e-4\ndata: {path: données/文.txt}\n"


@pytest.fixture
def load(tmp_path):
    def load(content, *flags):
        path = tmp_path / "my run.YAML"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config([str(path), *flags])

    return load


@pytest.mark.parametrize("name", recipes())
def test_every_recipe_loads(name):
    assert load_config([name]).flat(given=True)


def test_exponents_are_numbers_everywhere(load):
    config = load(TEXT + "optim.eps: 1e-4\n", "--optim.weight_decay", "1e-4")
    assert config.optim.learning_rate == config.optim.eps == config.optim.weight_decay == 0.0001


def test_text_stays_text(load):
    config = load("wandb: {project: no, group: 007, entity: 1e3}\nrun: {sample_prompt: none}")
    assert (config.wandb.project, config.wandb.group, config.wandb.entity) == ("no", "007", "1e3")
    assert config.run.sample_prompt == "none"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(load, encoding, newline):
    config = load(TEXT.replace("\n", newline).encode(encoding))
    assert (config.model.layers, config.data.path) == (3, "données/文.txt")


def test_files_apply_left_to_right_and_flags_last(tmp_path):
    (tmp_path / "a.yaml").write_text("n_layer: 2\nn_inner: 5\nmax_step: 100\nwarmup_step: 50")
    config = load_config(["--n_inner", "6", "demo", str(tmp_path / "a.yaml"), "--model.moe.layers=1", "--max_step=9"])
    assert (config.model.layers, config.model.ffn_width, config.model.width) == (2, 6, 128)
    assert (config.optim.steps, config.optim.warmup_steps) == (9, None)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("model:\n  layer: 3", "Did you mean model.layers"),
        ("seed: 1\nseed: 2", "line 2: seed is given twice"),
        ("n_layer: 1\nmodel: {layers: 2}", "given twice"),
        ("model: 3", "group of options"),
        ("- 1", "key: value"),
        ("model:\n\tlayers: 3", "line 2"),
        ("seed:\xa01\nn_layer: 2", "line 2"),
        ("seed: " + "[" * 5000, "depth exceeded"),
        ("a: &a [1, 1]\nb: [*a, *a]", "alias"),
        ("seed: !!python/object/apply:os.getpid []", "constructor"),
        ("#" * (MAX_BYTES + 1), "256 KiB"),
        (b"data: {path: \xc3\xa9\xe9}", "UTF-8"),
        ("seed: 1\n---\nseed: 2", "expected a single document"),
        ("adapter_tuning: {norm_type: rmsnorm}", "must be mixedfusedlayernorm or layernorm"),
        ("adapter: {new_tokens: 2}", "Unknown option"),
        ("format_version: 3", "upgrade lmc"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_the_cause(load, content, words):
    with pytest.raises(UserError, match=r"my run\.YAML") as error:
        load(content)
    assert words in str(error.value)


def test_a_second_data_file_is_not_read_as_options(tmp_path):
    (tmp_path / "b.txt").write_text("seed: 1")
    with pytest.raises(UserError, match="--data-path takes one file or folder"):
        load_config(["--data-path", "a.txt", str(tmp_path / "b.txt")])


def test_no_value_gives_anything_but_a_config_or_a_message(load):
    rng = random.Random(0)
    values = ["0", "-1", "3", "1e99", "0.5", "x", "null", "true", "[]", "[1, 2]", "[[1]]", "{a: 1}", "[{a: 1}]", "''"]
    accepted = 0
    for name in OPTIONS:
        for value in rng.sample(values, 4):
            for attempt, argument in ((load, f"{name}: {value}"), (load_config, [f"--{name}", value])):
                try:
                    accepted += bool(attempt(argument))
                except UserError as error:
                    assert str(error)
    assert accepted > 50


def test_a_nemo_file(load):
    config = load(
        """
model:
  language_model_path: base
  nemo_path: out
  adapter_tuning:
    {type: parallel_adapter, adapter_dim: 50, adapter_dropout: 0.1, norm_position: post, norm_type: layernorm,
     column_init_method: normal, row_init_method: xavier}
  task_templates:
    - {taskname: qa, prompt_template: "Q: {q} A: {a}", answer_field: a, answer_only_loss: True, truncate_field: q,
       total_virtual_tokens: 0, virtual_token_splits: []}
"""
    )
    adapter = config.adapter
    assert (config.init.base, adapter.output, adapter.kind, adapter.rank) == ("base", "out", "houlsby", 50)
    assert (adapter.norm_position, adapter.column_init, adapter.row_init) == ("post", "normal", "xavier")
    assert config.data.task_templates[0].answer_only_loss is True
    assert parse_saved_config(dump_config(config), "saved").data == config.data


@pytest.mark.parametrize("changes", [{}, MOE | MLA, LLAMA, {"wandb.group": "null", "data.path": "~"}])
def test_a_saved_config_reads_back_unchanged(changes):
    config = tiny_config(changes)
    saved = parse_saved_config(dump_config(config), "saved")
    assert differences(config, saved) == ({}, {})
    assert (saved.model.mla_layers, run_name(saved)) == (config.model.mla_layers, run_name(config))


def test_a_file_of_the_user_s_own_does_not_pass_for_a_run_s():
    with pytest.raises(UserError, match="not written by a run"):
        parse_saved_config(b"seed: 1", "exp/config.yaml")
    assert parse_saved_config("format_version: 1\nseed: 1".encode("utf-16"), "exp/config.yaml").seed == 1


def test_only_identity_names_a_run():
    config = tiny_config(MLA)
    fixed = {"seed": 1, "model.mla.kv_rank": 4, "data.dataset": "text", "optim.beta1": 0.5, "data.length": 4}
    free = {"optim.steps": 99, "mesh.fsdp": 2, "run.log_every": 3, "compute.remat": "full", "data.path": "moved"}
    names = {run_name(config.replace({name: value})) for name, value in fixed.items()}
    assert len(names | {run_name(config), run_name(config, "other data")}) == len(fixed) + 2
    assert run_name(config.replace(free)) == run_name(config)
    assert [set(part) for part in differences(config, config.replace(fixed | free))] == [set(fixed), set(free)]


NESTED = """
model.image: {encoder: {kind: siglip}, more_encoders: [{kind: clip, width: 1152}]}
data: {dataset: tasks, task_templates: [{taskname: qa, prompt_template: "{q}"}]}
"""


def test_options_that_a_later_version_adds_leave_a_run_its_name_and_let_it_resume(load):
    config = resolve(load(NESTED), vocab_size=9, steps_per_epoch=None, accelerator=False)
    older = yaml.safe_load(dump_config(config))
    image = older["model"]["image"]
    del older["optim"]["clip_norm"], older["model"]["mla"], older["data"]["task_templates"][0]["truncate_field"]
    del image["encoder"]["patch_bias"], image["more_encoders"][0]["first_norm"]  # these two come from presets
    saved = parse_saved_config(yaml.safe_dump(older), "saved")
    assert differences(saved, config) == ({}, {})
    name = "tasks-layer12-embd500-heads10-sinusoidal-lr0.00025-size96-seed0-7e882e65"  # as in the first release
    assert run_name(saved, "data") == run_name(config, "data") == name
    assert json.loads(json.dumps(identity(config)))["model.image.more_encoders"] == [{"kind": "clip", "width": 1152}]
    assert set(differences(saved, config.replace({"model.image.encoder.patch_bias": False}))[0]) == {
        "model.image.encoder.patch_bias"
    }


def test_what_lmc_worked_out_is_worked_out_again_from_a_saved_config(load):
    saved = dump_config(load("init.base: m\nadapter: {kind: lora}").replace({"adapter.new_tokens": 3}))
    assert (parse_saved_config(saved, "saved").adapter.new_tokens, load(saved).adapter.new_tokens) == (3, 0)


def test_patterns_cover_whole_parts_of_a_name():
    name = "layers.13.attention.query_norm.scale"
    assert all(matches(pattern, name) for pattern in ("layers.13", "attention", "*norm", "layers.*.scale"))
    assert not any(matches(pattern, name) for pattern in ("layers.1", "query", "3"))
    with pytest.raises(UserError, match="Did you mean attention"):
        select(["scale", "atention"], [name], "optim.freeze")


@pytest.mark.parametrize(
    ("earlier", "flags", "expected"),
    [
        ("model.moe: {experts: 4, top_k: 3, balance_loss: 0.1}", "--num-routed-experts 0", {"model.moe.top_k": 0}),
        ("model.moe: {experts: 4, top_k: 3}", "--num-routed-experts 8", {"model.moe.top_k": 3}),
        ("kv_lora_rank: 16", "--model.attention ordinary", {"model.mla.kv_rank": 8}),
        ("model: {positions: rope, rope: {base: 9, dim: 2}}", "--model.positions learned", {"model.rope.base": 10000}),
        ("model: {mla.q_rank: 2, positions: rope, rope.base: 9}", "--model.positions learned", {"model.rope.base": 9}),
        ("optim: {name: muon, muon_momentum: 0.5}", "--optim.name adamw", {"optim.muon_momentum": 0.95}),
        ("optim: {schedule: wsd, decay_fraction: 1}", "--optim.schedule cosine", {"optim.decay_fraction": 0.2}),
        ("max_step: 7", "--epochs 2", {"optim.steps": None, "optim.epochs": 2}),
        ("data-path: a", "--data.mixture b=1 c=1", {"data.path": ""}),
        ("data.mixture: [b=1, c=1]", "--data-path a", {"data.mixture": ()}),
        ("run-dir: a", "--model-save-dir b", {"run.dir": None}),
        ("wandb.enabled: false", "--wandb-group g", {"wandb.enabled": None}),
    ],
)
def test_a_later_choice_drops_the_earlier_options_that_it_rules_out(load, earlier, flags, expected):
    assert load(earlier, *flags.split()).flat().items() >= expected.items()


def test_groups_of_experts_need_a_limit_to_mean_anything(load):
    with pytest.raises(UserError, match=r"needs model\.moe\.top_groups"):
        load("model.moe: {experts: 4, groups: 2}")


def test_the_config_of_a_copied_run_continues_the_copy(tmp_path):
    (tmp_path / "config.yaml").write_text("run.dir: original")
    assert load_config([f"{tmp_path}/config.yaml"]).run.dir == "original"
    (tmp_path / "checkpoints").mkdir()
    assert load_config([f"{tmp_path}/config.yaml"]).run.dir == str(tmp_path)


@pytest.mark.parametrize("text", ['run.dir: "a\\0"', 'data.mixture: ["a\\0=1"]', "epochs: 1e308"])
def test_values_that_the_system_would_choke_on_are_refused(load, text):
    with pytest.raises(UserError, match=text.partition(":")[0]):
        load(text)
