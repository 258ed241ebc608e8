# A small model with latent attention and experts, on the documentation that ships with Python.
model:
  layers: 3
  heads: 4
  width: 128
  ffn_width: 384
  positions: rope
  norm: rms
  bias: false
  activation: relu2
  tie_embeddings: false
  zero_init_outputs: true
  dropout: 0
  mla: {q_rank: 0, kv_rank: 64, nope_size: 16, rope_size: 16, value_size: 32}
  moe: {experts: 4, top_k: 2, expert_width: 128, balance_loss: 0.01, layers: [1, 2]}
data: {dataset: text, path: "builtin:pydoc", tokenizer: char, batch_size: 16, length: 64}
optim:
  name: muon
  learning_rate: 0.005
  rate_scales: [embed=10]
  beta2: 0.95
  weight_decay: 0
  steps: 600
  warmup_steps: 10
  schedule: wsd
  decay_fraction: 0.6
run: {log_every: 25, eval_every: 150, save_every: 150, sample_prompt: "The for statement"}
