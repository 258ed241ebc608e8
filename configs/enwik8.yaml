# enwik8, with the sizes and schedule of Transformer-XL's base run, but with no memory.
# That run has 22 rows a step; 24 divide among 2, 4 or 8 devices.
# lmc train enwik8 --data-path data/enwik8
model: {layers: 12, heads: 8, width: 512, ffn_width: 2048, positions: sinusoidal}
data: {dataset: enwik8, batch_size: 24, length: 512}
optim: {learning_rate: 2.5e-4, steps: 400000}
