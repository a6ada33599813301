"""A whole film enlarged and sampled again, with our own networks."""

from collections.abc import Sequence

from ..media.film import Film
from ..request.refinement import Refined
from .context import Context
from .encode_stage import encode_text
from .encoding import encode_conditions
from .passes import ClipPasses
from .refining import enlarge_film, refining_take
from .render import Render, run_passes
from .vaes import frame_encoder, sound_encoder, window_decoder


def refine_film(context: Context, render: Render, film: Film, clips: Sequence[Refined]) -> Film:
    """Each network does its work for all the clips before the next one is loaded."""
    canvas = render.shot.shape.canvas
    if canvas != film.canvas or any(clip.shot.encodes_pictures for clip in clips):
        render.video_vae.config.check_encoder()
    with context.releasing_memory("Encoding"):
        texts = [encode_text(context, render.text_encoder, *clip) for clip in clips]
        encoders = frame_encoder(context, render.video_vae), sound_encoder(context, render.audio_vae)
        takes = [
            refining_take(film, index, clip.prompt, text, encode_conditions(clip.shot, *encoders))
            for index, (clip, text) in enumerate(zip(clips, texts, strict=True))
        ]
        decode = window_decoder(context, render.video_vae)
        larger = enlarge_film(film, canvas, decode, encoders[0], context.watch("Enlarging"))
        del encoders, decode  # they hold their networks
    return run_passes(context, render, ClipPasses(larger, takes, render.sampler, context.log))
