"""What players find in our MP4."""

import ctypes
import errno
import io
import platform
import threading

import av
import numpy as np
import pytest

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.base.writing import OWN_STATE, check_writable, whole_file
from comfyui_h3.h3.diffusion.geometry import Canvas, samples_in
from comfyui_h3.h3.media import writer
from comfyui_h3.h3.media.writer import write_frames
from comfyui_h3.harness.media_files import rgb_of

CANVAS = Canvas(64, 32)
BT709, LIMITED_RANGE = 1, 1


def flat(colour, frames):
    return [np.full((CANVAS.height, CANVAS.width, 3), colour, np.uint8)] * frames


def silence(frames):
    return np.zeros((2, samples_in(frames)), np.float32)


def written(frames, sound=None):
    file = io.BytesIO()
    write_frames(file, CANVAS, frames, silence(len(frames)) if sound is None else sound)
    file.seek(0)
    return av.open(file)


def test_codecs_and_tags():
    with written(flat(128, 5)) as container:
        video, audio = container.streams
        picture = video.codec_context
        assert "mp4" in container.format.name
        assert (picture.name, picture.pix_fmt, video.average_rate) == ("h264", "yuv420p", 24)
        assert (picture.width, picture.height) == (64, 32)
        assert (picture.colorspace, picture.color_primaries, picture.color_trc) == (BT709,) * 3
        assert picture.color_range == LIMITED_RANGE
        sound = audio.codec_context
        assert (sound.name, sound.layout.name, sound.rate) == ("aac", "stereo", 32_000)


# From the standard's coefficients. In BT.601, green would be 145, 54, 34.
@pytest.mark.parametrize(
    ("colour", "stored"),
    [
        ((0, 255, 0), (173, 42, 26)),
        ((255, 0, 0), (63, 102, 240)),
        ((0, 0, 255), (32, 240, 118)),
        ((255, 255, 255), (235, 128, 128)),
        ((0, 0, 0), (16, 128, 128)),
    ],
)
def test_colours_are_stored_as_bt709_and_come_back(colour, stored):
    with written(flat(colour, 5)) as container:
        frame = next(container.decode(video=0))
    assert [bytes(plane)[0] for plane in frame.planes] == pytest.approx(stored, abs=1)
    assert np.abs(rgb_of(frame).astype(int) - colour).max() <= 3


@pytest.mark.parametrize("frames", [5, 22, 107, 124, 141, 345, 362])
def test_both_streams_start_together_and_last_as_long(frames):
    with written(flat(128, frames)) as container:
        for stream in container.streams:
            assert stream.start_time == 0
            assert float(stream.duration * stream.time_base) == pytest.approx(frames / 24, abs=5e-4)
        times = [frame.time for frame in container.decode(video=0)]
    assert times == pytest.approx([index / 24 for index in range(frames)])


def test_sound_is_neither_offset_nor_swapped_nor_cut():
    # Sweeps, since a steady tone would also match a whole period later.
    seconds = np.arange(samples_in(22)) / 32_000
    sound = np.stack([0.5 * np.sin(2 * np.pi * rate * seconds**2) for rate in (1000, 2500)]).astype(np.float32)
    with written(flat(128, 22), sound) as container:
        pieces = list(container.decode(audio=0))
    assert pieces[0].time == 0
    heard = np.concatenate([piece.to_ndarray() for piece in pieces], axis=1)[:, : sound.shape[1]]

    def error(candidate):
        return np.sqrt(np.mean((candidate - sound) ** 2))

    assert error(heard) < 0.01
    assert min(error(np.roll(heard, 1, axis=1)), error(heard[::-1])) > 0.1


def test_the_name_appears_only_when_the_file_is_whole(tmp_path):
    path = tmp_path / "clip.mp4"

    def frames():
        for frame in flat(128, 107):
            assert not path.exists()
            yield frame

    with whole_file(path) as file:
        write_frames(file, CANVAS, frames(), silence(107))
    assert list(tmp_path.iterdir()) == [path]
    with av.open(path) as container:
        assert container.streams.video[0].frames == 107


