"""The stages run end to end without ComfyUI. Each loads its network, uses it and lets it go."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image

from .checkpoints.parts import AudioVaePart, DiTPart, TextEncoderPart, VideoVaePart
from .conditioning import encode_conditions
from .decoding import DecodeWindow, Note, film_frames, film_sound, film_still, to_levels
from .devices import release_memory
from .files import whole_file
from .film import Film
from .geometry import ClipShape
from .latents import Condition, Latents
from .media.mp4 import DEFAULT_CRF, write_mp4
from .models.dit import Text
from .models.runtime import Runtime
from .progress import Progress, unwatched
from .sampling import denoise, draw_noise
from .schedule import Sigmas, sigma_schedule
from .shot import Shot


@dataclass(frozen=True)
class Renderer:
    device: torch.device
    dtype: torch.dtype
    watch: Callable[[str], Progress] = lambda stage: unwatched
    note: Note = lambda line: None

    @torch.no_grad()
    def encode_text(self, part: TextEncoderPart, prompt: str, shot: Shot) -> Text:
        shown = part.presenter.present(prompt, list(shot.keyframes.values()))
        return Text(
            part.encoder.encode(shown, self.device, self.dtype, self.watch("Reading the prompt")), shown.tags
        )

    @torch.no_grad()
    def encode_media(self, part: VideoVaePart, shot: Shot) -> list[Condition]:
        if not shot.keyframes:
            return []
        release_memory(self.device)
        vae = part.load(self.device)
        return encode_conditions(shot, lambda frames: vae.encode(frames, self.device))

    @torch.no_grad()
    def sample(
        self,
        part: DiTPart,
        text: Text,
        conditions: Sequence[Condition],
        shape: ClipShape,
        steps: int,
        seed: int,
    ) -> Latents:
        schedule = sigma_schedule(steps, part.shifts)
        noised, noise = draw_noise(seed, shape, conditions)
        release_memory(self.device)
        dit, runtime = part.load(self.device, self.dtype, self.watch("Loading the model")), Runtime()
        refined = Text(dit.refine_text(text.states.to(self.device, self.dtype), runtime), text.tags)

        def predict(latents: Latents, sigmas: Sigmas) -> Latents:
            return dit(latents, sigmas, refined, noised, runtime)

        progress = self.watch("Sampling")
        progress(0, steps)
        return denoise(predict, noise.to(self.device), schedule, lambda step: progress(step.done, steps)).to(
            "cpu"
        )

    @torch.no_grad()
    def save_video(
        self, film: Film, video_vae: VideoVaePart, audio_vae: AudioVaePart, path: Path, crf: int = DEFAULT_CRF
    ) -> None:
        sound = self._sound(film, audio_vae)
        frames = film_frames(self._window_decoder(video_vae), film, progress=self.watch("Decoding"))
        with whole_file(path) as file:
            write_mp4(file, film.canvas, (to_levels(frame).numpy() for frame in frames), sound.numpy(), crf)

    @torch.no_grad()
    def save_still(self, film: Film, video_vae: VideoVaePart, path: Path) -> None:
        frame = film_still(self._window_decoder(video_vae), film)
        with whole_file(path) as file:
            Image.fromarray(to_levels(frame).numpy()).save(file, "PNG")

    def _sound(self, film: Film, part: AudioVaePart) -> torch.Tensor:
        release_memory(self.device)
        vae = part.load(self.device)
        return film_sound(lambda latent: vae.decode(latent.to(self.device)), film, self.note)

    def _window_decoder(self, part: VideoVaePart) -> DecodeWindow:
        release_memory(self.device)
        vae = part.load(self.device)
        return lambda latent: vae.decode_window(latent.to(self.device))
