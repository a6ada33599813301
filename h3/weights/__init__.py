"""From files on disk to networks, and the tiny random checkpoint."""