def test_an_interruption_keeps_the_older_file_and_leaves_nothing(tmp_path):
    path = tmp_path / "clip.mp4"
    path.write_bytes(b"older")

    def frames():
        yield from flat(128, 100)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), whole_file(path) as file:
        write_frames(file, CANVAS, frames(), silence(107))
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"older")


@pytest.mark.parametrize("room", [0, 500, 3000])
def test_a_full_disk_is_reported_and_leaves_nothing(tmp_path, room):
    class Small(io.BytesIO):
        def write(self, data):
            if self.tell() + len(data) > room:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data)

    with pytest.raises(H3Error, match=r"clip\.mp4: No space left"), whole_file(tmp_path / "clip.mp4"):
        write_frames(Small(), CANVAS, flat(128, 107), silence(107))
    assert not list(tmp_path.iterdir())


def encoding_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("h3-writer")]


def test_overlapping_gives_the_same_bytes_even_from_a_reused_buffer(monkeypatch):
    def written_bytes():
        def frames():
            generator, buffer = np.random.default_rng(0), flat(0, 1)[0]
            for _ in range(56):
                buffer[:] = generator.integers(256, size=buffer.shape)
                yield buffer

        write_frames(file := io.BytesIO(), CANVAS, frames(), silence(56))
        return file.getvalue()

    overlapped = written_bytes()
    assert not encoding_threads()
    monkeypatch.setattr(writer, "_overlapped", lambda encode, all: [encode(*each) for each in enumerate(all)])
    assert overlapped == written_bytes()


def test_decoding_runs_one_group_ahead_of_a_slow_encoder_and_no_further():
    encoded, leads, is_ahead = [], [], threading.Event()

    def encode(index, picture):
        assert is_ahead.wait(60)
        encoded.append(picture)

    def pictures():
        for index in range(100):
            leads.append(index - len(encoded))
            if index == 17:
                is_ahead.set()
            yield index

    writer._overlapped(encode, pictures())
    assert (encoded, max(leads)) == (list(range(100)), 17)


@pytest.mark.parametrize("at", [3, 99])
def test_an_encoders_error_stops_decoding_and_encoding(at):
    encoded, drawn = [], []

    def encode(index, picture):
        encoded.append(index)
        if index == at:
            raise OSError("full")

    with pytest.raises(OSError, match="full"):
        writer._overlapped(encode, (drawn.append(index) for index in range(100)))
    assert encoded[-1] == at and len(drawn) <= at + 18
    assert not encoding_threads()


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_a_cancel_or_a_decoders_error_ends_the_encoder(error):
    def frames():
        yield from flat(128, 30)
        assert encoding_threads()
        raise error

    with pytest.raises(error):
        write_frames(io.BytesIO(), CANVAS, frames(), silence(107))
    assert not encoding_threads()


def test_a_result_whose_name_cannot_be_taken_is_kept(tmp_path):
    path = tmp_path / "clip.mp4"
    with pytest.raises(H3Error, match="The result is in") as refused, whole_file(path) as file:
        file.write(b"whole")
        path.mkdir()
    (kept,) = set(tmp_path.iterdir()) - {path}
    assert (kept.suffix, kept.read_bytes()) == (".mp4", b"whole")
    assert str(kept) in str(refused.value)


def test_checking_a_name_changes_nothing(tmp_path):
    older = tmp_path / "older.mp4"
    older.write_bytes(b"older")
    check_writable(older, OWN_STATE)
    check_writable(tmp_path / "new.mp4")
    assert (list(tmp_path.iterdir()), older.read_bytes()) == ([older], b"older")


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's M_PERTURB")
def test_the_same_frames_give_the_same_bytes_whatever_was_in_memory():
    def bytes_of(frames, filler):
        ctypes.CDLL(None).mallopt(-6, filler)  # M_PERTURB fills what is allocated, and 0 ends that
        write_frames(file := io.BytesIO(), Canvas(32, 32), frames, silence(5))
        return file.getvalue()

    frames = np.random.default_rng(0).integers(0, 256, (5, 32, 32, 3), np.uint8)
    assert len({bytes_of(frames, filler) for filler in (1, 63, 128, 190, 255, 0)}) == 1
