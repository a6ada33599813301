"""`H3Pipeline`: the Python API. Its methods' parameters are the fields of the requests that they take."""

import threading
import weakref
from dataclasses import replace
from functools import partial

from ..base.files import AnyPath, user_path
from ..base.options import takes
from ..base.reporting import Callback, Reporter
from ..media.conversion import exact_rate
from ..media.film import Film
from ..media.footage_formats import check_has_sound, check_holds
from ..media.formats import check_picture_format
from ..request.prompt_request import PromptRequest
from ..request.request import (
    BatchRequest,
    BridgeRequest,
    EditRequest,
    ExtendRequest,
    NewRequest,
    RedoRequest,
    RefineRequest,
    SaveRequest,
    TaskRequest,
    given_media,
)
from ..request.shot import Shot
from .batch.items import BatchClip
from .batch.run import dry_run_batch, run_batch
from .clip import Clip
from .components import Components
from .context import Context
from .deliver.latent_file import load_film
from .deliver.outputs import check_outputs
from .deliver.playback import frames_kept
from .forecast.dry_run import count_render, told_forecast
from .forecast.estimate import Forecast, Tally
from .model_options import PipelineOptions
from .prompting import write_prompt
from .remake.run import Remake
from .render import Render, make, prepare
from .unused_options import check_fitting, check_joining


class H3Pipeline:
    """Makes clips with MiniMax H3. Get one from `from_pretrained`.

    Media are paths, PIL images, arrays or tensors. A video is `(frames, fps)`, or frames alone at 24 fps, and
    a sound is `(samples, rate)`. Where saved latents are asked for, a `Clip` does as well as its file.
    A mistake in any value or file raises `H3Error`, whose message says what to do.
    """

    def __init__(self, components: Components) -> None:
        self._components = components
        weakref.finalize(self, components.unload_soon).atexit = False  # its clips would keep the networks

    @classmethod
    @takes(PipelineOptions)
    def from_pretrained(cls: type["H3Pipeline"], options: PipelineOptions) -> "H3Pipeline":
        """Points a pipeline at its weights, which are read when they are first needed. Downloads nothing."""
        folder = options.state_folder()
        state = None if folder is None else folder.absolute()
        return cls(Components(options.anchored(), state, options.keep_models, keep_text_encoder=True))

    @takes(NewRequest)
    def generate(self, request: NewRequest) -> Clip:
        """Samples a clip with sound. Its frames are decoded when the `Clip` is saved or read.

        With H3-Image it makes a picture, or edits the references. That `Clip` serves as any picture does.
        """
        return make_clip(self._components, request)

    @takes(ExtendRequest)
    def extend(self, request: ExtendRequest) -> Clip:
        """Continues a film or a video, and gives the whole. The new clip starts by repeating the overlap."""
        return make_clip(self._components, request)

    @takes(EditRequest)
    def edit(self, request: EditRequest) -> Clip:
        """Makes a part of a film or a video again, and gives the whole.

        The size and the length are those that are sampled at a time. A guide's frame counts in the source.
        """
        return make_clip(self._components, request)

    @takes(BridgeRequest)
    def bridge(self, request: BridgeRequest) -> Clip:
        """Makes a clip that leads from one film or video into another, and gives all three as one."""
        return make_clip(self._components, request)

    @takes(RedoRequest)
    def redo(self, request: RedoRequest) -> Clip:
        """Samples one clip of a film again, and gives the whole film.

        Its media must be given again. Where it joins a neighbour by a continuation, that end is held.
        """
        return make_clip(self._components, request)

    @takes(RefineRequest)
    def refine(self, request: RefineRequest) -> Clip:
        """Enlarges a film or a video, and samples its last steps again for detail. The sound stays.

        A film does not keep its media, so give them again. References serve every clip, and a guide's frame
        counts in the whole film. The file of a batch brings its own.
        """
        return make_clip(self._components, request)

    @takes(BatchRequest)
    def batch(self, request: BatchRequest) -> list[BatchClip]:
        """Makes a list of shots into a folder of clips, or one film. Called again, it makes what changed.

        The keywords hold for the rows that do not give their own. Faults in the list raise one `H3Error`
        before anything is made. A row that fails later has an `error` in the result.
        """
        return run_batch(self._components, request)

    @takes(PromptRequest)
    def prompt(self, request: PromptRequest) -> str:
        """Writes a prompt in the structure that H3 was trained on, for a clip of these media and length."""
        return write_prompt(request, Reporter.for_caller(request.callback).note)

    @property
    def dry_run(self) -> "DryRun":
        """The methods above as dry runs: `pipe.dry_run.generate(…)` gives a `Forecast`, and loads nothing."""
        return DryRun(self._components)

    def load(
        self, path: AnyPath, *, callback: Callback | None = None, cancel: threading.Event | None = None
    ) -> Clip:
        """Opens a latents file from `Clip.save_latents` as a `Clip`, to decode it or to work on it."""
        return Clip(load_film(user_path(path)), self._components, Reporter.for_caller(callback, cancel))

    def cancel(self) -> None:
        """Stops whichever call is under way, from any thread. To stop one certain call, give it `cancel`."""
        self._components.cancelled.set()

    def unload(self) -> None:
        """Gives back the memory of the loaded networks, and ends any ranks. The next call loads them again."""
        self._components.unload()


