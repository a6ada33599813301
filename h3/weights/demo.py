"""Where the demo model is: a toy with H3's architecture, which `h3/training/demo` trains."""

from pathlib import Path

DEMO_MODEL = Path(__file__).with_name("demo_model")
DEMO_NOTE = "The demo model is a toy and not H3: it knows one moving object on a 128×96 canvas, and its tone."
