"""A run of reward training: it loads the networks and the rewards, and runs and logs each iteration."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...base.memory import release_memory
from ...base.progress import Progress
from ...base.splitting import split_evenly
from ...diffusion.sampler_settings import SamplerSettings
from ...distributed.agreement import check_alike
from ...distributed.ranks import Ranks
from ...pipeline.context import Context
from ...pipeline.store import LIMIT_BYTES, Store
from ..checkpoint import REWARD_FORMAT, History, Identity, OfPath, file_identities
from ..data.rows import Row, Size, blaming
from ..learner import Learner
from ..loop import Method, Metrics, Work
from ..networks import Networks
from ..placement import Extent, load_dit
from ..plan import RolloutPlan, plan_iteration, planned_rows
from ..policy import Policy
from ..run_folder import RewardFolder, as_mp4
from ..settings import RewardSettings
from .iteration import Trainer, runs_in_lockstep
from .rewards import RewardChoice
from .scoring import Scorer

_UNEVEN = "the groups, their clips or the updates do not divide evenly among them"
_ROWS_AHEAD = 64  # whose prompts share a read of the text encoder


@dataclass(frozen=True)
class RewardTraining(Method[RewardFolder]):
    FORMAT = REWARD_FORMAT

    networks: Networks
    rows: Sequence[Row]
    size: Size
    rewards: Sequence[RewardChoice]
    settings: RewardSettings

    def identity(self) -> Identity:
        def describe(of_path: OfPath) -> dict[str, object]:
            data = [
                (row.prompt, row.fields, [(kind, of_path(path), start) for kind, path, start in row.media])
                for row in self.rows
            ]
            return self.networks.identities(of_path, self.rows) | {"dataset": data}

        return {
            **self.settings.decisive(),
            **{name: value for name, value in self.size.items() if name != "allow_untrained_length"},
            "reward": " + ".join(map(str, self.rewards)),
            **file_identities(describe),
        }

    def check_alike(self, context: Context) -> None:
        rows = [(row.prompt, [(kind, start) for kind, _, start in row.media]) for row in self.rows]
        rewards = [(choice.name, choice.weight) for choice in self.rewards]
        values = {"settings": (self.settings, self.size, rewards, context.dtype), "dataset": rows}
        files = {
            "model files": self.networks.files,
            "embeddings": self.networks.embeddings(self.rows),
            "media": [path for row in self.rows for _, path, _ in row.media],
        }
        check_alike(context.ranks, values, files)

    def begin(self, context: Context, folder: RewardFolder, learner: Learner, remaining: range) -> Work:
        clips: list[bytes] = []
        trainer, warned = self._trainer(context, folder, learner, remaining, clips.append), set()
        read: set[int] = set()

        def iterate(iteration: int, progress: Progress) -> Metrics:
            nonlocal read
            if not read.issuperset(self._own_rows(context.ranks, iteration)):
                read = self._read_ahead(context, folder, range(iteration, remaining.stop))
            draws = plan_iteration(self.settings, iteration, len(self.rows))
            outcome = trainer.iterate(draws, progress)
            _write_clips(context.ranks, folder, draws, clips)
            if context.ranks.is_first:
                folder.write_rollouts(iteration, draws, outcome, self.rows, trainer.policy.schedule)
            for warning in _warnings(outcome.metrics, self.settings):
                if warning not in warned:
                    warned.add(warning)
                    context.note(f"Warning: in iteration {iteration}, {warning}")
            return outcome.metrics

        return Work(iterate)

    def summary(self, unsaved: History) -> str:
        return f"reward {unsaved[-1]['reward']:.4g} (sd {unsaved[-1]['reward_sd']:.2g})"

    def _trainer(
        self,
        context: Context,
        folder: RewardFolder,
        learner: Learner,
        remaining: range,
        keep: Callable[[bytes], None],
    ) -> Trainer:
        networks, settings, ranks = self.networks, self.settings, context.ranks
        # The reward models first: a bad one is then refused early, and the DiT takes only what they leave.
        scorer = Scorer(context, networks.vaes, self.rewards, self.rows, lambda clip: keep(as_mp4(clip)))
        needed = [self.rows[row] for row in set(planned_rows(settings, remaining, len(self.rows)))]
        extent = max(map(self._extent, needed), key=lambda extent: extent.rows)
        uneven = None if runs_in_lockstep(settings, ranks.count) else _UNEVEN
        dit, offload = load_dit(context, networks, extent, uneven)
        sampler = SamplerSettings(settings.steps, shifts=networks.dit.shifts)
        policy = Policy(dit, learner.adapter, sampler, context.device, ranks.count == 1, offload)
        store = Store(folder.encoded, context.note)
        return Trainer(
            policy,
            learner,
            settings,
            lambda row: networks.encode(context, policy, self.rows[row], self.size, store),
            scorer,
            ranks,
        )

    def _own_rows(self, ranks: Ranks, iteration: int) -> list[int]:
        draws = plan_iteration(self.settings, iteration, len(self.rows))
        return [draws[index].row for index in split_evenly(range(len(draws)), ranks.count)[ranks.rank]]

    def _read_ahead(self, context: Context, folder: RewardFolder, coming: range) -> set[int]:
        """Encodes the next prompts that this rank needs, and returns their row numbers."""
        wanted: dict[int, Row] = {}
        for iteration in coming[:_ROWS_AHEAD]:
            if len(wanted) < _ROWS_AHEAD:
                wanted |= {row: self.rows[row] for row in self._own_rows(context.ranks, iteration)}
        store = Store(folder.encoded, context.note)
        room = LIMIT_BYTES // 2 // context.ranks.info.local_world_size  # or the store would drop them unused
        count = self.networks.read_ahead(context, list(wanted.values()), self.size, store, room)
        release_memory(context.device)
        return set(list(wanted)[:count])

    def _extent(self, row: Row) -> Extent:
        with blaming(row.location):
            shot = row.shot(self.size)
            text = self.networks.text_encoder.processor.process(row.prompt, shot.shown())
        return Extent(len(text.tags) + shot.shape.rows + sum(item.rows for item in shot.media), shot.shape)


def _write_clips(ranks: Ranks, folder: RewardFolder, draws: Sequence[RolloutPlan], own: list[bytes]) -> None:
    """Sends each rank's rollout videos, one at a time, to the first rank, which writes them. Empties `own`."""
    for sender, split in enumerate(split_evenly(range(len(draws)), ranks.count)):
        for index in split:
            clip = own.pop(0) if sender == ranks.rank else b""
            arrived = ranks.post([clip] + [b""] * (ranks.count - 1))[sender]
            if ranks.is_first:
                folder.write_clip(draws[index], arrived)


def _warnings(metrics: Metrics, settings: RewardSettings) -> list[str]:
    warnings = []
    if metrics["advantage"] < 1e-6:
        warnings.append(
            "the clips of each group had the same reward, so they taught nothing. Try another reward."
        )
    if metrics["replay_error"] > settings.clip_range:
        warnings.append(
            "this device did not repeat its own steps within the clip range, so some were not learnt from. "
            "Set the clip range above the log's replay_error."
        )
    return warnings
