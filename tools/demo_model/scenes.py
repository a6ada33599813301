"""The scenes of the demo's world, the ways to phrase them, and those that training leaves out."""

from comfyui_h3.h3.weights.demo import COLOURS, DIRECTIONS, PHRASING, SHAPES, DemoScene

SCENES = [DemoScene(colour, shape, way) for colour in COLOURS for shape in SHAPES for way in DIRECTIONS]
# Never trained on, so that getting them right shows that the model combines words.
HELD_OUT = ("red", "up"), ("green", "left"), ("blue", "down")

PHRASINGS = (
    PHRASING,
    "a {colour} {shape} moving {direction}",
    "The {colour} {shape} goes {direction}, and a tone follows it.",
    "A {colour} {shape} slides to the {direction} on a dark background.",
    "{colour} {shape}, {direction}",
)


def is_held_out(scene: DemoScene) -> bool:
    return (scene.colour, scene.direction) in HELD_OUT
