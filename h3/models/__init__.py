"""H3's networks: the DiT, the two VAEs and the text encoder. Modules are named as in ComfyUI's H3 files."""
