"""Reading and checking what the user asked for: a clip's size, length and media, and its prompt."""
