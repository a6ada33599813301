"""The host tests run ComfyUI in this environment, so it needs that ComfyUI's packages."""

import subprocess
import sys

from comfyui_h3.harness.peers import find_comfyui

if __name__ == "__main__" and (host := find_comfyui()):
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "-r", host / "requirements.txt"], check=True
    )
