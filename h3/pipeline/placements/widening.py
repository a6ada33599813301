"""Outpaints a video to another aspect ratio, as an edit that generates a margin on two of its sides."""

from dataclasses import dataclass, fields, replace

from ...base.reporting import H3Error, Note
from ...diffusion.geometry import CANVAS_STEP, parse_ratio
from ...diffusion.schedule import SamplerSettings
from ...media.footage import Footage
from ...media.margins import Margins, WidenedFootage
from ...media.pictures import check_size
from ...media.video import Video
from ...request.edit import PICTURE, SOUND
from ...request.shot import Placement, Shot
from .edit import Edit
from .edit_plan import Editing, canvas_for

_MOST_STRETCH = 1.1  # between a canvas that the user gave and the result
_FEWEST_ROWS = 3  # across the canvas: the video, and a margin on each side


@dataclass(frozen=True, eq=False, kw_only=True)
class Widened(Edit):
    """The task that outpaints a whole video, by generating a margin on two of its sides."""

    original: Video
    margins: Margins

    @property
    def footage(self) -> Footage:
        source = self.source
        assert source.video is not None
        video = replace(self.original, track=source.video.track)  # which may be a soundtrack
        origin, size = self.first / source.pace, source.size
        return WidenedFootage(
            video, source.seconds, size, origin, self.rows, self.sounds, pace=source.pace, margins=self.margins
        )

    def review(self, shot: Shot, prompt: str | None, sampler: SamplerSettings, note: Note) -> None:
        if sampler.denoise < 1:
            raise H3Error(
                f"A denoise of {sampler.denoise:g} keeps part of what is there, and the margins that widen "
                "adds are new. Set it to 1."
            )


@dataclass(frozen=True, eq=False)
class Widening(Placement):
    """A request to outpaint a video: an edit's choices, and the result's shape as width:height."""

    asked: Editing
    shape: str

    def fit(self, shot: Shot) -> Shot:
        source, video = self.asked.source, self._checked_video()
        margins = self._margins(video, shot)
        seen = replace(source, size=margins.size, video=margins.on_canvas(video))
        sized = replace(shot, shape=replace(shot.shape, canvas=margins.canvas), open_megapixels=None)
        shot = Editing(seen, keep=SOUND).fit(sized)
        whole = shot.placement
        assert isinstance(whole, Edit)
        rows = whole.rows.copy()
        across = rows.swapaxes(1, 2) if margins.is_upright else rows
        across[:, :, margins.rows : -margins.rows] = 0
        planned = {each.name: getattr(whole, each.name) for each in fields(whole)}
        planned |= {
            "rows": rows,
            "record": self.asked.to_json() | {"widen": self.shape},
            "notes": (_note(video, margins), *whole.notes),
        }
        return replace(shot, placement=Widened(**planned, original=video, margins=margins))

    def _checked_video(self) -> Video:
        asked = self.asked
        if asked.source.video is None:
            raise H3Error(
                "widen takes a video, and this source is latents. Decode them without loss (h3 decode LATENTS "
                "-o clip.mkv), and widen that: on the canvas, connect H3 Decode's video."
            )
        others = {
            "the range": asked.start_time is not None or asked.end_time is not None or asked.outside,
            "the mask": asked.mask is not None,
            "loop": asked.loop,
            "keep": asked.keep == PICTURE,
        }
        given = [name for name in others if others[name]]
        if given:
            raise H3Error(
                "widen adds to all of a video's picture, and changes nothing else. Remove "
                f"{' and '.join(given)}, and make that edit before or after."
            )
        return asked.source.video

    def _margins(self, video: Video, shot: Shot) -> Margins:
        (width, height), ratio = self.asked.source.size, parse_ratio(self.shape)
        is_upright = ratio < width / height
        added = width / ratio - height if is_upright else height * ratio - width
        length = 2 * round(added / 4)  # even, since two pixels share their colour in most video
        if not length:
            raise H3Error(
                f"{video.name} is {width}×{height}, which is {self.shape} already. Give another shape."
            )
        margins = Margins((width, height), length, is_upright, shot.shape.canvas)
        size = margins.size
        check_size(f"{video.name}, widened to {self.shape},", size[0] * size[1])
        canvas = canvas_for(size, shot)
        stretch = canvas.width * size[1] / (canvas.height * size[0])
        if shot.open_megapixels is None and max(stretch, 1 / stretch) > _MOST_STRETCH:
            raise H3Error(
                f"The canvas of {canvas} is not {self.shape}, the shape to widen to. Give a width and a height "
                "of that shape, or neither."
            )
        side, least = "height" if is_upright else "width", _FEWEST_ROWS * CANVAS_STEP
        if getattr(canvas, side) < least:
            raise H3Error(f"The canvas of {canvas} has no room for margins. Give a {side} of {least} or more.")
        return replace(margins, canvas=canvas)


def _note(video: Video, margins: Margins) -> str:
    own, size, seen = (
        "×".join(map(str, each)) for each in (margins.own_size, margins.size, margins.inner_size)
    )
    where = "above and below" if margins.is_upright else "on each side"
    return (
        f"{video.name}: {own} becomes {size}, with {margins.length} new pixels {where} and all of its own. The "
        f"model sees it at {seen}, on a canvas of {margins.canvas}."
    )
