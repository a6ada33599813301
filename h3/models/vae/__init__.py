"""The video VAE and the audio VAE, which convert between media and latents."""
