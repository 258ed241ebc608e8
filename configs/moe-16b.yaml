# MoE and MLA of DeepSeek-V2-Lite's shape on 64 TPU v5p chips: a trillion tokens, four million a step.
# Devices beyond 64 become replicas, and fewer shrink the mesh.
# Check a change with: lmc plan moe-16b --topology v5p:4x4x4, or h100:4x8
# lmc train moe-16b --distributed --data-path corpus/ --run-dir gs://BUCKET/moe-16b
model:
  layers: 27
  heads: 16
  width: 2048
  ffn_width: 10944
  vocab_size: 102400  # DeepSeek's; lower it to the size of the tokenizer that you train with
  positions: rope
  norm: rms
  norm_eps: 1.0e-6
  activation: silu
  gated_mlp: true
  bias: false
  tie_embeddings: false
  dropout: 0.0
  init_std: 0.006
  mla: {q_rank: 0, kv_rank: 512, nope_size: 128, rope_size: 64, value_size: 128}
  moe:
    experts: 64
    shared_experts: 2
    top_k: 6
    expert_width: 1408
    balance_loss: 0.001
    layers: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26]
data: {dataset: text, tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct, batch_size: 1024, length: 4096}
optim:
  learning_rate: 4.2e-4
  min_learning_rate: 4.2e-5
  beta2: 0.95
  weight_decay: 0.1
  steps: 240000
  rows_per_device: 4
compute: {remat: full, scan_layers: true}
mesh: {fsdp: 16, expert: 4, shrink: true}
run: {log_every: 10, eval_every: 1000, save_every: 500, eval_batches: 20}
