"""`H3Pipeline`: the Python API, and the one place where a render outside ComfyUI happens."""

import weakref
from collections.abc import Sequence
from typing import Any

from ..base.arguments import number, whole
from ..base.console import Console
from ..base.errors import H3Error
from ..base.files import AnyPath, user_path
from ..base.progress import Callback, Reporter
from ..diffusion.sampler_settings import SamplerSettings, render_settings
from ..diffusion.schedule import DEFAULT_SPACING
from ..diffusion.solvers import DEFAULT_SOLVER
from ..media.in_memory import MediaInput
from ..request.edit import EditRequest
from ..request.extension import DEFAULT_OVERLAP
from ..request.prompt_structure import review_request
from ..request.reading import choose_prompt, read_edit, read_shot
from ..weights.kinds import QkvOrder
from ..weights.partition import check_partition
from ..weights.parts import check_fit
from .clip import Clip, read_previous, read_source
from .components import Components
from .denoiser import Job
from .distilled import usual_sampling
from .encode_stage import encode_clip, encode_text
from .latent_file import load_film
from .local_engine import plan, sample
from .model_options import ModelOptions
from .parallel_render import send_job
from .passes import Passes
from .speed import AUTO, EXACT, Speed
from .store import state_folder


class H3Pipeline:
    """Makes clips with MiniMax H3. Get one from `from_pretrained`.

    A mistake in any value or file raises `H3Error`, whose message says what to do.
    """

    def __init__(self, components: Components) -> None:
        self._components = components
        weakref.finalize(self, components.unload).atexit = False  # its clips would keep the networks alive

    @classmethod
    def from_pretrained(
        cls,
        model: AnyPath,
        *,
        dit: AnyPath | None = None,
        text_encoder: AnyPath | None = None,
        video_vae: AnyPath | None = None,
        audio_vae: AnyPath | None = None,
        tokenizer: AnyPath | None = None,
        embeddings: AnyPath | Sequence[AnyPath] | None = None,
        qkv_order: QkvOrder | None = None,
        loras: Sequence[AnyPath | tuple[AnyPath, float]] = (),
        lora_time_embedding: AnyPath | None = None,
        lora_skip_adaln: bool = False,
        device: object = None,
        dtype: object = None,
        weight_memory: float | None = None,
        weight_ram: float | None = None,
        keep_models: bool = True,
        state_dir: AnyPath | None = None,
        resume: bool = True,
    ) -> "H3Pipeline":
        """Points a pipeline at its weights, which are read when they are first needed. Downloads nothing.

        Args:
            model: a checkpoint folder, or ComfyUI's `models` folder.
            dit, text_encoder, video_vae, audio_vae: one part's file, by its path or its name in ComfyUI.
            tokenizer: a folder, in place of the checkpoint's tokenizer or ComfyUI's.
            embeddings: the folder for `embedding:name` in prompts. The default is `embeddings` in `model`.
            qkv_order: "stacked" or "per-head", for a conversion that otherwise makes noise.
            loras: each a path or a name in ComfyUI's `loras` folder, alone or as `(name, strength)`.
            lora_time_embedding: lets a pruned model take a LoRA's AdaLN keys.
            lora_skip_adaln: leaves out the AdaLN keys that the model cannot take.
            device: a `torch.device` or its name. The default is `H3_DEVICE`, else the best there is.
            dtype: bfloat16 or float32, as a `torch.dtype` or its name. The default suits the device.
            weight_memory, weight_ram: the most GB of the DiT on the device, and in RAM beside it.
            keep_models: keeps loaded networks between calls, as far as memory allows.
            state_dir: where steps and encoded prompts are saved. The default is your cache folder.
            resume: False saves nothing there, and uses nothing that was saved.
        """
        options = ModelOptions(
            model,
            dit=dit,
            text_encoder=text_encoder,
            video_vae=video_vae,
            audio_vae=audio_vae,
            tokenizer=tokenizer,
            embeddings=embeddings,
            qkv_order=qkv_order,
            loras=loras,
            lora_time_embedding=lora_time_embedding,
            lora_skip_adaln=lora_skip_adaln,
            device=None if device is None else str(device),
            dtype=None if dtype is None else str(dtype).removeprefix("torch."),
            weight_memory=weight_memory,
            weight_ram=weight_ram,
        )
        state = state_folder(state_dir).absolute() if resume else None
        return cls(Components(options.anchored(), state, keep_models))

    def generate(
        self,
        prompt: str | None = None,
        *,
        prompt_file: AnyPath | None = None,
        width: int = 0,
        height: int = 0,
        aspect_ratio: str = "16:9",
        megapixels: float = 0,
        num_frames: int | None = None,
        seconds: float | None = None,
        allow_untrained_length: bool = False,
        first_frame: MediaInput = None,
        last_frame: MediaInput = None,
        fit: str = "auto",
        references: Sequence[MediaInput] = (),
        reference_size: str = "match",
        guides: Sequence[tuple[MediaInput, int]] = (),
        soundtrack: MediaInput = None,
        previous: Clip | MediaInput = None,
        overlap: int = DEFAULT_OVERLAP,
        new_part_only: bool = False,
        steps: int | None = None,
        seed: int = 0,
        solver: str = DEFAULT_SOLVER,
        spacing: str = DEFAULT_SPACING,
        attention: str = EXACT,
        lora_mode: str = AUTO,
        low_memory: bool = False,
        allow_hybrid: bool = False,
        callback: Callback | None = None,
        _edit: EditRequest | None = None,
        _denoise: float = 1.0,
    ) -> Clip:
        """Samples a clip with sound. Its frames are decoded when the `Clip` is saved or read.

        Media are paths, PIL images, arrays or tensors. A video is `(frames, fps)`, or frames alone at
        24 fps, and a sound is `(samples, rate)`.

        Args:
            prompt, prompt_file: what is seen and heard, as text or in a file.
            width, height: multiples of 32. A side of 0 follows the keyframe, else `aspect_ratio`.
            megapixels: the area where neither side is given. 0 is H3's own 768p.
            num_frames, seconds: 17k+5 frames, or a time to round up. The default is 124, or the soundtrack's.
            allow_untrained_length: allows lengths outside 107 to 362 frames.
            first_frame, last_frame: pictures for the clip to start and end on.
            fit: "auto", "stretch", "crop" or "pad", for keyframes and guides of another shape.
            references: pictures, videos and sounds for the prompt to name. `Trim` skips the start of one.
            reference_size: "match" (at most the clip's area), "max" or "official".
            guides: each `(media, frame)`, anchored at that frame. -1 is the last.
            soundtrack: your own sound, which the picture is made against.
            previous, overlap, new_part_only: see `extend`.
            steps: model forwards. The default is a turbo LoRA's or FastH3's own number, else 20.
            seed: the same seed gives the same clip here, on the command line and on the canvas.
            solver, spacing: "euler" or "adams", and where the steps fall: "model" or "cosine".
            attention: "exact", or the faster and approximate "int8" or "sparse". On FastH3, "exact" is the
                sparse attention that it was trained for, and "dense" turns that off.
            lora_mode: "exact", "merged" into int8 weights, or "auto", which merges unless attention is exact.
            low_memory: slower, in the least memory. It switches itself on when memory runs out.
            allow_hybrid: allows FL2VA weights with references, or Ref2VA without.
            callback: gets each `Event`, and stops the work by raising. The default prints them to stderr.
        """
        components, reporter = self._components, _reporter(callback)
        with components.working(reporter, low_memory) as context:
            # 1. Read the request, and conform its media.
            prompt, speed = choose_prompt(prompt, prompt_file, context.note), Speed(attention, lora_mode)
            shot = read_shot(
                width=width,
                height=height,
                aspect_ratio=aspect_ratio,
                megapixels=megapixels,
                frames=num_frames,
                seconds=seconds,
                allow_untrained_length=allow_untrained_length,
                first_frame=first_frame,
                last_frame=last_frame,
                fit=fit,
                references=references,
                reference_size=reference_size,
                guides=guides,
                soundtrack=soundtrack,
                previous=None if previous is None else read_previous(previous, overlap, not new_part_only),
                edit=_edit,
            )
            for line in shot.report() + review_request(prompt, shot):
                context.note(line)

            # 2. Check the files from their headers, so that a mistake costs no wait.
            dit = components.dit(has_references=bool(shot.references))
            doubts = check_partition(dit.partition, bool(shot.references), allow_hybrid)
            loras, vaes = components.loras(dit), (components.video_vae(), components.audio_vae())
            check_fit(dit, text_encoder := components.text_encoder())
            if shot.encodes_pictures:
                vaes[0].config.check_encoder()
            for line in *doubts, *loras.notes(), *loras.partition_notes(dit.partition):
                context.note(line)
            usual_steps, shifts = usual_sampling(dit, loras)
            steps = usual_steps if steps is None else whole("steps", steps)
            sampler = SamplerSettings(steps, whole("seed", seed), shifts, solver, spacing, _denoise)

            # 3. Encode the prompt with Qwen, and the media with the VAEs.
            with context.releasing_memory("Encoding"):
                text = encode_text(context, text_encoder, prompt, shot)
                conditions, film = encode_clip(context, *vaes, shot)

            # 4. Denoise picture and sound together: in one pass, or in one for each window of an edit.
            passes = Passes(
                film, shot.edit, Job(sampler, text, conditions, film.latents, film.masks), context.log
            )
            for job in passes:
                send_job(context.ranks, job, passes.is_last)
                fast_paths = plan(context, dit, job, loras, speed)
                passes.finish(sample(context, dit, job, loras, fast_paths))

        # 5. The clip decodes itself, a window at a time.
        names = [[lora.choice.path.name, lora.choice.strength] for lora in loras.loras]
        settings = render_settings(prompt, sampler, dit.weights.path, names, fast_paths.settings)
        return Clip(passes.film(settings), components, reporter)

    def extend(self, previous: Clip | MediaInput, prompt: str | None = None, **keywords: Any) -> Clip:
        """Continues a `Clip`, a latents file or a video, and gives the whole film.

        Takes `generate`'s keywords. The new clip starts by repeating the last `overlap` frames (17k+5), and
        `new_part_only` leaves what came before out of the result.
        """
        if previous is None:
            raise H3Error("There is nothing to extend. Give a clip, a latents file or a video.")
        return self.generate(prompt, previous=previous, **keywords)

    def edit(
        self,
        source: Clip | MediaInput,
        prompt: str | None = None,
        *,
        start: float | None = None,
        end: float | None = None,
        outside: bool = False,
        mask: MediaInput = None,
        keep: str | None = None,
        loop: bool = False,
        denoise: float = 1.0,
        **keywords: Any,
    ) -> Clip:
        """Makes a part of a `Clip`, a latents file or a video again, and gives the whole.

        Takes `generate`'s keywords. Its size and length are those that are sampled at a time, and a guide's
        frame counts in the source, at 24 fps.

        Args:
            start, end: the range, in seconds. The default is the whole source.
            outside: keeps the range, and edits what lies around it.
            mask: white or 1 where the edit is, as one picture or one for each frame. The sound is then kept.
            keep: "picture" or "sound", the stream to leave as it is.
            loop: retakes across the join of end and start, from `start` round to `end`.
            denoise: the strength. 1 makes the part anew, and 0.1 to 0.3 restyles it.
        """
        request = read_edit(read_source(source), start, end, mask, keep, outside, loop)
        return self.generate(prompt, _edit=request, _denoise=number("denoise", denoise), **keywords)

    def load(self, path: AnyPath, *, callback: Callback | None = None) -> Clip:
        """Opens a file from `Clip.save_latents`, to decode, extend or edit it."""
        return Clip(load_film(user_path(path)), self._components, _reporter(callback))

    def cancel(self) -> None:
        """From any thread: the call that is under way raises `Cancelled`. Repeat that call to go on."""
        self._components.cancelled.set()

    def unload(self) -> None:
        """Gives back the memory of the loaded networks. The next call loads them again."""
        self._components.unload()


def _reporter(callback: object) -> Reporter:
    if callback is None or callable(callback):
        return Reporter(Console() if callback is None else callback)
    raise H3Error(f"The callback is {callback!r}. Give a function that takes an Event.")
