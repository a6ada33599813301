"""With this folder on PYTHONPATH, Python finds no comfy-kitchen, and nor do the processes that it starts."""

import sys

sys.modules["comfy_kitchen"] = None
