# Name the digit in a picture or a recording: one small model, from scratch, in minutes on a laptop.
#   python tools/prepare_digits.py data/digits --mnist mnist.npz --spoken free-spoken-digit-dataset.tar.gz
#   lmc train digits --data-path data/digits
model:
  layers: 2
  heads: 2
  width: 64
  ffn_width: 128
  positions: rope
  norm: rms
  bias: false
  activation: relu2
  tie_embeddings: false
  dropout: 0
  image:
    height: 16  # with so few pictures, a coarse tile generalises better than MNIST's own 28 pixels
    encoder: {kind: siglip, patch: 4, layers: 2, width: 64, heads: 4, ffn_width: 128, dropout: 0.1, mean: [0, 0, 0]}
    projector: {kind: affine}
  audio:
    seconds: 1.2
    mels: 32
    encoder: {kind: whisper, layers: 2, width: 64, heads: 2, ffn_width: 128, dropout: 0.1}
    projector: {kind: affine}
data: {dataset: chat, batch_size: 8, length: 256, packing_buffer: 10000, image_slots: 4, audio_slots: 2}
optim:
  name: muon
  learning_rate: 0.005
  muon_learning_rate: 0.01
  beta2: 0.95
  weight_decay: 0.1
  steps: 2000
  warmup_steps: 20
  schedule: wsd
  decay_fraction: 0.7
run: {log_every: 100, eval_every: 1000, save_every: 500}
answers: {best: exact_match, max_new_tokens: 8}
