"""What the user asked for: the shot, with its original media, and the prompt's checks against it."""
