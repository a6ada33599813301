"""Plays a timeline as an editor's program would, with OpenTimelineIO's library and ffmpeg as witnesses."""

import numpy as np
import pytest

from support.ffprobe import frames, samples, streams


def read_timeline(path):
    return pytest.importorskip("opentimelineio").core.deserialize_json_from_string(path.read_text("utf-8"))


def played(path):
    """Gives the frames of a timeline's picture, and the sum of its sound tracks."""
    timeline, shown, heard = read_timeline(path), [], None
    for clip in timeline.video_tracks()[0]:
        own = frames(path.parent / clip.media_reference.target_url)
        assert len(own) == clip.available_range().duration.value
        shown.append(own[round(_skipped(clip).value) :][: round(clip.duration().value)])
    for clip in (clip for track in timeline.audio_tracks() for clip in track.find_clips()):
        file = path.parent / clip.media_reference.target_url
        own, rate = samples(file), int(streams(file, "audio")[0]["sample_rate"])
        assert own.shape[1] == pytest.approx(clip.available_range().duration.value_rescaled_to(rate), abs=1)
        if heard is None:
            heard = np.zeros((len(own), round(timeline.duration().value_rescaled_to(rate))), np.float32)
        place = clip.range_in_parent()
        start, stop = (
            round(time.value_rescaled_to(rate)) for time in (place.start_time, place.end_time_exclusive())
        )
        zero = round((place.start_time - _skipped(clip)).value_rescaled_to(rate))
        heard[:, start:stop] += own[:, start - zero : stop - zero]
    return np.concatenate(shown), heard


def _skipped(clip):
    return clip.source_range.start_time - clip.available_range().start_time
