# GPT-2's smallest model on one GPU: 10 billion tokens, half a million a step and 16 rows at a time.
# lmc train gpt2-124m --data-path corpus/
model: {layers: 12, heads: 12, width: 768, ffn_width: 3072, vocab_size: 50257, positions: learned, dropout: 0.0}
data: {dataset: text, tokenizer: distilbert/distilgpt2, batch_size: 512, length: 1024}  # GPT-2's own tokenizer
optim:
  learning_rate: 6.0e-4
  min_learning_rate: 6.0e-5
  beta2: 0.95
  weight_decay: 0.1
  steps: 19000
  rows_per_device: 16
run: {log_every: 10, eval_every: 500, save_every: 500, eval_batches: 100}
