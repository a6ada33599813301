"""Converts colours to 8 bits in sRGB's primaries, as a viewer shows them: ICC profiles, wide gamuts and HDR.

What the model makes over such a video is converted back.
"""

from collections.abc import Callable
from functools import cache
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageCms

Values = NDArray[np.floating[Any]]

# Tags are the numbers of ITU-T H.273, which FFmpeg and PNG both use.
UNTAGGED = 2
_SRGB, _PQ, _HLG = 13, 16, 18
_BT2020, _P3 = 9, 12
_GAMUTS = {_BT2020: "BT.2020", _P3: "Display P3"}
_TO_BT709 = {  # in linear light
    _BT2020: ((1.6605, -0.5876, -0.0729), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1188)),
    _P3: ((1.2249, -0.2249, 0), (-0.0421, 1.0421, 0), (-0.0196, -0.0786, 1.0982)),
}
_BT2020_LUMA = np.array((0.2627, 0.6780, 0.0593), np.float32)
_WHITE_NITS = 203  # BT.2408's reference white. Light is counted in multiples of it
_PEAK = 1000 / _WHITE_NITS  # the same for every frame, so that nothing flickers
_KNEE = 0.5  # below this, light is left as it is
_SQUEEZE = 1 / (1 - _KNEE) - 1 / (_PEAK - _KNEE)
_DARKEST = 1e-12
_GAMMA = 2.4  # BT.1886
FULL = 65535
_STRIP_PIXELS = 32_768  # at once, so that the floats stay in the processor's cache


