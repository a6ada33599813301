"""LoRAs: read from any dialect into one form, and applied beside the weights or merged into int8 ones."""
