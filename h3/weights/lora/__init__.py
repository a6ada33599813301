"""LoRAs of every kind and dialect, applied beside the weights or merged into int8 ones."""
