"""Fine-tuning: training a LoRA on example clips. Start at `run.py`."""
