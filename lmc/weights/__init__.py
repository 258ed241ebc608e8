"""Where weights come from and go to: run folders, checkpoints and Hugging Face folders."""
