"""A run of fine-tuning: a LoRA that learns from example clips."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from ...base.memory import is_out_of_memory, release_memory
from ...base.reporting import H3Error, Progress
from ...base.splitting import split_evenly
from ...diffusion.latents import Condition, Latents, Masks
from ...diffusion.packing import condition_rows
from ...diffusion.schedule import Sigmas
from ...distributed.joining import check_alike
from ...models.dit.network import Text
from ...pipeline.context import Context
from ..checkpoint import FINETUNING_FORMAT, History, Identity, Learner, file_identities
from ..data.buckets import Bucketed, Limits
from ..grpo.iteration import sample_plainly
from ..grpo.scoring import decode_clips
from ..loop import Method, Work
from ..networks import Extent, Networks, load_policy
from ..plan import derive_seed, shuffled_rows
from ..run_folder import FinetuneFolder
from ..run_state import Metrics
from ..settings import FinetuneSettings
from .example_cache import ExampleCache
from .flow_matching import Draw, Example, Guidance, flow_losses

_HELD_OUT_SHARE = 8  # at most one clip in so many
_HELD_OUT_LEVELS = 4  # at which each is measured, always with the same noise
_UNSHARDED = "fine-tuning's ranks make different numbers of forwards"

Lesson = tuple[Bucketed, Draw]


@dataclass(frozen=True)
class Finetuning(Method[FinetuneFolder]):
    FORMAT = FINETUNING_FORMAT

    networks: Networks
    clips: Sequence[Bucketed]
    limits: Limits
    task: str
    sample_prompts: Sequence[str]
    settings: FinetuneSettings

    @cached_property
    def held_out(self) -> list[Bucketed]:
        count = min(self.settings.held_out, len(self.clips) // _HELD_OUT_SHARE)
        order = np.random.default_rng(derive_seed(self.settings.seed, "held out")).permutation(len(self.clips))
        return [self.clips[index] for index in sorted(order[:count].tolist())]

    @cached_property
    def trained(self) -> list[Bucketed]:
        return [clip for clip in self.clips if not any(clip is other for other in self.held_out)]

    @cached_property
    def samples(self) -> list[Bucketed]:
        """The clips to preview in training: the first clip, with each sample prompt or else its own caption."""
        if not self.settings.sample_every:
            return []
        like = next((clip for clip in self.trained if not clip.is_still), self.trained[0])
        samples = []
        for number, prompt in enumerate(self.sample_prompts or [like.original.row.prompt], start=1):
            row = replace(like.original.row, location=f"Sample prompt {number}", prompt=prompt)
            samples.append(replace(like, original=replace(like.original, row=row)))
        return samples

    def batch(self, iteration: int) -> list[Lesson]:
        seed, size = self.settings.seed, self.settings.batch_size
        rows = shuffled_rows(seed, range(iteration, iteration + 1), size, len(self.trained))
        generator = np.random.default_rng(derive_seed(seed, "noise", iteration))
        return [(self.trained[row], Draw.of(generator, index, size)) for index, row in enumerate(rows)]

    def held_out_lessons(self) -> list[Lesson]:
        return [
            (clip, Draw((level + 0.5) / _HELD_OUT_LEVELS, derive_seed("held out", index, level)))
            for level in range(_HELD_OUT_LEVELS)
            for index, clip in enumerate(self.held_out)
        ]

    def identity(self) -> Identity:
        inputs = self.networks.inputs([clip.original.row for clip in self.clips])
        inputs["dataset"] = [(clip.original.row.prompt, clip.original.sources) for clip in self.clips]
        return self.settings.decisive() | self.limits._asdict() | {"task": self.task} | file_identities(inputs)

    def check_alike(self, context: Context) -> None:
        if context.ranks.count > 1:
            run = {name: was["data"] if isinstance(was, dict) else was for name, was in self.identity().items()}
            values = run | {"settings": (self.settings, self.sample_prompts, context.dtype)}
            check_alike(context.ranks, {name.replace("_", " "): value for name, value in values.items()}, {})

    def media(self, iteration: int) -> list[Path]:
        return [source.path for clip, _ in self.batch(iteration) for source in clip.original.sources]

    def is_unfinished(self, folder: FinetuneFolder, history: History) -> bool:
        done = len(history)
        if self.held_out and self.settings.saves_after(done) and "held_out_loss" not in history[-1]:
            return True
        return self.lacks_samples(folder, done)

    def lacks_samples(self, folder: FinetuneFolder, iteration: int) -> bool:
        """Says whether samples are due after an iteration, and not all written yet."""
        paths = (folder.sample(iteration, number) for number in range(1, len(self.samples) + 1))
        return self.settings.is_due(iteration, self.settings.sample_every) and not all(map(Path.exists, paths))

    def begin(self, context: Context, folder: FinetuneFolder, learner: Learner, remaining: range) -> Work:
        teacher = _Teacher(self, context, folder, learner, remaining)
        return Work(teacher.iterate, teacher.update, teacher.measure, teacher.preview)

    def summary(self, unsaved: History) -> str:
        held_out = f", held out {unsaved[-1]['held_out_loss']:.4g}" if self.held_out else ""
        return f"loss {fmean(row['loss'] for row in unsaved):.4g}{held_out}"

    def results(self, folder: FinetuneFolder, history: History) -> dict[str, object]:
        return {
            "losses": [entry["loss"] for entry in history],
            "held_out_losses": [entry["held_out_loss"] for entry in history if "held_out_loss" in entry],
            "samples": [str(path) for path in folder.samples(len(history))],
        }


class _Teacher:
    """The loaded model and examples of a fine-tuning run, which runs its iterations and makes its samples."""

    def __init__(
        self, run: Finetuning, context: Context, folder: FinetuneFolder, learner: Learner, remaining: range
    ) -> None:
        self._run, self._context, self._folder, self._learner = run, context, folder, learner
        self._shifts = run.networks.dit.shifts
        self._cache = ExampleCache(context, run.networks, folder.encoded)
        settings, everything = run.settings, [*run.clips, *run.samples]
        is_guided = settings.guidance > 1
        self._cache.fill(everything, with_empty_prompt=is_guided)
        self._guidance = Guidance(settings.guidance, self._cache.empty_prompt()) if is_guided else None

        extent = max((_extent(self._cache[clip]) for clip in everything), key=lambda extent: extent.rows)
        levels = []
        # Told the timesteps to come, an unpruned DiT reads its AdaLN weights once for fifty of them.
        if not run.networks.dit.config.is_pruned:
            for iteration in remaining:
                levels += [draw.sigmas(self._shifts) for _, draw in self._own(run.batch(iteration))]
        self._policy = load_policy(
            context, run.networks, learner.adapter, settings.sample_steps, extent, _UNSHARDED, levels
        )

    def iterate(self, iteration: int, progress: Progress) -> Metrics:
        settings, ranks = self._run.settings, self._context.ranks
        own, losses = self._own(self._run.batch(iteration)), []
        for clip, draw in own:
            with torch.enable_grad():
                parts = self._losses(clip, draw)
                (parts[0] / settings.batch_size).backward()
            losses.append(parts.tolist())
            progress(len(losses), len(own))
        metrics = dict(zip(("loss", "loss/picture", "loss/sound"), self._means(losses), strict=True))
        ranks.add_up(self._learner.gradients())
        return metrics

    def update(self) -> Metrics:
        return {"gradient_norm": self._learner.step()}

    @torch.no_grad()
    def measure(self) -> Metrics:
        if not self._run.held_out:
            return {}
        losses = [self._losses(clip, draw).tolist() for clip, draw in self._own(self._run.held_out_lessons())]
        return {"held_out_loss": self._means(losses)[0]}

    def preview(self, iteration: int) -> None:
        if not (self._context.ranks.is_first and self._run.lacks_samples(self._folder, iteration)):
            return
        try:
            self._write_samples(iteration)
        except H3Error as error:  # on Windows, a viewer that has the file open is enough
            self._context.note(f"Warning: {error} Training goes on.")
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._context.note(f"Warning: iteration {iteration}'s samples ran out of memory. Training goes on.")
        release_memory(self._context.device)

    def _losses(self, clip: Bucketed, draw: Draw) -> torch.Tensor:
        """Returns one clip's training losses: the weighted sum, the picture's and the sound's."""
        video, audio = flow_losses(self._velocity, self._cache[clip], draw, self._shifts, self._guidance)
        return torch.stack([video + self._run.settings.sound_weight * audio, video, audio])

    def _velocity(
        self, latents: Latents, sigmas: Sigmas, text: Text, conditions: Sequence[Condition], masks: Masks
    ) -> Latents:
        refined = self._policy.prompt(text, conditions, latents.clip_shape()).text
        return self._policy.velocity(latents.to(self._policy.device), sigmas, refined, conditions)

    def _write_samples(self, iteration: int) -> None:
        finished = []
        for sample in self._run.samples:
            example = self._cache[sample]
            prompt = self._policy.prompt(example.text, example.conditions, sample.shape)
            finished.append(
                (sample.original.row, sample_plainly(self._policy, prompt, self._run.settings.seed))
            )
        self._folder.write_samples(iteration, decode_clips(self._context, self._run.networks.vaes, finished))

    def _own(self, lessons: list[Lesson]) -> list[Lesson]:
        return split_evenly(lessons, self._context.ranks.count)[self._context.ranks.rank]

    def _means(self, own: list[list[float]]) -> list[float]:
        rows = [row for part in self._context.ranks.gather(own) for row in part]
        return [fmean(column) for column in zip(*rows, strict=True)]


def _extent(example: Example) -> Extent:
    shape = example.latents.clip_shape()
    return Extent(len(example.text.tags) + condition_rows(example.conditions) + shape.rows, shape)
