"""Tells from its first bytes what an unreadable file really is, so that the error names the cause."""

import re

HEAD_BYTES = 1024

_PICTURE = "which cannot be read. Export it as PNG or JPEG"
_NO_MEDIA = "not a picture, video or sound"
_DAMAGED = "damaged or cut short ({} that cannot be opened). Copy or export it again"
# The first that matches counts. Each completes "The file is …".
_KINDS = {
    rb"....ftyp(hei[cxms]|mif1)": f"a HEIF photo, {_PICTURE}",
    rb"....ftypavi[fs]": "an AVIF that is damaged, or that this Pillow cannot read. Export it as PNG or JPEG",
    rb"....ftypcrx |FUJIFILMCCD|II(RO|U\0)|II\*\0....CR": f"a camera's raw photo, {_PICTURE}",
    rb"\xff\x0a|\0\0\0\x0cJXL ": f"a JPEG XL picture, {_PICTURE}",
    rb"v/1\x01": f"an OpenEXR picture, {_PICTURE}",
    rb"#\?(RADIANCE|RGBE)": f"a Radiance HDR picture, {_PICTURE}",
    rb"SDPX|XPDS": f"a DPX picture, {_PICTURE}",
    rb"8BPS": "a Photoshop file that cannot be read, such as one of 16 bits. Export it as PNG or JPEG",
    rb"gimp xcf": f"a GIMP file, {_PICTURE}",
    rb"II[*+]\0|MM\0[*+]": (
        "a TIFF that cannot be read: one of floats, a camera's raw photo, or one that is cut short. "
        "Export it as PNG or JPEG"
    ),
    rb"%PDF": f"a PDF, {_PICTURE}",
    rb"%!PS|\xc5\xd0\xd3\xc6": f"a PostScript drawing, {_PICTURE}",
    rb"MThd": "a MIDI file, which holds notes and no sound. Export it as WAV",
    rb"....(ftyp|mdat|wide)": (
        "an MP4 or MOV that is cut short or damaged, as an unfinished download or recording is. "
        "Copy or export it again"
    ),
    rb"\x89PNG": _DAMAGED.format("a PNG"),
    rb"\xff\xd8\xff": _DAMAGED.format("a JPEG"),
    rb"RIFF....WEBP": _DAMAGED.format("a WebP"),
    rb"RIFF....WAVE": _DAMAGED.format("a WAV"),
    rb"\x1aE\xdf\xa3": _DAMAGED.format("an MKV or WebM"),
    rb"\0{256}": "damaged: it begins with zeros, as an unfinished download does. Download it again",
    rb"\0\0\0?\x01[\x09\x40\x46\x67\xb3]": "a bare video stream, which has no clock. Save it as MP4",
    rb"PK\x03\x04|Rar!|7z\xbc\xaf|\x1f\x8b": f"{_NO_MEDIA} but an archive. Unpack it first",
    rb"L\0\0\0\x01\x14\x02\0|book\0\0\0\0mark": f"{_NO_MEDIA} but a shortcut. Name the file that it leads to",
    rb"\0\x05\x16\x07": f"{_NO_MEDIA} but macOS's record of one. Name the file without the ._",
    rb'....\0\0\0\0\{"|GGUF': f"{_NO_MEDIA} but a file of weights or latents. Name a PNG, MP4 or WAV",
    rb"version https://git-lfs": f"{_NO_MEDIA} but Git LFS's pointer to one. Run `git lfs pull`",
    rb"(?i)#EXTM3U|ffconcat|\[playlist\]": f"{_NO_MEDIA} but a playlist. Name the file that it plays",
    rb"(?i)\s*<(!doctype html|html|head)": f"{_NO_MEDIA} but a web page. Download the file itself",
    rb"(?=\s*<).*<svg": f"an SVG drawing, {_PICTURE}",
    rb"[^\0-\x08\x0e-\x1f]+\Z": f"{_NO_MEDIA} but text. Name a file such as PNG, MP4 or WAV",
}
_UNKNOWN = f"{_NO_MEDIA} in a format that can be read. Use a file such as PNG, MP4 or WAV"


def what_it_is(head: bytes) -> str:
    """Returns the words that say what an unreadable file is and what to do about it, from its first bytes."""
    head = head.removeprefix(b"\xef\xbb\xbf")
    return next((kind for start, kind in _KINDS.items() if re.match(start, head, re.DOTALL)), _UNKNOWN)
