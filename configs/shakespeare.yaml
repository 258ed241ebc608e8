# The nanogpt recipe's size and loss in a fraction of its steps: lmc train shakespeare --data-path input.txt
model:
  layers: 2
  heads: 5
  width: 160
  ffn_width: 640
  positions: rope
  rope: {base: 15}
  norm: rms
  qk_norm: true
  bias: false
  attention_bias: true
  activation: silu
  gated_mlp: true
  tie_embeddings: false
  init_std: 0.04
  zero_init_outputs: true
  dropout: 0
data: {dataset: text, tokenizer: char, batch_size: 16, length: 64, eval_batch_size: 32}
optim:
  name: muon
  learning_rate: 0.005
  muon_learning_rate: 0.03
  muon_momentum: 0.82
  rate_scales: [embed=5]
  beta1: 0.7
  beta2: 0.95
  weight_decay: 0
  steps: 160
  warmup_steps: 0
  schedule: wsd
  decay_fraction: 0.9
run: {log_every: 20}