class DryRun:
    """A pipeline's methods that sample, each of which checks its request and only tells what it would take."""

    def __init__(self, components: Components) -> None:
        self._components = components

    @takes(NewRequest)
    def generate(self, request: NewRequest) -> Forecast:
        return forecast_clip(self._components, request)

    @takes(ExtendRequest)
    def extend(self, request: ExtendRequest) -> Forecast:
        return forecast_clip(self._components, request)

    @takes(EditRequest)
    def edit(self, request: EditRequest) -> Forecast:
        return forecast_clip(self._components, request)

    @takes(BridgeRequest)
    def bridge(self, request: BridgeRequest) -> Forecast:
        return forecast_clip(self._components, request)

    @takes(RedoRequest)
    def redo(self, request: RedoRequest) -> Forecast:
        return forecast_clip(self._components, request)

    @takes(RefineRequest)
    def refine(self, request: RefineRequest) -> Forecast:
        return forecast_clip(self._components, request)

    @takes(BatchRequest)
    def batch(self, request: BatchRequest) -> Forecast:
        return dry_run_batch(self._components, request)


def make_clip(components: Components, request: TaskRequest, saving: SaveRequest | None = None) -> Clip:
    """Prepares and makes a request. If it could not be saved in the way given, it is refused first."""
    reporter = request.reporter()
    with components.working(reporter) as context:
        if isinstance(request, NewRequest) and request.like is not None:
            remake = Remake(components, request, reporter)
            if saving is not None:
                check_outputs(user_path(saving.path), inputs=remake.inputs, delivery=saving)
            film = remake.run(_make_pass, partial(_check_saving, saving=saving))
            remake.compare(film)
            return Clip(film, components, reporter, [given_media(request), remake.inputs])
        film = make(components, context, _checked(components, context, request, saving))
    return Clip(film, components, reporter, given_media(request))


def _make_pass(components: Components, context: Context, render: Render, is_last: bool) -> Film:
    return make(components, context, render)


def forecast_clip(
    components: Components, request: TaskRequest, saving: SaveRequest | None = None, ranks: int = 1
) -> Forecast:
    """Refuses what `make_clip` would refuse before its work, and else tells what that work would take.

    `ranks` is how many processes torchrun has started.
    """
    reporter, devices = request.reporter(), max(ranks, components.options.devices)
    with components.working(reporter) as context:
        tally = Tally()
        count = partial(count_render, devices=devices, tally=tally)
        if isinstance(request, NewRequest) and request.like is not None:
            Remake(components, request, reporter).run(count, partial(_check_saving, saving=saving))
        else:
            count(components, context, _checked(components, context, request, saving))
        return told_forecast(context, tally)


def _checked(
    components: Components, context: Context, request: TaskRequest, saving: SaveRequest | None
) -> Render:
    check_joining(request)
    render = prepare(components, context, request)
    check_fitting(request, [each.shot for each in render.shots], context.note)
    _check_saving(render.shot, saving)
    return render


def _check_saving(shot: Shot, saving: SaveRequest | None) -> None:
    if saving is None:
        return
    if shot.shape.is_picture:
        check_picture_format(saving.format_of(user_path(saving.path)))
    seconds, rate = shot.placement.result_length(shot)
    footage = shot.placement.result_footage(shot)
    if saving.trim_to is not None:
        kept = frames_kept(saving.trim_to, seconds, rate)
        if footage is not None and kept < round(seconds * rate):
            footage = replace(footage, trimmed_to=kept / rate)
    if footage is not None and (saving.size or saving.fps):
        size = saving.dimensions or footage.size
        if size != footage.size or exact_rate(saving.fps or float(rate)) != rate:
            footage = replace(footage, converted_to=size)
    format = saving.format_over(user_path(saving.path), footage)
    check_has_sound(footage, format)
    if not saving.drop_unsupported:
        check_holds(footage, format)
