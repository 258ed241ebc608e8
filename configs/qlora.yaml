# QLoRA on an 8B model, on one GPU: lmc train qlora --data-path CHATS
# Check a change with: lmc plan qlora --topology h100:1
init: {base: Qwen/Qwen3-8B}
adapter: {kind: lora, rank: 16, targets: [attention, ffn]}
model: {dropout: 0}
data: {dataset: chat, batch_size: 16, length: 4096}
optim: {learning_rate: 2.0e-4, weight_decay: 0, epochs: 1, rows_per_device: 2}
compute: {frozen_dtype: nf4, remat: full, scan_layers: true}
run: {log_every: 10, eval_every: 200, save_every: 200}
