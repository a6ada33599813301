"""Reads written files with the ffprobe and ffmpeg programs, as witnesses. Without them, a test skips."""

import json
import shutil
import subprocess

import numpy as np
import pytest


def _run(program, *arguments):
    if shutil.which(program) is None:
        pytest.skip(f"{program} is not installed")
    done = subprocess.run([program, "-v", "error", *map(str, arguments)], capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout


def ffmpeg(*arguments):
    """Runs ffmpeg on one thread, and gives what it wrote to stdout."""
    return _run("ffmpeg", "-nostdin", "-threads", 1, *arguments)


def ffprobe(path, *arguments):
    """Gives ffprobe's JSON: by default the `format`, the `streams` and the `chapters`."""
    shown = arguments or ("-show_format", "-show_streams", "-show_chapters")
    return json.loads(_run("ffprobe", "-of", "json", *shown, path))


def streams(path, kind):
    """Describes each stream of a kind: video, audio, subtitle or data."""
    return [stream for stream in ffprobe(path)["streams"] if stream["codec_type"] == kind]


def packets(path, stream="v:0"):
    """Lists a stream's packets in playing order, each with `pts_time`, `duration_time` and `data_hash`."""
    found = ffprobe(path, "-select_streams", stream, "-show_packets", "-show_data_hash", "md5")["packets"]
    return sorted(found, key=lambda packet: packet["pts"])


def frames(path, pixels="rgb24"):
    """Decodes every frame once, as [frames, height, width, 3]. `pixels` is rgb24, rgb48le or a planar 4:4:4."""
    picture = streams(path, "video")[0]
    size = picture["height"], picture["width"]
    raw = ffmpeg(
        "-i", path, "-map", "0:v:0", "-vsync", "passthrough", "-pix_fmt", pixels, "-f", "rawvideo", "-"
    )
    values = np.frombuffer(raw, "<u2" if pixels.endswith("le") else np.uint8)
    if pixels.startswith("rgb"):
        return values.reshape(-1, *size, 3)
    return values.reshape(-1, 3, *size).transpose(0, 2, 3, 1)


def samples(path, track=0):
    """Decodes a sound track at its own rate, as [channels, samples] in floats."""
    raw = ffmpeg("-i", path, "-map", f"0:a:{track}", "-f", "f32le", "-")
    return np.frombuffer(raw, "<f4").reshape(-1, streams(path, "audio")[track]["channels"]).T
