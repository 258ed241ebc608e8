# The size at which Theus et al. connect language models: lmc study connectivity-large --studies dense ...
model: {layers: 6, heads: 4, width: 256, ffn_width: 1024, positions: learned, dropout: 0.1}
data: {dataset: text, tokenizer: "bpe:8192", batch_size: 8, length: 128, eval_batch_size: 32}
optim: {learning_rate: 1.0e-3, weight_decay: 0.1, beta2: 0.99, steps: 1500, warmup_steps: 100}
run: {log_every: 100, eval_every: 250}
