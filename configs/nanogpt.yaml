# nanoGPT's CPU settings on GPT-2's block, which has biases: lmc train nanogpt --data-path input.txt
model: {layers: 4, heads: 4, width: 128, ffn_width: 512, positions: learned, activation: gelu, dropout: 0}
data: {dataset: text, tokenizer: char, batch_size: 12, length: 64}
optim: {learning_rate: 1e-3, min_learning_rate: 1e-4, beta2: 0.99, weight_decay: 0.1, steps: 2000, warmup_steps: 100}
run: {log_every: 50, eval_every: 500, save_every: 500}
