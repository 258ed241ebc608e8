"""LoRA, DoRA and IA3 adapters as PEFT folders, in and out."""