class Signal(NamedTuple):
    """A file's colour tags, which say what its RGB values mean: the primaries and the transfer curve."""

    primaries: int
    transfer: int

    @property
    def is_hdr(self) -> bool:
        return self.transfer in (_PQ, _HLG)

    @property
    def change(self) -> str | None:
        """The text of a note that tells the user how the colours are converted, or None if they are not."""
        if self.is_hdr:
            return f"tone-mapped from HDR ({'PQ' if self.transfer == _PQ else 'HLG'}) to SDR"
        if self.primaries in _GAMUTS:
            return f"its colours were converted from {_GAMUTS[self.primaries]} to BT.709"
        return None

    def to_standard(self, pixels: NDArray[np.uint16], white: int = FULL) -> NDArray[np.uint8]:
        """Converts [height, width, RGB or RGBA] to 8-bit SDR in BT.709's primaries, as `docs/media.md` states.

        HDR becomes BT.2100 display light, with HLG on a display of 1,000 nits, and 203 nits count as 1. Each
        pixel's brightest channel passes through a Möbius curve that leaves light below 0.5 alone and brings
        1,000 nits to 1. The other channels take the same gain, and the gamma is 2.4.

        `white` is the code of full scale. PyAV's wheels lack zscale, and the tone mapping in FFmpeg's scaler
        takes seconds to prepare each time that a file is opened.
        """
        levels = np.empty(pixels.shape, np.uint8)
        levels[..., 3:] = pixels[..., 3:] >> 8
        rows = max(1, _STRIP_PIXELS // pixels.shape[1])
        for top in range(0, len(pixels), rows):
            strip = np.s_[top : top + rows]
            light = self._light(np.ascontiguousarray(pixels[strip].reshape(-1, pixels.shape[2]).T[:3]), white)
            steps = (light.clip(0, 1) * FULL + 0.5).astype(np.int32)
            for channel, shown in enumerate(_levels_table(self.transfer).take(steps)):
                levels[strip, :, channel] = shown.reshape(-1, pixels.shape[1])
        return levels

    def from_standard(self, pixels: NDArray[np.uint16]) -> NDArray[np.uint16]:
        """Converts [height, width, RGB] from SDR in BT.709 to this signal, which undoes `to_standard`."""
        codes = np.empty(pixels.shape, np.uint16)
        rows = max(1, _STRIP_PIXELS // pixels.shape[1])
        for top in range(0, len(pixels), rows):
            strip = pixels[top : top + rows]
            light = _light_table(_SRGB if self.transfer == _SRGB else UNTAGGED).take(strip.reshape(-1, 3).T)
            codes[top : top + rows] = (self._codes(light).clip(0, 1) * FULL + 0.5).T.reshape(strip.shape)
        return codes

    @property
    def _to_bt709(self) -> NDArray[np.float32] | None:
        is_untagged_hdr = self.is_hdr and self.primaries == UNTAGGED
        matrix = _TO_BT709.get(_BT2020 if is_untagged_hdr else self.primaries)
        return None if matrix is None else np.array(matrix, np.float32)

    def _codes(self, light: Values) -> Values:
        if self.is_hdr:
            brightest = np.maximum(light.max(axis=0), _KNEE)
            light = light * (_unrolled(brightest) / brightest)
        if self._to_bt709 is not None:
            light = np.maximum(np.linalg.inv(self._to_bt709) @ light, 0)
        if self.transfer == _HLG:
            light /= _PEAK
            return _hlg_code(light * np.maximum(_BT2020_LUMA @ light, _DARKEST) ** (-0.2 / 1.2))
        if self.transfer == _PQ:
            return _pq_code(light)
        return _srgb_code(light) if self.transfer == _SRGB else light ** (1 / _GAMMA)

    def _light(self, codes: NDArray[np.uint16], white: int) -> Values:
        light = _light_table(self.transfer, white).take(codes)
        if self.transfer == _HLG:  # from the scene's light to a display's, as in BT.2100
            light *= _PEAK * (_BT2020_LUMA @ light) ** 0.2
        if self._to_bt709 is not None:
            light = self._to_bt709 @ light
        if self.is_hdr:  # one gain for all three channels, which keeps the hue
            brightest = np.maximum(light.max(axis=0), _KNEE)
            light *= _rolled_off(brightest) / brightest
        return light


def in_srgb(image: Image.Image, profile: bytes) -> tuple[Image.Image, str | None]:
    """Converts an L, RGB or CMYK image from its ICC profile to sRGB. Also returns a note, if one is due."""
    plain = image.convert("RGB")
    try:
        own = ImageCms.ImageCmsProfile(BytesIO(profile))
        source = plain if image.mode == "L" and own.profile.xcolor_space == "RGB " else image
        managed = ImageCms.profileToProfile(source, own, ImageCms.createProfile("sRGB"), outputMode="RGB")
    except (ImageCms.PyCMSError, OSError, ValueError):
        return plain, "its colour profile is damaged or is for another kind of picture, and was ignored"
    assert managed is not None
    if np.max(ImageChops.difference(managed, plain).getextrema()) <= 1:  # sRGB already, but for rounding
        return plain, None
    described = " ".join((own.profile.profile_description or "its profile").split())[:60]
    return managed, f"its colours were converted from {described} to sRGB"


def _rolled_off(light: Values) -> Values:
    """Compresses HDR highlights by a Möbius curve that leaves the knee at slope 1 and brings the peak to 1."""
    above = np.minimum(light, _PEAK) - _KNEE
    return _KNEE + above / (1 + above * _SQUEEZE)


def _unrolled(light: Values) -> Values:
    return _KNEE + (light - _KNEE) / (1 - (light - _KNEE) * _SQUEEZE)


def _pq_code(light: Values) -> Values:
    power = (light * (_WHITE_NITS / 10_000)) ** (1305 / 8192)
    return ((107 / 128 + 2413 / 128 * power) / (1 + 299 / 16 * power)) ** (2523 / 32)


def _hlg_code(light: Values) -> Values:
    bright = 0.17883277 * np.log(np.maximum(12 * light - 0.28466892, _DARKEST)) + 0.55991073
    return np.where(light <= 1 / 12, np.sqrt(3 * light), bright)


def _srgb_code(light: Values) -> Values:
    return np.where(light <= 0.0031308, light * 12.92, 1.055 * light ** (1 / 2.4) - 0.055)


def _pq_light(code: Values) -> Values:
    root = code ** (32 / 2523)
    ratio = np.maximum(root - 107 / 128, 0) / (2413 / 128 - 299 / 16 * root)
    return ratio ** (8192 / 1305) * 10_000 / _WHITE_NITS


def _hlg_light(code: Values) -> Values:
    return np.where(code <= 0.5, code**2 / 3, (np.exp((code - 0.55991073) / 0.17883277) + 0.28466892) / 12)


def _srgb_light(code: Values) -> Values:
    return np.where(code <= 0.04045, code / 12.92, ((code + 0.055) / 1.055) ** 2.4)


_CURVES: dict[int, Callable[[Values], Values]] = {_PQ: _pq_light, _HLG: _hlg_light, _SRGB: _srgb_light}


@cache
def _light_table(transfer: int, white: int = FULL) -> Values:
    codes = np.minimum(np.arange(FULL + 1) / white, 1)
    return (_CURVES[transfer](codes) if transfer in _CURVES else codes**_GAMMA).astype(np.float32)


@cache
def _levels_table(transfer: int) -> NDArray[np.uint8]:
    """Builds the look-up table from linear light to 8-bit pixel values.

    SDR keeps its own curve, and HDR takes video's.
    """
    steps = np.linspace(0, 1, FULL + 1)
    curve = _light_table(_SRGB if transfer == _SRGB else UNTAGGED)
    return np.rint(255 * np.interp(steps, curve, steps)).astype(np.uint8)
