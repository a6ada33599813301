"""`H3Pipeline`: the Python API, and the one place where a render outside ComfyUI happens."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from ..base.arguments import number
from ..base.errors import H3Error
from ..base.files import AnyPath, user_path
from ..base.progress import Callback, Console, Reporter
from ..diffusion.schedule import DEFAULT_SPACING
from ..diffusion.solvers import DEFAULT_SOLVER
from ..media.film import Film
from ..media.film_clips import index_of
from ..media.in_memory import MediaInput
from ..request import refinement
from ..request.edit import EditScope
from ..request.extension import DEFAULT_OVERLAP
from ..request.prompt_structure import review_request
from ..request.reading import choose_prompt, read_edit, read_film_media, read_shot
from ..request.redo import Redo
from ..request.shot_list import Shots
from ..weights.kinds import QkvOrder
from .batch.items import BatchClip
from .batch.run import run_batch
from .clip import Clip
from .components import Components
from .context import Context
from .deliver.latent_file import load_film
from .model_options import ModelOptions
from .refine_stage import refine_film
from .render import Render, Sampling, check_render, make
from .sources import read_film, read_previous, read_source
from .speed import AUTO, EXACT, Speed
from .store import state_folder


class H3Pipeline:
    """Makes clips with MiniMax H3. Get one from `from_pretrained`.

    A mistake in any value or file raises `H3Error`, whose message says what to do.
    """

    def __init__(self, components: Components) -> None:
        self._components = components
        weakref.finalize(self, components.unload_soon).atexit = False  # its clips would keep the networks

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
            weight_memory, weight_ram: the most GB of the DiT on the device, and of weights in RAM beside it.
            keep_models: keeps the networks and the text encoder's weights between calls, as memory allows.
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
        return cls(Components(options.anchored(), state, keep_models, keep_text_encoder=True))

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
        cut: bool = False,
        steps: int | None = None,
        seed: int = 0,
        solver: str = DEFAULT_SOLVER,
        spacing: str = DEFAULT_SPACING,
        attention: str = EXACT,
        lora_mode: str = AUTO,
        low_memory: bool = False,
        allow_hybrid: bool = False,
        callback: Callback | None = None,
        _edit: EditScope | None = None,
        _redo: Redo | None = None,
        _denoise: float = 1.0,
        _inputs: object = (),
        _make: Callable[[Context, Render], Film] = make,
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
            previous, overlap, new_part_only, cut: see `extend`.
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
                previous=None if previous is None else read_previous(previous, overlap, not new_part_only, cut),
                edit=_edit,
                redo=_redo,
            )
            for line in shot.report() + review_request(prompt, shot):
                context.note(line)

            # 2. Check the files from their headers, so that a mistake costs no wait.
            sampling = Sampling(steps, seed, solver, spacing, _denoise)
            render = check_render(components, context, prompt, shot, speed, sampling, allow_hybrid)

            # 3 and 4. Encode the prompt and the media, then denoise picture and sound together.
            film = _make(context, render)

        # 5. The clip decodes itself, a window at a time.
        inputs = prompt_file, first_frame, last_frame, references, guides, soundtrack, previous, _inputs
        return Clip(film, components, reporter, inputs)

    def extend(self, previous: Clip | MediaInput, prompt: str | None = None, **keywords: Any) -> Clip:
        """Continues a `Clip`, a latents file or a video, and gives the whole film.

        Takes `generate`'s keywords. The new clip starts by repeating the last `overlap` frames (17k+5).
        With `cut` it is a new shot, which shares only the film's canvas and soundtrack. `new_part_only`
        leaves what came before out of the result.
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
        denoise = number("denoise", denoise)
        return self.generate(prompt, _edit=request, _denoise=denoise, _inputs=(source, mask), **keywords)

    def redo(
        self,
        film: Clip | AnyPath,
        clip: int,
        prompt: str | None = None,
        *,
        denoise: float = 1.0,
        **keywords: Any,
    ) -> Clip:
        """Samples one clip of a `Clip` or a latents file again, and gives the whole film.

        Takes `generate`'s keywords. Clips count from 1, as in `Clip.clips`. The prompt and the length default
        to the clip's own, and its references must be given again. Where it joins a neighbour by a
        continuation, that end is held. A `denoise` below 1 varies the clip, and does not make it anew.
        """
        source = read_film(film, "redo")
        redo = Redo(source, index_of(source, clip))
        if prompt is None and keywords.get("prompt_file") is None:
            prompt = source.prompt_of(redo.index)
        return self.generate(prompt, _redo=redo, _denoise=number("denoise", denoise), _inputs=film, **keywords)

    def refine(
        self,
        film: Clip | AnyPath,
        prompt: str | None = None,
        *,
        prompt_file: AnyPath | None = None,
        scale: float = refinement.DEFAULT_SCALE,
        denoise: float = refinement.DEFAULT_DENOISE,
        first_frame: MediaInput = None,
        last_frame: MediaInput = None,
        fit: str = "auto",
        references: Sequence[MediaInput] = (),
        reference_size: str = "match",
        guides: Sequence[tuple[MediaInput, int]] = (),
        steps: int | None = None,
        seed: int = 0,
        solver: str = DEFAULT_SOLVER,
        spacing: str = DEFAULT_SPACING,
        attention: str = EXACT,
        lora_mode: str = AUTO,
        low_memory: bool = False,
        allow_hybrid: bool = False,
        callback: Callback | None = None,
    ) -> Clip:
        """Enlarges a `Clip` or a latents file, and samples each clip again for detail. The sound stays.

        Each clip has the prompt that made it, unless one is given for all. A film does not keep its media, so
        give them again as to `generate`: references serve every clip, and frames count in the whole film.

        Args:
            scale: how much longer each side becomes, from 1 to 4.
            denoise: how much of the schedule is sampled again.
        """
        components, reporter = self._components, _reporter(callback)
        with components.working(reporter, low_memory) as context:
            refinement.check_refinable(source := read_film(film, "refine"))
            refinement.check_strength(denoise := number("denoise", denoise))
            canvas = refinement.scaled_canvas(source.canvas, number("scale", scale), context.note)
            media = read_film_media(
                source.latents.clip_shape(),
                first_frame=first_frame,
                last_frame=last_frame,
                fit=fit,
                references=references,
                reference_size=reference_size,
                guides=guides,
            )
            if prompt is not None or prompt_file is not None:
                prompt = choose_prompt(prompt, prompt_file, context.note)
            clips = refinement.plan_refinement(source, media, canvas, prompt, context.note)
            speed, sampling = Speed(attention, lora_mode), Sampling(steps, seed, solver, spacing, denoise)
            render = check_render(components, context, *clips[-1], speed, sampling, allow_hybrid)
            refined = refine_film(context, render, source, clips)
        return Clip(
            refined, components, reporter, (film, prompt_file, first_frame, last_frame, references, guides)
        )

    def batch(
        self,
        shots: Shots,
        output: AnyPath,
        *,
        seeds: Sequence[int] | str | None = None,
        format: str | None = None,
        save_latents: AnyPath | None = None,
        callback: Callback | None = None,
        **keywords: Any,
    ) -> list[BatchClip]:
        """Makes a list of shots into a folder of clips, or one film. Called again, it makes what changed.

        Takes the keywords of `generate` and `Clip.save`, for the rows that do not give their own. Faults in the
        list raise one `H3Error` before anything is made. A row that fails later has an `error` in the result.

        Args:
            shots: a .txt, .csv or .jsonl, or a list of prompts or of dicts with a row's columns.
            output: a folder, or a film such as film.mp4, whose clips follow cuts unless given an `overlap`.
            seeds: makes each row once for each, with a contact sheet.
            format: the extension of the clips in a folder. The default is mp4.
            save_latents: a file for the film's latents, or a folder for those of the clips.
        """
        keywords |= {"seeds": seeds, "format": format, "save_latents": save_latents}
        return run_batch(self.generate, self._components, _reporter(callback), shots, output, keywords)

    def load(self, path: AnyPath, *, callback: Callback | None = None) -> Clip:
        """Opens a latents file from `Clip.save_latents` as a `Clip`, to decode it or to work on it."""
        return Clip(load_film(user_path(path)), self._components, _reporter(callback))

    def cancel(self) -> None:
        """Stops the call under way, from any thread. That call raises `Cancelled`; repeat it to go on."""
        self._components.cancelled.set()

    def unload(self) -> None:
        """Gives back the memory of the loaded networks. The next call loads them again."""
        self._components.unload()


def _reporter(callback: object) -> Reporter:
    if callback is None or callable(callback):
        return Reporter(Console() if callback is None else callback)
    raise H3Error(f"The callback is {callback!r}. Give a function that takes an Event.")
