"""Prints the DiT's working memory for each row, beside diffusers' and stock ComfyUI's."""

from comfyui_h3.harness.activations import figures

if __name__ == "__main__":
    for name, kib in figures().items():
        print(f"{name:22}{kib:6.1f} KiB per row")
