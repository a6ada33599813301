"""The networks. Their modules are named as in ComfyUI's H3 files."""
