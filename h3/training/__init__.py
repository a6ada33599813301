"""Training a LoRA from rewards with FlowGRPO. `run.train` is the way in."""
