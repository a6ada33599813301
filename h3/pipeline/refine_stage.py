"""Enlarges a whole film and samples it again, with our own networks."""

from collections.abc import Sequence
from functools import partial

from ..media.film import Film
from ..models.dit.network import Text
from ..request.refinement import Refined
from .context import Context
from .encode.media import encode_conditions
from .encode.prompts import encoding_prompts
from .refining import enlarge_film, refining_take
from .render import Render, run_passes
from .sample.passes import ClipPasses
from .vaes import frame_decoder, frame_encoder, sound_encoder


def refine_film(context: Context, render: Render, film: Film, clips: Sequence[Refined]) -> Film:
    """Enlarges a film and samples each clip again. Each network serves all the clips before the next loads."""
    canvas = render.shot.shape.canvas
    if canvas != film.canvas or any(clip.shot.encodes_pictures for clip in clips):
        render.video_vae.config.check_encoder()
    with context.releasing_memory("Encoding"):
        texts: dict[int, Text] = {}
        with encoding_prompts(context, render.text_encoder) as queue:
            for index, clip in enumerate(clips):
                shown = render.text_encoder.processor.process(clip.prompt, clip.shot.shown())
                queue.add(shown, partial(texts.__setitem__, index), context.note)
        encoders = frame_encoder(context, render.video_vae), sound_encoder(context, render.audio_vae)
        takes = [
            refining_take(film, index, clip.prompt, texts[index], encode_conditions(clip.shot, *encoders))
            for index, clip in enumerate(clips)
        ]
        decode = frame_decoder(context, render.video_vae)
        larger = enlarge_film(film, canvas, decode, encoders[0], context.watch("Enlarging"))
        del encoders, decode  # they hold their networks
    return run_passes(context, render, ClipPasses(larger, takes, render.sampler, context.log))
