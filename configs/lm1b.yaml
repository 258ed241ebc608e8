# One Billion Words, with the sizes and schedule of Transformer-XL's base run, but with no memory and a full softmax.
# lmc train lm1b --data-path data/one-billion-words
model: {layers: 18, heads: 8, width: 1024, ffn_width: 4096, positions: sinusoidal}
data: {dataset: lm1b, batch_size: 224, length: 32}
optim: {learning_rate: 2.5e-4, steps: 500000}
