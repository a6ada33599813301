"""A photo, a video and a song as a phone holds them, and checks of what is made from them."""

from fractions import Fraction
from itertools import accumulate

import av
import numpy as np
from PIL import ExifTags, Image

from comfyui_h3.harness.graphs import command_line_flags
from comfyui_h3.harness.media_files import rgb_of, tag_rotation, tone, write_sound, write_video
from comfyui_h3.harness.pictures import picture

PHOTO, VIDEO, SONG = "IMG_0001.jpg", "IMG_0002.mov", "我的歌.mp3"
PROMPT = "<Picture 1> moves as in <Video 1>, with <Audio 1> and <Audio 2>."
UPRIGHT = {"width": 64, "height": 96}
EDIT_FROM = 1.5  # seconds
# A phone slows its rate in poor light.
_TIMES = list(accumulate([Fraction(1, 30)] * 30 + [Fraction(1, 20)] * 9 + [Fraction(1, 30)] * 20, initial=0))


def write_phone_files(folder):
    """Writes the three files. The photo and the video lie on their sides, with a tag that says so."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    picture(96, 64, seed=1).save(folder / PHOTO, exif=exif)

    def as_a_phone(stream):
        # Under Wine, x265 can crash with its thread pool.
        stream.codec_context.options = {"x265-params": "log-level=none:crf=8:pools=none"}

    sideways = np.rot90(_upright_frames(), axes=(1, 2))
    sound = {"sound": tone(float(_TIMES[-1]), 44_100), "sound_rate": 44_100}
    write_video(folder / VIDEO, sideways, 30, times=_TIMES, codec="libx265", prepare=as_a_phone, **sound)
    tag_rotation(folder / VIDEO, -90)
    write_sound(folder / SONG, tone(2, 44_100, (220, 330)), 44_100, "libmp3lame")


def generate_arguments(model, folder):
    references = [f"--reference={folder / name}" for name in (PHOTO, VIDEO, SONG)]
    return ["generate", f"--model={model}", *references, *command_line_flags(prompt=PROMPT, **UPRIGHT)]


def edit_arguments(model, folder):
    flags = command_line_flags(**UPRIGHT)
    return ["edit", str(folder / VIDEO), f"--model={model}", f"--from={EDIT_FROM}", *flags]


def assert_is_the_clip(path):
    _, frames, sound = _played(path)
    assert frames.shape == (22, UPRIGHT["height"], UPRIGHT["width"], 3)
    assert frames.std() > 1 and sound.std() > 0


def assert_is_the_edit(path):
    """Checks that it is upright, keeps each frame's time, is the user's own at first and is new at the end."""
    times, frames, sound = _played(path)
    np.testing.assert_allclose(times, np.array(_TIMES, float), atol=1e-3)
    errors = np.abs(frames - _upright_frames()).mean(axis=(1, 2, 3))
    assert errors[times < 1].max() < 4 and errors[times > EDIT_FROM + 0.1].min() > 20
    first_second = tone(1, 44_100)
    assert np.abs(sound[:, :44_100] - first_second).mean() < 0.05 * np.abs(first_second).mean()


def _upright_frames():
    """Gives ramps that no turn or mirroring leaves the same, and that brighten with each frame."""
    index, row, column = np.mgrid[: len(_TIMES), : UPRIGHT["height"], : UPRIGHT["width"]]
    return np.stack([30 + 2 * row, 30 + 3 * column, 30 + 3 * index], axis=-1).astype(np.uint8)


def _played(path):
    with av.open(path) as file:
        frames = list(file.decode(video=0))
    with av.open(path) as file:
        sound = np.concatenate([frame.to_ndarray() for frame in file.decode(audio=0)], axis=1)
    pixels = np.stack([rgb_of(frame) for frame in frames]).astype(int)
    return np.array([frame.time for frame in frames]), pixels, sound
