"""Spreading one clip, or one training run, across several processes, each with a device of its own."""
