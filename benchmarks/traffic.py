"""Prints the bytes that an int8 block, the text encoder and the video VAE move, the block's peak, and 2K's."""

from comfyui_h3.h3.models import kitchen
from comfyui_h3.harness.text_traffic import text_counts
from comfyui_h3.harness.traffic import peak_counts, table, traffic_counts
from comfyui_h3.harness.two_k import two_k_counts
from comfyui_h3.harness.vae_traffic import vae_counts


def main() -> None:
    if obstacle := kitchen.lacking("sol_attn"):
        print(f"The counts on the simulated card need sparse attention, and {obstacle}.")
    else:
        print(
            *table(traffic_counts() + peak_counts() + text_counts() + vae_counts() + two_k_counts()), sep="\n"
        )


if __name__ == "__main__":
    main()
