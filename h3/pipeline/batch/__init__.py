"""Makes a list of shots, stage by stage, into a folder of clips or into one film. Start at `run.py`."""
