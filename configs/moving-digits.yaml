# Which way does a digit move? A tiny video model, from scratch, on real MP4 files.
#   python tools/prepare_digits.py data/moving --mnist mnist.npz --moving 2000
#   lmc train moving-digits --data-path data/moving
model:
  layers: 2
  heads: 4
  width: 64
  ffn_width: 128
  positions: rope
  tie_embeddings: false
  dropout: 0.0
  image:
    height: 12
    # With black at 0, the background adds nothing to a frame's token; centred, it drowns the digit.
    encoder: {kind: siglip, patch: 12, layers: 1, width: 64, heads: 2, ffn_width: 128, mean: [0, 0, 0]}
    projector: {kind: affine}
  video: {frames: 4}
data:
  dataset: chat
  batch_size: 32
  length: 40
optim:
  name: muon
  learning_rate: 0.005
  muon_learning_rate: 0.01
  beta2: 0.95
  steps: 1000
  warmup_steps: 20
  schedule: wsd
  decay_fraction: 0.4
run:
  log_every: 100
  eval_every: 500
answers:
  best: exact_match
  max_new_tokens: 6
