"""Reading, conforming and writing pictures and sound."""
