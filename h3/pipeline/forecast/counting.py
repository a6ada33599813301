"""Stands in for a pipeline's networks in a dry run, and counts the work and the memory that each would take."""

from functools import cache

import torch
from torch import Tensor

from ...base.reporting import Progress, no_notes
from ...diffusion.geometry import (
    AUDIO_CHANNELS,
    CELL,
    SAMPLES_PER_LATENT,
    VIDEO_CHANNELS,
    Canvas,
    ClipShape,
    frames_in,
    latent_at,
)
from ...media.film import Film
from ...models.dit.network import Text
from ...models.upscaler_slabs import upscaling_work_bytes
from ...models.vae.video_encoder import encoding_dtype
from ...models.working_memory import (
    audio_bytes,
    latent_decode_bytes,
    video_encode_bytes,
)
from ...request.shot import Prompted
from ...weights.lora.modules import Form
from ...weights.lora.stack import LoraStack
from ...weights.parts import AudioVaePart, DiTPart, TextEncoderPart, VideoVaePart, layer_bytes
from ...weights.residency import passing_bytes, streamed_layers
from ...weights.upscaler import UpscalerPart
from ..components import Components
from ..context import Context
from ..deliver.decoding import ClipDecoder
from ..encode.media import ShapeEncoder, Vaes
from ..encode.prompts import MOST_PROMPTS
from ..placements.edit import Edit
from ..sample.denoiser import Job
from ..sample.dit_loading import LoadedDiT
from ..sample.fast_paths import choose_fast_paths
from ..sample.local_engine import setup_of
from .decoding import edit_decoding_work, film_decoding_work
from .estimate import Tally
from .memory import ModelMemory
from .rehearsal import blank
from .timings import rest_of
from .work import (
    Steps,
    canvas_of,
    decoding_work,
    encoding_work,
    loading_work,
    sound_encoding_work,
    text_work,
    upscaling_work,
)


