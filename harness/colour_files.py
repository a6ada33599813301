"""ICC profiles and colour-tagged videos, written from the standards' own numbers."""

import struct
from itertools import product

import av
import numpy as np

PQ, HLG, BT2020, P3 = 16, 18, 9, 12
_D50 = 0.9642, 1, 0.8249
_ADOBE_PRIMARIES = (0.60974, 0.31111, 0.01947), (0.20528, 0.62567, 0.06087), (0.14919, 0.06322, 0.74457)
_CHROMATICITIES = {
    1: ((0.64, 0.33), (0.3, 0.6), (0.15, 0.06)),
    BT2020: ((0.708, 0.292), (0.17, 0.797), (0.131, 0.046)),
    P3: ((0.68, 0.32), (0.265, 0.69), (0.15, 0.06)),
}
_RED_AND_BLUE_LUMA = {1: (0.2126, 0.0722), 6: (0.299, 0.114), BT2020: (0.2627, 0.0593)}


def adobe_rgb():
    tags = {name + b"XYZ": _xyz(xyz) for name, xyz in zip((b"r", b"g", b"b"), _ADOBE_PRIMARIES, strict=True)}
    tags |= dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), _gamma(563 / 256))
    return _profile("Adobe RGB", b"mntrRGB XYZ ", tags)


def linear_grey():
    return _profile("Linear grey", b"mntrGRAYXYZ ", {b"kTRC": _gamma(1)})


def press_inks():
    """CMYK whose inks are as dull as real ones."""
    inks = np.array([(-40, -37, -50), (-45, 74, -3), (-10, -5, 93), (-85, 0, 0)])  # what each does to Lab
    corners = np.array(list(product((0, 1), repeat=4))) @ inks + (100, 0, 0)
    grid = (corners * (2.55, 1, 1) + (0, 128, 128)).clip(0, 255).astype(np.uint8).tobytes()
    ramp = bytes(range(256))
    table = b"mft1" + bytes(4) + bytes((4, 3, 2, 0)) + _fixed(np.eye(3).flat) + 4 * ramp + grid + 3 * ramp
    return _profile("Press inks", b"prtrCMYKLab ", {b"A2B0": table})


def encoded(light, primaries, transfer):
    """Linear BT.709 light, in which 1 is reference white, as another standard's R'G'B' from 0 to 1."""
    light = np.asarray(light, float) @ (np.linalg.inv(_to_xyz(primaries)) @ _to_xyz(1)).T
    if transfer == PQ:
        power = (light * 203 / 10_000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    if transfer == HLG:
        shown = light * 203 / 1000
        scene = shown * (shown @ (0.2627, 0.678, 0.0593))[..., None] ** (-0.2 / 1.2)
        bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)
    return light ** (1 / 2.4)


def write_coded(path, rgb, matrix, tags=(2, 2, 2), bits=8, count=5):
    """Lossless 4:2:0 H.264 of this R'G'B' picture. `tags` are its stated matrix, primaries and transfer."""
    red, blue = _RED_AND_BLUE_LUMA[matrix]
    luma = rgb @ (red, 1 - red - blue, blue)
    chroma = [(rgb[..., at] - luma)[::2, ::2] / (2 - 2 * share) for at, share in ((2, blue), (0, red))]
    planes = [16 + 219 * luma, *(128 + 224 * each for each in chroma)]
    form, kind = ("yuv420p", np.uint8) if bits == 8 else ("yuv420p10le", np.uint16)
    frame = av.VideoFrame(rgb.shape[1], rgb.shape[0], form)
    for plane, values in zip(frame.planes, planes, strict=True):
        np.frombuffer(plane, kind).reshape(plane.height, -1)[:, : plane.width] = np.rint(
            values * 2 ** (bits - 8)
        )
    with av.open(str(path), "w") as container:
        options = {"qp": "0", "preset": "ultrafast"}
        stream = container.add_stream("libx264", 24, options, width=frame.width, height=frame.height)
        codec = stream.codec_context
        codec.pix_fmt = form
        codec.colorspace, codec.color_primaries, codec.color_trc = tags
        for index in range(count):
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def _to_xyz(primaries):
    x, y = np.array(_CHROMATICITIES[primaries]).T
    columns = np.array([x, y, 1 - x - y])
    return columns * np.linalg.solve(columns, np.array([0.3127, 0.329, 0.3583]) / 0.329)


def _fixed(values):
    return b"".join(struct.pack(">i", round(65536 * value)) for value in values)


def _xyz(values):
    return b"XYZ " + bytes(4) + _fixed(values)


def _gamma(power):
    return b"curv" + struct.pack(">IIHH", 0, 1, round(256 * power), 0)


def _profile(name, kind, tags):
    text = name.encode().ljust(32, b"\0")
    tags = {b"desc": b"desc" + struct.pack(">II", 0, len(text)) + text + bytes(80), b"wtpt": _xyz(_D50), **tags}
    table, at = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
    for tag, data in tags.items():
        table += tag + struct.pack(">II", at, len(data))
        at += len(data)
    header = struct.pack(">I4xI", at, 0x02400000) + kind + bytes(12) + b"acsp" + bytes(28) + _fixed(_D50)
    return header.ljust(128, b"\0") + table + b"".join(tags.values())
