# The nanogpt recipe's size and loss in a fraction of its steps: lmc train shakespeare --data-path input.txt
model:
  layers: 2
  heads: 5
  width: 160
  ffn_width: 960
  positions: rope
  rope: {base: 100}
  norm: rms
  qk_norm: true
  bias: false
  activation: relu2
  tie_embeddings: false
  zero_init_outputs: true
  dropout: 0
data: {dataset: text, tokenizer: char, batch_size: 16, length: 64, eval_batch_size: 32}
optim:
  name: muon
  learning_rate: 0.005
  muon_learning_rate: 0.025
  muon_momentum: 0.85
  rate_scales: [embed=10]
  beta2: 0.95
  weight_decay: 0
  steps: 180
  warmup_steps: 0
  schedule: wsd
  decay_fraction: 0.6
run: {log_every: 20}
