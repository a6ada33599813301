"""Quantised weights: their formats, and the kernels that multiply by them."""
