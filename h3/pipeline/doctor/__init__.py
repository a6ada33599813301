"""The doctor: checks of an install, and the files that it lacks."""
