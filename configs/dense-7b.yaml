# A dense model of Llama 2 7B's shape on 64 TPU v5e chips: a trillion tokens, two million a step.
# Devices beyond 64 become replicas, and fewer shrink the mesh.
# Check a change with: lmc plan dense-7b --topology v5e:8x8, or h100:2x8
# lmc train dense-7b --distributed --data-path corpus/ --run-dir gs://BUCKET/dense-7b
model:
  layers: 32
  heads: 32
  width: 4096
  ffn_width: 11008
  vocab_size: 49152
  positions: rope
  rope: {pairing: halves}
  norm: rms
  activation: silu
  gated_mlp: true
  bias: false
  tie_embeddings: false
  dropout: 0.0
data: {dataset: text, tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct, batch_size: 512, length: 4096}
optim:
  learning_rate: 3.0e-4
  min_learning_rate: 3.0e-5
  beta2: 0.95
  weight_decay: 0.1
  steps: 480000
  rows_per_device: 2
compute: {remat: full, scan_layers: true}
mesh: {fsdp: 64, shrink: true}
run: {log_every: 10, eval_every: 1000, save_every: 500, eval_batches: 20}
