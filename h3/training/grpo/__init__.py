"""Reward training with FlowGRPO. Start at `run.py`."""
