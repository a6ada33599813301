"""Training a LoRA, on example clips or from rewards with FlowGRPO. `launch.py` starts both kinds."""
