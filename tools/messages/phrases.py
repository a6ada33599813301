"""What the canvas can show that the source does not have as a string of two words or more."""

from comfyui_h3.h3.base.translation import JOINTS

# Single words that fill a slot. An input's id needs no entry, and an option's value is shown as it is.
_WORDS = """
    audio bridge bridges bytes clip continuation cropped cut dataset decoder deinterlaced edit edits encoder
    extend extends film folder guide guides height keyframes length list media mono name number padded picture
    pictures redo redoes reference references refine refines shot sound sounds stereo tensors text video videos
    wide-gamut width Decoding Sampling Training
"""
# Phrases that the source builds from single words.
_BUILT = (
    *("text encoder", "video VAE", "audio VAE", "adjacent-cell cosine {value}", "seam ratio {value}"),
    *(
        "tile ratio {value}",
        "{steps} steps with shifts {shifts}",
        "{steps} {solver} steps with shifts {shifts}",
    ),
    *("{name} as {label}", "{name} at frame {frame}", "cropped to its middle {kept} and scaled to {size}"),
    "The result is in {path}.",
    "{steps} steps at sigmas {sigmas} with shifts {shifts}",
    "{steps} {solver} steps at sigmas {sigmas} with shifts {shifts}",
)
# The host's and the system's reasons, which stand in our box or in our sentences.
_REASONS = (
    "Required input is missing: {input}",
    "Value not in list: {input}: {text} not in {names_text}",
    "Value {value} smaller than min of {least}: {input}",
    "Value {value} bigger than max of {most}: {input}",
    "No such file or directory",
    "No space left on device",
    "Permission denied",
    "Invalid data found when processing input",
)
PHRASES = (*JOINTS, *_WORDS.split(), *_BUILT, *_REASONS)