class CountingNetworks:
    """A pipeline's networks for a dry run: each adds its work to `tally`, and gives back a blank result.

    `joined` devices share each step, and `dealt` ones each take whole clips.
    """

    def __init__(self, components: Components, context: Context, joined: int = 1, dealt: int = 1) -> None:
        self.tally = Tally()
        self._components, self._context, self._joined, self._dealt = components, context, joined, dealt
        self._loaded: set[tuple[DiTPart, bool]] = set()
        self._prompts: list[tuple[int, int]] = []  # the tokens and the FLOPs of each
        self._text_width = 0
        # Each of these builds a network, and a batch asks for every row.
        self._memory = cache(self._measure)
        self._setup = cache(lambda dit: setup_of(context, dit, components.loras(dit)))
        self._half_bytes = cache(lambda part, without: part.size(context.device, without))
        self._upscaler_bytes = cache(lambda part: part.size(context.dtype))

    def text(self, part: TextEncoderPart, prompted: Prompted) -> Text:
        """Counts a prompt, and returns blank states with its real number of tokens."""
        prompt, shot = prompted
        shown = part.processor.process(prompt, shot.shown(), shot.shown_labels())
        tokens, self._text_width = len(shown.ids), part.encoder.width
        self._prompts.append((tokens, part.encoder.flops(shown)))
        self.tally.needs_bytes(part.encoder.working_bytes(tokens, self._context.device, self._context.dtype))
        return Text(blank(tokens, part.encoder.width), shown.tags)

    def finish_prompts(self) -> None:
        """Adds the work of the prompts so far, which share their reads of the text encoder."""
        for first in range(0, len(self._prompts), MOST_PROMPTS):
            tokens, counts = zip(*self._prompts[first : first + MOST_PROMPTS], strict=True)
            self.tally.work.append(text_work(self._text_width, sum(tokens), sum(counts)))
        if self._prompts:
            self.tally.work.append(rest_of("Encoding"))
        self._prompts = []

    def vaes(self, video: VideoVaePart, audio: AudioVaePart | None) -> Vaes:
        """Returns the VAEs and the upscaler as a render is given them."""
        device, decoder = self._context.device, video.config.decoder

        def encode_frames(frames: int, height: int, width: int) -> Tensor:
            dtype = encoding_dtype(device, frames)
            working = video_encode_bytes(video.config.encoder, frames, dtype)
            self.tally.needs_bytes(self._half_bytes(video, "decoder") + working)
            self.tally.work.append(encoding_work(video, frames, (height, width), dtype))
            parts = 4 if audio is None else 1  # H3-Image's references are posteriors
            return blank(parts, VIDEO_CHANNELS, latent_at(frames - 1) + 1, height // CELL, width // CELL)

        def encode_sound(samples: Tensor) -> Tensor:
            assert audio is not None
            latents = samples.shape[-1] // SAMPLES_PER_LATENT
            self.tally.needs_bytes(self._half_bytes(audio, "decoder") + audio_bytes(audio.config, latents))
            self.tally.work.append(sound_encoding_work(audio, latents))
            return blank(1, AUDIO_CHANNELS, 2, latents)

        def decode(latent: Tensor) -> Tensor:
            self.tally.work.append(decoding_work(video, latent.shape[2], canvas_of(latent)))
            return blank(frames_in(latent.shape[2]), 1, 1, 3)

        decode_frames = ClipDecoder(lambda latent: iter([decode(latent)])) if decoder.is_sol else decode
        return Vaes(ShapeEncoder(encode_frames), encode_sound, decode_frames, upscale=self._upscale)

    def job(self, job: Job) -> None:
        """Counts a sampling job's steps, with the loading of its model and the memory that it needs."""
        context, dit = self._context, self._components.dit(job.has_references, job.is_picture)
        loras, setup = self._components.loras(dit), self._setup(dit)
        paths = choose_fast_paths(job, setup, no_notes)
        steps = Steps(dit.config, setup, paths, job, self._joined)
        self.tally.work += [
            work._replace(share=1 / self._dealt) for work in steps.all_work(_branch_weights(loras))
        ]
        self.tally.work.append(rest_of("Sampling"))
        is_kept = context.networks is not None and context.networks.resident_bytes(LoadedDiT) > 0
        if (dit, paths.merges_loras) not in self._loaded and (self._loaded or not is_kept):
            self.tally.work.append(loading_work(dit, paths.merges_loras))
        self._loaded.add((dit, paths.merges_loras))
        self._memory(dit).add_to(self.tally, steps)

    def decoding(self, film: Film, video: VideoVaePart, audio: AudioVaePart | None) -> None:
        """Counts decoding a whole film."""
        self.tally.work += [*film_decoding_work(film, video, audio), rest_of("Decoding")]
        longest = max((each.latents.clip_shape() for each in film.segments), key=lambda shape: shape.frames)
        self._need_for_decoding(video, longest)

    def edit_decoding(self, edit: Edit, video: VideoVaePart, audio: AudioVaePart) -> None:
        """Counts decoding the part of a video that an edit changes."""
        self.tally.work += [*edit_decoding_work(edit, video, audio), rest_of("Decoding")]
        if edit.footage.rows is not None:
            self._need_for_decoding(video, edit.shape)

    def _upscale(self, part: UpscalerPart, video: Tensor, canvas: Canvas, progress: Progress) -> Tensor:
        weights, dtype = self._upscaler_bytes(part), self._context.dtype

        def least(shape: ClipShape) -> int:
            latents, height, width = shape.video_latent[2:]
            return weights + upscaling_work_bytes(part.config, latents, (height, width), dtype)

        shape = ClipShape(canvas, frames_in(video.shape[2]))
        self.tally.needs_for(shape, least)
        self.tally.work.append(upscaling_work(part, video.shape[2], canvas_of(video), canvas))
        return blank(*shape.video_latent)

    def _need_for_decoding(self, video: VideoVaePart, shape: ClipShape) -> None:
        weights, dtype = self._half_bytes(video, "encoder"), video.decoder_dtype(self._context.device)

        def least(shape: ClipShape) -> int:
            return weights + latent_decode_bytes(
                video.config.decoder, torch.Size(shape.video_latent), dtype, dtype
            )

        self.tally.needs_for(shape, least)

    def _measure(self, dit: DiTPart) -> ModelMemory:
        dtype = self._context.dtype
        sizes = layer_bytes(dit.build(dtype), dit.weights)
        total = sum(sizes.values())
        resident, whole = (
            total - sum(sizes[name] for name in streamed_layers(dit, dtype, budget)) for budget in (0, total)
        )
        passing = passing_bytes(dit, self._context.device, dtype)
        return ModelMemory(whole, resident, passing, _widest_rank(self._components.loras(dit)))


def _branch_weights(loras: LoraStack) -> int:
    """Counts the weights that plain LoRAs apply to every row, beside the blocks' own."""
    count = 0
    for lora in loras.loras:
        for layer in lora.direct if lora.applied else ():
            if layer.startswith("blocks.") and "adaln" not in layer:
                modules = [module for module in lora.file.layers[layer] if module.form is Form.LORA]
                count += sum(module.rank * sum(module.shape) for module in modules)
    return count


def _widest_rank(loras: LoraStack) -> int:
    """Adds up each LoRA's largest rank, which Q, K and V together have."""
    total = 0
    for lora in loras.loras:
        total += max(sum(module.rank for module in modules) for modules in lora.file.layers.values())
    return total
