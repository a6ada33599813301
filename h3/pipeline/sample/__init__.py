"""The second stage of a render: denoising, pass by pass. Start at `passes.py`."""
