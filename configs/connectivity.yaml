# A character GPT-2 small enough to train many times on a laptop: the default of lmc study.
model: {layers: 3, heads: 4, width: 64, ffn_width: 256, positions: learned, dropout: 0.0}
data: {dataset: text, tokenizer: char, batch_size: 16, length: 64, eval_batch_size: 64}
optim: {learning_rate: 5.0e-3, weight_decay: 0.1, beta2: 0.99, steps: 1500, warmup_steps: 100}
run: {log_every: 100}
