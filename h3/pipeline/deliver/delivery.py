"""Writes a film to a file of any format, and measures its health on the way."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, nullcontext
from dataclasses import replace
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from ...base.memory import trim_heap
from ...base.reporting import Note, Progress
from ...base.writing import whole_file
from ...diffusion.geometry import FPS, STILL_FRAMES, samples_in
from ...media.footage import Footage
from ...media.footage_formats import check_has_sound, format_for, format_notes
from ...media.footage_writer import write_footage
from ...media.formats import (
    DEFAULT_CRF,
    NUMBERED,
    PRORES,
    TIMELINE,
    FileFormat,
    check_picture_format,
    settings_tags,
)
from ...media.numbered import write_numbered
from ...media.otio import shot_path
from ...media.pixels import Pixels
from ...media.sound import stream_sound
from ...media.stills import write_still
from ...media.writer import sound_rate, write_frames, write_sound
from ...request.request import Delivery
from ...weights.parts import AudioVaePart, VideoVaePart
from ..context import Context
from ..vaes import frame_decoder, sound_decoder, was_approximate
from .decoding import DecodeFrames, DecodeSound
from .handover import Handover, timeline_draft, write_timeline_of
from .health.meter import HealthMeter, HealthReport
from .outputs import is_still
from .playback import Playback


def deliver(
    target: Path | BinaryIO,
    format: FileFormat,
    played: Playback,
    decode: DecodeFrames,
    sound: Tensor | None,
    *,
    crf: int,
    tags: Mapping[str, str],
    progress: Progress,
    note: Note,
) -> HealthReport:
    """Decodes a film's frames into a file with its sound, and returns the health report.

    `sound` is from `own_sound`, or None for a format that has none. One with no picture decodes no frames.
    """
    film, footage, conversion = played.film, played.footage, played.conversion
    check_has_sound(footage, format)
    _announce(played, format, crf, note)
    meter = _meter(played, sound)
    trim_heap()  # what the sound took grows with the clip, and would lie under the pictures' peak
    source = played.source(decode, note, format.bits, meter.add_frame)
    with closing(played.delivered(source, format.bits)) as shown:
        frames = _counted(shown, conversion.num_frames, progress)
        if format is NUMBERED:
            assert isinstance(target, Path)
            write_numbered(target, frames, tags, note)
            return meter.report()
        assert sound is not None
        with whole_file(target, format.kind) if isinstance(target, Path) else nullcontext(target) as file:
            if footage is not None:
                write_footage(
                    file,
                    footage,
                    source,
                    film.frames,
                    sound.numpy(),
                    crf=crf,
                    tags=tags,
                    progress=progress,
                    note=note,
                    format=format,
                    conversion=conversion,
                )
                return meter.report()
            heard, rate = played.delivered_sound(sound, format, note)
            if format.picture is None:
                write_sound(file, heard, tags, format, rate)
            else:
                is_cut_short = played.is_trimmed or conversion.changes_rate
                write_frames(
                    file,
                    conversion.size,
                    frames,
                    heard,
                    crf,
                    tags,
                    played.loops,
                    format,
                    is_cut_short,
                    rate,
                    conversion.rate,
                )
    return meter.report()


def export(
    path: Path,
    format: FileFormat,
    played: Playback,
    decode: DecodeFrames,
    decode_sound: Callable[[], DecodeSound],
    *,
    crf: int,
    tags: Mapping[str, str],
    progress: Progress,
    note: Note,
) -> HealthReport | None:
    """Decodes a film into a file of any format, or into a timeline with its files, and returns its health.

    A still has none.
    """
    if played.film.is_picture:
        check_picture_format(format)
    if is_still(path):
        _export_still(path, format, played, decode, crf, tags, note)
        return None
    write = partial(deliver, played=played, decode=decode, crf=crf, tags=tags, progress=progress, note=note)
    if format is not TIMELINE:
        return write(path, format, sound=played.own_sound(decode_sound(), note) if format.sound else None)
    decoder = decode_sound()
    sound = played.own_sound(decoder, note)
    with timeline_draft(path, note) as draft:
        if played.footage is not None:  # whose cuts are not known, so it is one shot
            shot_format = format_for(played.footage, PRORES, is_named=False, may_drop=False)
            health = write(shot_path(draft, 1), shot_format, sound=sound)
            write_timeline_of(draft, played, note)
            return health
        _announce(played, format, crf, note)
        meter = _meter(played, sound)
        Handover(played, sound, tags, note).write(draft, decode, decoder, meter.add_frame, progress)
    return meter.report()


def _export_still(
    path: Path,
    format: FileFormat,
    played: Playback,
    decode: DecodeFrames,
    crf: int,
    tags: Mapping[str, str],
    note: Note,
) -> None:
    if played.num_frames > STILL_FRAMES:
        name = format.name.upper()
        note(f"The {name} is the first of {played.num_frames} frames. A name like f_%05d.png gives all.")
    for line in *played.conversion.size_notes(), *played.unused_notes(format, is_still=True):
        note(line)
    if crf != DEFAULT_CRF:
        note(f"The crf does nothing in a {format.suffix}.")
    (pixels,) = played.frames(decode, note, stop=1)
    with whole_file(path, format.kind) as file:
        write_still(file, played.conversion.sized(pixels), format, tags)


def _announce(played: Playback, format: FileFormat, crf: int, note: Note) -> None:
    """Tells the user how a film is converted for export, and which of their options have no effect."""
    conversion, picture = played.conversion, format.picture
    changes = [] if picture is None else [*conversion.size_notes(), *conversion.rate_notes()]
    for line in *played.notes, *format_notes(played.footage, format), *changes, *played.unused_notes(format):
        note(line)
    if crf != DEFAULT_CRF and not (picture and picture.has_crf):
        note(f"The crf does nothing in a {format.suffix}.")
    if (
        played.footage is None
        and picture
        and picture.pixels_if_odd
        and any(side % 2 for side in conversion.size)
    ):
        note("With a side of odd length the picture is written as 4:4:4, which few browsers play.")
    if format.sound is not None and played.film.soundtrack is not None:
        _note_resampling(played, format, note)


def film_health(
    played: Playback,
    decode: DecodeFrames,
    sound: Tensor | None,
    note: Note,
    stop_if_cancelled: Callable[[], None],
) -> HealthReport:
    """Decodes a film and returns its health report, as `deliver` does, but without writing a file."""
    meter, footage = _meter(played, sound), played.footage
    source = played.source(decode, note, watch=meter.add_frame)
    for _ in played.shown(source) if footage is None else footage.layers(source, played.film.frames):
        stop_if_cancelled()
    return meter.report()


def _note_resampling(played: Playback, format: FileFormat, note: Note) -> None:
    own, written = played.film.sample_rate, sound_rate(format, played.sample_rate)
    if written != own:
        why = "the rate of the video's sound" if written == played.sample_rate else f"for a {format.suffix}"
        note(f"The soundtrack is resampled from {own / 1000:g} to {written / 1000:g} kHz, {why}.")
    footage = played.footage
    if footage is not None and footage.sound_form() != footage.own_sound_form():
        rate, layout = footage.sound_form()
        note(f"{footage.video.name}: its sound becomes {rate / 1000:g} kHz {layout}, to hold the soundtrack.")


def _counted(frames: Iterable[Pixels], total: int, progress: Progress) -> Iterator[Pixels]:
    for done, frame in enumerate(frames, start=1):
        progress(min(done, total), total)
        yield frame


def _meter(played: Playback, sound: Tensor | None) -> HealthMeter:
    """Returns a health meter that has measured the sound. Over a user's video, only the model's part counts."""
    film, footage = played.film, played.footage
    own = (
        round((footage.seconds - footage.origin) * footage.pace)
        if footage is not None and footage.extends
        else 0
    )
    first = bisect_left(film.starts, own)
    stop = max(first + 1, bisect_left(film.starts, played.reach))
    soundtrack = None if first else film.soundtrack_of(stop - 1)
    meter = HealthMeter(replace(film, segments=film.segments[first:stop], soundtrack=soundtrack, loops=False))
    if sound is not None and (footage is None or footage.sounds):
        rate = round(film.sample_rate * FPS / film.pace)  # the samples in 24 of the film's frames
        meter.add_sound(sound[:, samples_in(own, rate) :].numpy(), rate)
    elif sound is not None and footage is not None and footage.has_sound:
        _measure_kept_sound(meter, played, footage, own)
    return meter


def _measure_kept_sound(meter: HealthMeter, played: Playback, footage: Footage, first: int) -> None:
    """Measures the video's own sound, where it plays under the film from that frame on."""
    rate, layout = footage.own_sound_form()
    start = max(footage.origin + first / footage.pace, Fraction(0))
    stop = min(footage.origin + played.film.frames / footage.pace, footage.seconds, played.seconds)
    meter.is_sound_kept = True
    with closing(
        stream_sound(footage.video.track, start, round((stop - start) * rate), rate, layout)
    ) as pieces:
        for piece in pieces:
            meter.add_sound(piece, round(rate * FPS / footage.pace))


@torch.no_grad()
def save_film_as(
    context: Context,
    played: Playback,
    video_vae: VideoVaePart,
    open_audio_vae: Callable[[], AudioVaePart],
    path: Path,
    delivery: Delivery,
    decode: DecodeFrames | None = None,
) -> HealthReport | None:
    """Decodes a film into a file, and returns its health. `decode` takes the place of the video VAE."""
    film, format = played.film, delivery.format_over(path, played.footage)
    decode = decode or frame_decoder(context, video_vae, was_approximate(film))
    return export(
        path,
        format,
        played,
        decode,
        lambda: sound_decoder(context, open_audio_vae()),
        crf=delivery.crf,
        tags=settings_tags(played.settings) if delivery.metadata else {},
        progress=context.watch("Decoding"),
        note=context.note,
    )
