"""Prints the bytes that an int8 block and the int8 decoder move, and the block's peak."""

from comfyui_h3.h3.models import kitchen
from comfyui_h3.harness.traffic import peak_counts, table, traffic_counts


def main() -> None:
    if obstacle := kitchen.lacking("sol_attn"):
        print(f"The counts on the simulated card need sparse attention, and {obstacle}.")
    else:
        print(*table(traffic_counts() + peak_counts()), sep="\n")


if __name__ == "__main__":
    main()
