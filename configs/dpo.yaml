# DPO with LoRA on distilgpt2, sized for a laptop: lmc train dpo --data-path pairs.jsonl [--init-from RUN]
init: {base: distilbert/distilgpt2}
adapter: {kind: lora}
objective: {name: dpo}
data: {dataset: chat, batch_size: 8, length: 32, fit_length: true}
optim: {steps: 80, warmup_steps: 8, learning_rate: 1.0e-3}
run: {log_every: 10}
