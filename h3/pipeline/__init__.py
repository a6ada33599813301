"""Runs a render, from the request to the file. Start at `pipeline.py`."""
