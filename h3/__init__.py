"""The core: everything that makes a clip. It imports neither ComfyUI nor diffusers."""
