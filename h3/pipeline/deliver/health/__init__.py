"""Measures a clip for H3's typical faults."""
