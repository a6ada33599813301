"""Small training runs."""

import json

from comfyui_h3.harness.media_files import footage, tone, write_sound, write_video
from comfyui_h3.harness.pictures import picture

ROWS = {
    "text": {"prompt": "A kite over a beach."},
    "keyframes": {"prompt": "A kite climbs.", "images": ["media/first.png", "media/last.png"]},
    "references": {
        "prompt": "<Picture 1> meets <Video 1>, to <Audio 1>.",
        "images": ["media/first.png"],
        "videos": [{"path": "media/clip.mp4", "start_time_seconds": 0.1}],
        "audios": ["media/tone.wav"],
    },
}


def write_media(folder):
    (media := folder / "media").mkdir(parents=True, exist_ok=True)
    picture(64, 32, seed=1).save(media / "first.png")
    picture(64, 32, seed=2).save(media / "last.png")
    write_video(media / "clip.mp4", footage(10, 64, 32))
    write_sound(media / "tone.wav", tone(1))
    return folder


def write_rows(path, *rows):
    path.write_text("".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows), encoding="utf-8")
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def train_arguments(model, data, out, *more):
    """One iteration of one group of two. Later flags win."""
    size = ["--width=64", "--height=32", "--frames=5", "--steps=3", "--rank=4", "--learning-rate=0.01"]
    work = ["--iterations=1", "--groups=1", "--group-size=2"]
    return ["train", "--model", model, "--data", data, "--out", out, *size, *work, *more]


def write_clips(folder):
    """Four clips with sound and four stills, with their captions."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(8):
        (folder / f"{number}.txt").write_text(("A kite.", "A boat.")[number % 2])
        if number % 2:
            picture(32, 64, seed=number).save(folder / f"{number}.png")
        else:
            write_video(folder / f"{number}.mp4", footage(5, 64, 32))
            write_sound(folder / f"{number}.wav", tone(1) / (number + 1))
    return folder


def finetune_arguments(model, data, out, *more):
    """One iteration, without samples. Later flags win."""
    work = ["--iterations=1", "--rank=4", "--learning-rate=0.003", "--sample-every=0"]
    return ["finetune", "--model", model, "--data", data, "--out", out, *work, *more]
