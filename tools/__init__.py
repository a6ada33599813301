"""Programs that build parts of the pack. They are not installed with it."""
