"""Hands a film to an editor: a file for each shot with its handles, the song, and a timeline of them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from fractions import Fraction
from itertools import count, groupby
from pathlib import Path

import av
import numpy as np
import torch
from torch import Tensor

from ...base.reporting import H3Error, Note, Progress, no_notes
from ...base.writing import free_name, whole_file, whole_set
from ...diffusion.geometry import FPS, SAMPLE_RATE, samples_in
from ...media.conversion import Scene
from ...media.formats import PRORES, WAV, settings_tags
from ...media.inventory import TIMECODE, timecode_frames
from ...media.loudness import Samples, SoundStream, find_level
from ...media.numbered import OLDER_FOLDER
from ...media.otio import Cut, older_files, shot_path, song_path, timeline_text
from ...media.pixels import Pixels
from ...media.sound import paste, resampled
from ...media.soundtrack import Soundtrack, ease_into
from ...media.writer import write_frames, write_sound
from .decoding import DecodeFrames, DecodeSound, film_sound, with_soundtrack
from .playback import Playback


@contextmanager
def timeline_draft(path: Path, note: Note) -> Iterator[Path]:
    """Gives a hidden place for a timeline and its files, which then all take the place of any older set."""
    aside = free_name(path.with_name(OLDER_FOLDER))
    try:
        with whole_set(path.parent, lambda: older_files(path), aside) as drafts:
            yield drafts / path.name
    except OSError as error:
        raise H3Error(f"Cannot write {path}: {error.strerror or error}.") from None
    if aside.exists():
        note(f"The older timeline of that name is now in {aside}, with its files.")


def write_timeline_of(path: Path, played: Playback, note: Note) -> None:
    """Writes an editing timeline for an edited or extended video, whose one media file exists already."""
    shot = shot_path(path, 1)
    with shot.open("rb") as file, av.open(file) as container:
        timecode, has_sound = (
            container.streams.video[0].metadata.get(TIMECODE, ""),
            bool(container.streams.audio),
        )
    first = timecode_frames(timecode, played.conversion.rate)
    frames = range(first, first + played.conversion.num_frames)
    cuts = [Cut(shot.name, frames, frames, 0)]
    _write_timeline(path, played.conversion.rate, note, cuts, cuts if has_sound else [])


def _write_timeline(path: Path, rate: Fraction, note: Note, shots: list[Cut], *sounds: list[Cut]) -> None:
    with whole_file(path) as file:
        file.write(timeline_text(path.stem, rate, shots, *sounds).encode(errors="replace"))
    names = [shots[0].file if len(shots) == 1 else f"{shots[0].file} to {shots[-1].file}"]
    names += {cut.file for cuts in sounds for cut in cuts} - {cut.file for cut in shots}
    note(f"The timeline plays {' and '.join(names)}. Keep them in its folder.")


class Handover:
    """The exporter of a film for a video editor: a file for each shot, the song, and a timeline.

    A shot lasts from one cut to the next. What the timeline shows and plays is what the film in one file does.
    The rest of each file is handles.
    """

    def __init__(self, played: Playback, own: Tensor, tags: Mapping[str, str], note: Note) -> None:
        self._played, self._conversion, self._tags, self._note = played, played.conversion, tags, note
        self._rate = played.sample_rate
        sound = played.unlevelled_sound(own, PRORES)
        self._level = find_level(sound, self._conversion.loudness, PRORES, note)
        self._sound = self._level.applied(sound).whole()

    def write(
        self,
        path: Path,
        decode: DecodeFrames,
        decode_sound: DecodeSound,
        watch: Callable[[Pixels], None],
        progress: Progress,
    ) -> None:
        """Writes a timeline's shots, song and .otio file.

        `watch` sees the film's frames, without the handles.
        """
        shots, done, total = list[Cut](), count(1), self._conversion.num_frames

        def counted(frames: Iterable[Pixels], used: range) -> Iterator[Pixels]:
            for number, pixels in enumerate(frames):
                if number in used:
                    progress(next(done), total)
                yield pixels

        for scene in self._conversion.scenes:
            if not scene.new:
                continue
            whole, head = self._played.with_handles(scene.old, decode, self._note)
            tail = whole.num_frames - head - len(scene.old)
            before, after = scene.handles(head, tail)
            target, used = shot_path(path, len(shots) + 1), range(before, before + len(scene.new))
            source = whole.source(
                decode, self._note, PRORES.bits, _only(watch, range(head, head + len(scene.old)))
            )
            frames = self._conversion.scene_frames(source(0), scene, head, tail)
            span = range(scene.new.start - before, scene.new.stop + after)
            sound = self._shot_sound(whole, decode_sound, scene, scene.old.start - head, span)
            # Each shot tells only of its own clips.
            tags = {**self._tags, **settings_tags(whole.settings)} if self._tags else {}
            with whole_file(target) as file:
                write_frames(
                    file,
                    self._conversion.size,
                    counted(frames, used),
                    sound,
                    tags=tags,
                    format=PRORES,
                    sample_rate=self._rate,
                    fps=self._conversion.rate,
                )
            shots.append(Cut(target.name, range(len(span)), used, scene.new.start))
        soundtrack = self._played.film.soundtrack
        song = [] if soundtrack is None else self._write_song(song_path(path), soundtrack)
        _write_timeline(path, self._conversion.rate, self._note, shots, _outside(shots, song), song)

    def _shot_sound(
        self, whole: Playback, decode: DecodeSound, scene: Scene, first: int, span: range
    ) -> Samples:
        """Returns the sound for one shot's exported file, with the shot's own sound in its spare frames."""
        zero = self._sample_at(span.start)
        sound = np.zeros((2, self._sample_at(span.stop) - zero), np.float32)
        if span != scene.new:
            own, soundtrack = film_sound(decode, whole.film, no_notes), self._played.film.soundtrack
            if soundtrack is not None and soundtrack.start < scene.old.stop:
                own = with_soundtrack(own, _counted_from(soundtrack, first), whole.film)
            else:  # a later soundtrack still sets the film's rate
                own = torch.from_numpy(resampled(own.numpy(), SAMPLE_RATE, self._rate))
            paste(self._levelled(own.numpy()), sound, samples_in(first, self._rate) - zero)
        start, stop = self._lay_film(sound, zero, scene.new)
        ease_into(sound[:, :stop], start, self._rate)
        ease_into(sound[:, start:][:, ::-1], sound.shape[1] - stop, self._rate)
        return sound

    def _write_song(self, path: Path, soundtrack: Soundtrack) -> list[Cut]:
        """Writes all of the soundtrack, and returns the parts of it that the timeline plays."""
        parts = self._sung(soundtrack)
        if not parts:
            return []
        samples, start = soundtrack.recording.samples, samples_in(soundtrack.start, self._rate)
        first = math.floor(soundtrack.start * self._conversion.rate / FPS)
        stop = max(parts[-1].stop, math.ceil((start + samples.shape[1]) * self._conversion.rate / self._rate))
        zero = self._sample_at(first)
        song = np.zeros((2, self._sample_at(stop) - zero), np.float32)
        paste(self._levelled(samples), song, start - zero)
        for part in parts:
            self._lay_film(song, zero, part)
        with whole_file(path) as file:
            write_sound(file, song, {}, WAV, self._rate)
        available = range(stop - first)
        return [
            Cut(path.name, available, range(part.start - first, part.stop - first), part.start)
            for part in parts
        ]

    def _sung(self, soundtrack: Soundtrack) -> list[range]:
        """Lists the runs of the timeline's frames in which the soundtrack plays, and not the model's sound."""
        start, frames = soundtrack.start, self._played.num_frames - soundtrack.start
        if frames <= 0:
            return []
        edges = [0, *(edge for gap in soundtrack.gaps_during(start, frames) for edge in gap), frames]
        places = [round((start + Fraction(edge)) * self._conversion.rate / FPS) for edge in edges]
        return [range(*ends) for ends in zip(places[::2], places[1::2], strict=True) if ends[0] < ends[1]]

    def _lay_film(self, sound: Samples, zero: int, frames: range) -> tuple[int, int]:
        """Copies the film's sound into one exported shot's, which starts at the film's sample `zero`."""
        start, stop = self._sample_at(frames.start), self._sample_at(frames.stop)
        paste(self._sound[:, start:stop], sound, start - zero)
        return start - zero, stop - zero

    def _levelled(self, samples: Samples) -> Samples:
        return self._level.applied(SoundStream.of(samples, self._rate)).whole()

    def _sample_at(self, frame: int) -> int:
        return round(frame * self._rate / self._conversion.rate)


def _counted_from(soundtrack: Soundtrack, first: int) -> Soundtrack:
    """Shifts a soundtrack so that it lines up with a part of the film that starts at frame `first`."""
    if first < soundtrack.start:
        return replace(soundtrack, start=soundtrack.start - first)
    return soundtrack.since(first)


def _only(watch: Callable[[Pixels], None], shown: range) -> Callable[[Pixels], None]:
    numbers = count()
    return lambda pixels: watch(pixels) if next(numbers) in shown else None


def _outside(shots: list[Cut], song: list[Cut]) -> list[Cut]:
    """Returns the parts of an editing timeline that need the shots' own sound, since the song does not play.

    The shots' files hold the song too.
    """
    sung, parts = {cut.start + offset for cut in song for offset in range(len(cut.used))}, []
    for shot in shots:
        shift = shot.start - shot.used.start
        for is_sung, run in groupby(range(shot.start, shot.start + len(shot.used)), sung.__contains__):
            places = list(run)
            if not is_sung:
                parts.append(
                    shot._replace(used=range(places[0] - shift, places[-1] + 1 - shift), start=places[0])
                )
    return parts
