"""Small video and sound files, of the kinds that users bring."""

import math
import struct
from fractions import Fraction

import av
import av.filter
import numpy as np
from av.video.reformatter import Colorspace

from .pictures import picture

LOSSLESS = {"codec": "ffv1", "pixels": "bgr0", "sound_codec": "pcm_f32le"}  # for a .mkv or a .nut
_CLOCK = Fraction(1, 120_000)


def tone(seconds, rate=32_000, hertz=(440, 660)):
    """[channels, samples], with a pitch of its own on each channel; 0 is silence."""
    time = np.arange(round(seconds * rate)) / rate
    return np.stack([0.25 * np.sin(2 * np.pi * pitch * time) for pitch in hertz]).astype(np.float32)


def hiss(samples, seed=0):
    return np.random.default_rng(seed).uniform(-0.8, 0.8, (2, samples)).astype(np.float32)


def footage(count, width=96, height=64, seed=0):
    """Frames that all differ."""
    return np.stack([np.asarray(picture(width, height, 1000 * seed + index)) for index in range(count)])


def counting(count, width=48, height=32):
    """Flat frames that tell their own index: see `index_of`."""
    colours = [(index // 256, index % 256, 0) for index in range(count)]
    return np.broadcast_to(np.array(colours, np.uint8)[:, None, None], (count, height, width, 3))


def combed(count, order="tff"):
    """Frames of a moving bar, each woven from two moments, and the whole picture at the first of them."""
    moments = np.full((2 * count, 32, 96, 3), 30, np.uint8)
    for index, moment in enumerate(moments):
        moment[:, (np.arange(24) + 10 * index) % 96] = 220
    frames, later = moments[::2].copy(), int(order == "tff")
    frames[:, later::2] = moments[1::2, later::2]
    return frames, moments[::2]


def filtered(frames, name, arguments):
    """The frames through one of FFmpeg's filters that gives a frame for each."""
    graph, first = av.filter.Graph(), frames[0]
    source = graph.add_buffer(width=first.width, height=first.height, format=first.format, time_base=_CLOCK)
    graph.link_nodes(source, graph.add(name, arguments), graph.add("buffersink")).configure()
    for frame in frames:
        graph.push(frame)
        yield graph.pull()


def write_interlaced(path, frames, order="tff"):
    with av.open(str(path), "w") as container:
        options = {"crf": "1", "g": "6", "flags": "+ildct", "preset": "veryfast"}
        stream = container.add_stream("libx264", 24, options, width=frames.shape[2], height=frames.shape[1])
        woven = [av.VideoFrame.from_ndarray(frame).reformat(format="yuv420p") for frame in frames]
        for index, frame in enumerate(filtered(woven, "setfield", order)):
            frame.pts, frame.time_base = index, Fraction(1, 24)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def rgb_of(frame):
    """Gives a frame's pixels by its colour tags, which PyAV 16 heeds only if another matrix is asked for."""
    return frame.to_ndarray(format="rgb24", dst_colorspace=Colorspace.FCC)


def index_of(image):
    red, green, _ = image.getpixel((0, 0))
    return 256 * red + green


def write_sound(path, samples, rate=32_000, codec="pcm_f32le", layout=None):
    with av.open(str(path), "w") as container:
        _mux_sound(container, _sound_stream(container, samples, rate, codec, layout), samples, rate, 0)
    return path


def write_video(
    path,
    frames,
    rate=24,
    *,
    times=None,
    codec="libx264",
    pixels="yuv420p",
    sound=None,
    sound_rate=32_000,
    sound_codec="aac",
    sound_start=0,
    prepare=lambda stream: None,
    options=None,
    rotation=0,
):
    """`times` gives each frame's own, in seconds. `prepare` may tag the video stream."""
    with av.open(str(path), "w", options=options) as container:
        video = container.add_stream(codec, rate=Fraction(rate))
        encoder = video.codec_context
        encoder.height, encoder.width, encoder.pix_fmt = *frames[0].shape[:2], pixels
        if codec == "libx264":
            encoder.options = {"preset": "veryfast", "g": "12"}
        tick = 1 / Fraction(rate) if times is None else _CLOCK
        encoder.time_base = tick
        prepare(video)
        audio = None if sound is None else _sound_stream(container, sound, sound_rate, sound_codec)
        for index, values in enumerate(frames):
            kind = "rgba" if values.shape[2] == 4 else "rgb24"
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(values), format=kind)
            frame.pts, frame.time_base = index if times is None else round(times[index] / tick), tick
            container.mux(video.encode(frame))
        container.mux(video.encode(None))
        if audio is not None:
            _mux_sound(container, audio, sound, sound_rate, sound_start)
    if rotation:
        tag_rotation(path, rotation)
    return path


def tag_rotation(path, degrees, is_mirrored=False):
    """Tells players to turn the first track of an MP4 or a MOV anticlockwise. PyAV 16 cannot write this tag."""
    cos, sin = (round(65_536 * part(math.radians(degrees))) for part in (math.cos, math.sin))
    sign = -1 if is_mirrored else 1
    data = bytearray(path.read_bytes())
    matrix = data.index(b"tkhd", data.rindex(b"moov")) + 44
    struct.pack_into(">5i", data, matrix, sign * cos, -sin, 0, sign * sin, cos)
    path.write_bytes(data)


def flash_and_click(path, times, moment, rate=24, variable=False, sound_start=0, **settings):
    """The picture turns white at the first frame from `moment` on, and a click starts with that frame."""
    flash = float(next(time for time in times if time >= moment))
    frames = [np.full((32, 48, 3), 255 if flash <= t < flash + 0.2 else 0, np.uint8) for t in map(float, times)]
    sound = np.zeros((2, int(48_000 * (times[-1] - sound_start))), np.float32)
    click = round((flash - sound_start) * 48_000)
    sound[:, click : click + 480] = 3 * tone(0.01, 48_000, (2000, 2000))
    settings |= {"sound": sound, "sound_rate": 48_000, "sound_start": sound_start}
    write_video(path, frames, rate, times=times if variable else None, **settings)
    return flash


def flash_and_click_times(item):
    """When a conformed reference flashes and when it clicks, in seconds."""
    flash = next(index for index, image in enumerate(item.visual.read()) if image.getpixel((0, 0))[1] > 128)
    return flash / 24, np.flatnonzero(np.abs(item.sound.samples[0]) > 0.3)[0] / 32_000


def _sound_stream(container, samples, rate, codec, layout=None):
    layout = layout or {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}[len(samples)]
    return container.add_stream(codec, rate=rate, layout=layout, bit_rate=256_000)


def _mux_sound(container, stream, samples, rate, start):
    for first in range(0, samples.shape[1], 4096):
        packed = np.ascontiguousarray(samples[:, first : first + 4096].T).reshape(1, -1)
        frame = av.AudioFrame.from_ndarray(packed, format="flt", layout=stream.codec_context.layout.name)
        frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), round(start * rate) + first
        container.mux(stream.encode(frame))
    container.mux(stream.encode(None))
