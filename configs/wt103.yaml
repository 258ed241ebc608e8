# The reference LM trainer's run on word-level WikiText-103. These are also lmc's defaults.
# lmc train wt103 --data-path data/wikitext-103
model: {layers: 12, heads: 10, width: 500, ffn_width: 1000, positions: sinusoidal, dropout: 0.1}
data: {dataset: wt103, batch_size: 96, length: 256}
optim: {learning_rate: 2.5e-4, steps: 500000}
