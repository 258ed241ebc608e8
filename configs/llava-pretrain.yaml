# LLaVA's first stage, sized for a laptop: a new projector between a frozen tower and a frozen decoder.
#   lmc train llava-pretrain --data-path DIR
# Then llava-finetune or llava-lora. For real use, raise the height, the length, the batch and the steps.
init:
  base: HuggingFaceTB/SmolLM2-135M-Instruct
  image: [facebook/dinov2-small]
  allow_missing_projector: true
model:
  image: {height: 84, encoder: {feature_layer: -2, drop_class_tokens: true}}
data: {dataset: chat, prompt_format: chatml, batch_size: 4, length: 128, fit_length: true, packing_buffer: 1000}
optim:
  freeze: [decoder, encoders]
  learning_rate: 1.0e-3
  beta2: 0.95
  steps: 24
  warmup_steps: 2
run: {dir: artifacts/llava-pretrain, log_every: 4, eval_every: 8}
