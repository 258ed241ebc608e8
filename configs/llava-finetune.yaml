# LLaVA's second stage, after llava-pretrain: the decoder and the projector train, and the tower stays frozen.
#   lmc train llava-finetune --data-path DIR
init: {base: artifacts/llava-pretrain}
data: {dataset: chat, prompt_format: chatml, batch_size: 4, length: 128, fit_length: true, packing_buffer: 1000}
optim:
  freeze: [encoders]
  learning_rate: 1.0e-4
  rate_scales: [projector=5]
  beta2: 0.95
  steps: 24
  warmup_steps: 2
run: {log_every: 4, eval_every: 8}
