"""The demo model: a small world that a program draws, and H3's architecture trained on it."""
