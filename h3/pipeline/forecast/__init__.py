"""Telling before a render what it will take: its work, its memory and its time."""
