"""The prompt, and what Qwen is shown along with it."""
