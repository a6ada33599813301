"""Counts what a batch still has to do, for its dry run. Rows that an earlier run has finished cost nothing."""

from collections.abc import Sequence

from ...base.identity import digest
from ...base.reporting import H3Error
from ...diffusion.latents import Condition
from ...media.film import MEDIA, Film
from ...models.dit.network import Text
from ..context import Context
from ..encode.media import unsampled
from ..encode.resizing import LatentResizer
from ..forecast.counting import CountingNetworks
from ..forecast.dry_run import conditions_of, told_forecast
from ..forecast.estimate import Forecast
from ..forecast.rehearsal import blank_latents, rehearse_job
from ..placements.new import segment_of
from ..sample.denoiser import Job
from .encoding import Encodings
from .items import Batch, Item
from .sampling import Sampling


def dry_run_items(batch: Batch, context: Context, missing: Sequence[Item]) -> Forecast:
    """Returns the forecast of making the files of these clips, and tells the user."""
    sampling = Sampling(batch, missing, Encodings(batch))
    dealt = max(1, min(batch.components.options.devices, sampling.chains))
    networks = CountingNetworks(batch.components, context, dealt=dealt)
    texts: dict[str, Text] = {}
    media: dict[str, Sequence[Condition]] = {}
    for item, render in batch.prepared(missing):
        shot, vaes = render.shot, networks.vaes(render.video_vae, render.audio_vae)
        latents = blank_latents(item.shape)
        networks.decoding(Film((segment_of(shot, latents),)), render.video_vae, render.audio_vae)
        if item not in sampling.new:
            continue
        if item.text_key not in texts:
            texts[item.text_key] = networks.text(render.text_encoder, render.shots[-1])
        also_small = bool(item.sampler.low_res_steps)
        key = digest(item.record[MEDIA], item.shape, [each.rows for each in shot.media], also_small)
        if key not in media:  # rows share the encodings of their media
            media[key] = conditions_of(shot, vaes, also_small)
        if item.seams.has_soundtrack:
            unsampled(shot, vaes.encode_sound)
        job = sampling.blank_job(item, Job(item.sampler, texts[item.text_key], media[key], latents))
        rehearse_job(job, LatentResizer(vaes, render.upscaler), networks.job)
    networks.finish_prompts()
    for item in missing:
        if item.error:
            raise H3Error(f"{item.row.location}: {item.error}")
    context.log(
        f"{len(sampling.new)} of {len(batch.items)} clips are to be sampled, and {len(missing)} decoded."
    )
    return told_forecast(context, networks.tally)
