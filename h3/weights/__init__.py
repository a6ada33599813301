"""Loading networks from their files on disk, and writing the tiny random checkpoint."""
