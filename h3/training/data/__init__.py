"""Reading and checking the datasets that LoRAs are trained on."""
