# IA3 on distilgpt2, sized for a laptop: lmc train ia3 --data-path FILE
init: {base: distilbert/distilgpt2}
adapter: {kind: ia3}
model: {dropout: 0}
data: {dataset: text, batch_size: 4, length: 128, fit_length: true}
optim: {steps: 50, warmup_steps: 5}
run: {log_every: 10}
