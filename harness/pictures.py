import struct
import zlib

import numpy as np
import torch
from PIL import Image


def picture(width, height, seed=0):
    """Smooth colour with fine grain, so that both a shift and a wrong resampler show."""
    generator = np.random.default_rng(seed)
    coarse = Image.fromarray(generator.integers(0, 256, (5, 7, 3), dtype=np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC), dtype=np.int16)
    return Image.fromarray((smooth + generator.integers(-20, 21, smooth.shape)).clip(0, 255).astype(np.uint8))


def as_frames(*images):
    """ComfyUI's IMAGE: [frames, height, width, 3] in 0 to 1."""
    return torch.from_numpy(np.array(images)) / 255


def saved(image, path, **options):
    image.save(path, **options)
    return path


def claimed_png(path, width, height):
    """A PNG's header with no pixels behind it: reading any would fail in another way."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b"") + chunk(b"IEND", b""))
    return path
