"""The text encoder, Qwen3-VL, run with few of its weights in memory. Start at `encoder.py`."""
