"""The diffusion transformer (DiT), which denoises picture and sound together. Start at `network.py`."""
