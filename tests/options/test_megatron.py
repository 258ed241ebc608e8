"""Megatron's flags that stand for several options, or for one in other terms. The other files show those options."""

import logging

import yaml

from tests.options.cases import Has, cases
from tests.support import load_config

TOWER = "--model.image.encoder.kind siglip"


@cases(
    {
        "--model_provider llava_avlm": {"model.width": 4096, "model.audio.encoder.kind": "whisper"},
        "--model_provider llava_vlm --data.path x --dataset_provider llava_vlm": {"data.dataset": "webdataset"},
        "--language_model_type qwen2.5_7B": {"model.layers": 28, "model.kv_heads": 4, "model.attention_bias": True},
        "--language_model_checkpoint x": {"init.base": "x", "init.base_media": False},
        "--vision_model_type dinov2": {"model.image.encoder.kind": "dinov2"},
        "--hf_assign_unused_tokens <audio>,32002": {"data.special_tokens": ("<audio>",)},
        f"{TOWER} --pixel_shuffle": {"model.image.pixel_shuffle": 2},
        f"{TOWER} --image_seq_length 9": {"refused": Has("these tiles take 196 tokens")},
        f"{TOWER} --use_tiling": {"model.image.tiling": "aspect"},
        f"{TOWER} --use_tiling --use_area_weighted_aspect_ratio": {"model.image.tiling": "area"},
        f"{TOWER} --freeze_lm": {"optim.freeze": ("decoder",)},
        f"{TOWER} --freeze_vit": {"optim.freeze": ("image.encoders",)},
        f"{TOWER} --recompute_vision": {"compute.remat_image": "full"},
        "--recompute_granularity selective": {"compute.remat": "matmuls"},
        "--position_embedding_type rope": {"model.positions": "rope", "model.rope.pairing": "halves"},
        "--model.positions rope --rotary_percent 0.2": {"model.rope.dim": 10},
        "--model.positions rope --use_rope_scaling": {"model.rope.scaling": "llama3", "model.rope.factor": 8},
        "--untie_embeddings_and_output_weights": {"model.tie_embeddings": False},
        "--seq_length 99": {"data.length": 99},
        "--max_position_embeddings 999": {"model.max_positions": 999},
        "--online_evaluation_config online.yaml": {"answers.path": "q.json", "answers.top_k": 5},
        "--mesh.tensor 2 --encoder_tensor_model_parallel_size 1": {"said": Has("use all 2 devices of mesh.tensor")},
        "--encoder_pipeline_model_parallel_size 1": {"said": Has("no stage of their own")},
    }
)
def test_the_options_that_a_flag_sets(case, tmp_path, monkeypatch, caplog):
    def options(*words):
        caplog.clear()
        return load_config(words).flat() | {"said": caplog.text}

    online = {"task": "TextVQA", "gt_path": "q.json", "input_image_path": ".", "top_k": 5}
    (tmp_path / "online.yaml").write_text(yaml.safe_dump(online))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("lmc"), "propagate", True)
    caplog.set_level(logging.INFO, "lmc")
    case.assert_shown(options)
