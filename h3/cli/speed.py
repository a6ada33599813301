"""The flags that make a render faster."""

from argparse import ArgumentParser, Namespace

from ..speed import ATTENTIONS, AUTO, EXACT, LORA_MODES, Speed


def add_speed_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--attention",
        choices=ATTENTIONS,
        default=EXACT,
        help="int8 is faster and sparse the fastest, and both are approximate; default %(default)s",
    )
    add(
        "--lora-mode",
        choices=LORA_MODES,
        default=AUTO,
        help="merged into int8 weights is faster; the default, auto, merges unless the attention is exact",
    )
    add(
        "--weight-ram",
        type=float,
        metavar="GB",
        help="the most RAM for the weights that the device has no room for; default: all that fit",
    )


def read_speed(options: Namespace) -> Speed:
    return Speed(options.attention, options.lora_mode)
