# LLaVA's second stage, after llava-pretrain, with LoRA on the frozen decoder. The projector trains along.
#   lmc train llava-lora --data-path DIR
init: {base: artifacts/llava-pretrain}
adapter: {kind: lora}
data: {dataset: chat, prompt_format: chatml, batch_size: 4, length: 128, fit_length: true, packing_buffer: 1000}
optim:
  train: [projector]
  rate_scales: [projector=0.5]
  beta2: 0.95
  steps: 24
  warmup_steps: 2
run: {log_every: 4, eval_every: 8}
