"""The stages of a render without ComfyUI. Each loads its network, uses it and lets it go."""
