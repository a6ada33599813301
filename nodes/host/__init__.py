"""The adapters between the pack and ComfyUI, "the host": the only code that touches its internals."""
