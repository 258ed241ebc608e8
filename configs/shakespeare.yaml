# The nanogpt recipe's size and loss in a fraction of its steps: lmc train shakespeare --data-path input.txt
model:
  layers: 4
  heads: 4
  width: 128
  ffn_width: 512
  positions: rope
  norm: rms
  qk_norm: true
  bias: false
  activation: relu2
  tie_embeddings: false
  zero_init_outputs: true
  dropout: 0
data: {dataset: text, tokenizer: char, batch_size: 12, length: 64}
optim:
  name: muon
  learning_rate: 0.005
  rate_scales: [embed=10]
  beta2: 0.95
  weight_decay: 0
  steps: 300
  warmup_steps: 0
  schedule: wsd
  decay_fraction: 0.6
run: {log_every: 25}
