"""Prints the DiT's working memory for each row, beside diffusers' and stock ComfyUI's.

That is the peak of live tensors in a bfloat16 forward of two production-width blocks, on the meta device.
Attention, RMSNorm and ComfyUI's fused rotation count by their outputs, as on a GPU. All must do the same
FLOPs, within 0.1%.
"""

from comfyui_h3.harness.activations import figures

if __name__ == "__main__":
    for name, kib in figures().items():
        print(f"{name:22}{kib:6.1f} KiB per row")
