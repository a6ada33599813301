"""Prints the bytes that an int8 block, the text encoder and the video VAE move, the block's peak, and 2K's.

Each kernel counts what it reads and writes once, with no cache, and a block is what a second one adds to a
forward. Stock is `harness/stock_block.py` and `stock_encoder.py`, on the same weights. Our peak is the worst of
no LoRA, an exact one and one merged at each step. Stock's is that of a forward with no text refiner.

The text encoder is counted on one layer, the video encoder on 5 and 22 frames, and the decoder, in exact
attention, on one window of one and two layers. Each is then scaled. `harness/two_k.py` counts the 2K recipe.

The causes of the missed targets, calculated:

- Sparse attention with no room reads three weights once for each of six chunks, 1.4 GB more than in one, and
  joins its groups of heads, 1.1 GB.
- Merging moves 10 bytes for each weight.
- An exact LoRA reads and writes every output once more (9.3 GB), as comfy-kitchen's `lora_bypass` does. It also
  keeps two residuals out of their products (1.6 GB), since a small update would otherwise be rounded away.
"""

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
