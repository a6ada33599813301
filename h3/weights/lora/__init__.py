"""LoRAs: read from any dialect into one form, and applied beside the weights, never merged into them."""
