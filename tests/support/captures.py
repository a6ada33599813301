"""Recordings whose sound is stamped as a capture device does it."""

from fractions import Fraction

import av
import numpy as np

BLOCK = 1024  # samples
# From a count of blocks to the seconds by which each one's timestamp is off.
WOBBLES = {
    "random": lambda count: np.random.default_rng(0).uniform(-0.021, 0.021, count),
    "alternating": lambda count: 0.021 * (-1) ** np.arange(count),
    "wave": lambda count: 0.021 * np.cos(np.arange(count) / 3),
}


def write_capture(path, sound, lags, rate=32_000, codec="pcm_f32le", frames=0):
    """Writes an MKV of stereo sound, and of so many black frames. As in FFmpeg, no timestamp may go back."""
    with av.open(str(path), "w") as container:
        audio = container.add_stream(codec, rate=rate, layout="stereo")
        if frames:
            video = container.add_stream("libx264", 24, width=64, height=32)
            for index in range(frames):
                picture = av.VideoFrame.from_ndarray(np.zeros((32, 64, 3), np.uint8))
                picture.pts, picture.time_base = index, Fraction(1, 24)
                container.mux(video.encode(picture))
            container.mux(video.encode(None))
        packets = []
        for block in np.split(sound, len(lags), axis=1):
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(block), "fltp", "stereo")
            frame.sample_rate = rate
            packets += audio.encode(frame)
        stamps = np.maximum.accumulate(np.arange(len(lags)) * BLOCK + np.rint(lags * rate)).clip(0)
        for packet, stamp in zip(packets, stamps, strict=False):
            packet.pts = packet.dts = int(stamp)
            packet.time_base = Fraction(1, rate)
            container.mux(packet)
    return path
