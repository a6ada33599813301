"""A run of reward training: it loads the networks and the rewards, and runs and logs each iteration."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ...base.memory import release_memory
from ...base.reporting import Progress
from ...base.splitting import split_evenly
from ...distributed.joining import check_alike
from ...distributed.ranks import Ranks
from ...pipeline.context import Context
from ...pipeline.encode.prompts import encoding_prompts
from ...pipeline.store import LIMIT_BYTES, Store
from ..checkpoint import REWARD_FORMAT, History, Identity, Learner, file_identities
from ..data.prompts import Row, Size, blaming
from ..loop import Method, Work
from ..networks import Extent, Networks, load_policy
from ..plan import RolloutPlan, plan_iteration, shuffled_rows
from ..policy import Prompt
from ..run_folder import RewardFolder, as_mp4
from ..run_state import Metrics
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
        dataset = [(row.prompt, _as_stored(row.fields), list(row.media)) for row in self.rows]
        return {
            **self.settings.decisive(),
            **{name: value for name, value in self.size.items() if name != "allow_untrained_length"},
            "reward": " + ".join(map(str, self.rewards)),
            **file_identities(self.networks.inputs(self.rows) | {"dataset": dataset}),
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

    def media(self, iteration: int) -> list[Path]:
        rows = {plan.row for plan in plan_iteration(self.settings, iteration, len(self.rows))}
        return [source.path for row in rows for source in self.rows[row].media]

    def begin(self, context: Context, folder: RewardFolder, learner: Learner, remaining: range) -> Work:
        networks, settings, ranks = self.networks, self.settings, context.ranks
        clips: list[bytes] = []
        # The reward models first: a bad one is then refused early, and the DiT takes only what they leave.
        scorer = Scorer(
            context, networks.vaes, self.rewards, self.rows, lambda clip: clips.append(as_mp4(clip))
        )
        needed = set(shuffled_rows(settings.seed, remaining, settings.groups, len(self.rows)))
        extent = max((self._extent(self.rows[row]) for row in needed), key=lambda extent: extent.rows)
        uneven = None if runs_in_lockstep(settings, ranks.count) else _UNEVEN
        policy = load_policy(context, networks, learner.adapter, settings.steps, extent, uneven)
        store = Store(folder.encoded, context.note)

        def prompt_of(row: int) -> Prompt:
            return networks.encode(context, policy, self.rows[row], self.size, store)

        trainer = Trainer(policy, learner, settings, prompt_of, scorer, ranks)
        warned: set[str] = set()
        read: set[int] = set()

        def iterate(iteration: int, progress: Progress) -> Metrics:
            nonlocal read
            if not read.issuperset(self._own_rows(ranks, iteration)):
                read = self._read_ahead(context, folder, range(iteration, remaining.stop))
                release_memory(context.device)
            plans = plan_iteration(settings, iteration, len(self.rows))
            outcome = trainer.iterate(plans, progress)
            _write_clips(ranks, folder, plans, clips)
            if ranks.is_first:
                folder.write_rollouts(plans, outcome, self.rows, policy.schedule)
            for warning in _warnings(outcome.metrics, self.settings):
                if warning not in warned:
                    warned.add(warning)
                    context.note(f"Warning: in iteration {iteration}, {warning}")
            return outcome.metrics

        return Work(iterate)

    def summary(self, unsaved: History) -> str:
        return f"reward {unsaved[-1]['reward']:.4g} (sd {unsaved[-1]['reward_sd']:.2g})"

    def results(self, folder: RewardFolder, history: History) -> dict[str, object]:
        return {"rewards": [entry["reward"] for entry in history]}

    def _own_rows(self, ranks: Ranks, iteration: int) -> list[int]:
        plans = plan_iteration(self.settings, iteration, len(self.rows))
        return [plan.row for plan in split_evenly(plans, ranks.count)[ranks.rank]]

    def _read_ahead(self, context: Context, folder: RewardFolder, coming: range) -> set[int]:
        """Encodes upcoming training prompts, as many as the disk cache can hold, and returns their rows."""
        wanted: dict[int, Row] = {}
        for iteration in coming[:_ROWS_AHEAD]:
            if len(wanted) < _ROWS_AHEAD:
                wanted |= {row: self.rows[row] for row in self._own_rows(context.ranks, iteration)}
        context = replace(context, store=Store(folder.encoded, context.note))
        if context.ram_budget is not None:  # which the DiT is using
            context = replace(context, ram_budget=0)
        room = LIMIT_BYTES // 2 // context.ranks.info.local_world_size  # or the store would drop them unused
        part, read = self.networks.text_encoder, set()
        with encoding_prompts(context, part) as queue:
            for number, row in wanted.items():
                with blaming(row.location):
                    shown = part.processor.process(row.prompt, row.shot(self.size).shown())
                room -= len(shown.ids) * part.encoder.width * context.dtype.itemsize
                if room < 0:
                    break
                queue.add(shown, lambda text: None, guard=partial(blaming, row.location))
                read.add(number)
        return read

    def _extent(self, row: Row) -> Extent:
        with blaming(row.location):
            shot = row.shot(self.size)
            text = self.networks.text_encoder.processor.process(row.prompt, shot.shown())
        return Extent(len(text.tags) + shot.shape.rows + sum(item.rows for item in shot.media), shot.shape)


def _write_clips(ranks: Ranks, folder: RewardFolder, plans: Sequence[RolloutPlan], own: list[bytes]) -> None:
    """Sends each rank's rollout videos, one at a time, to the first rank, which writes them. Empties `own`."""
    if ranks.is_first:
        folder.begin_rollouts(plans[0].iteration)
    for sender, split in enumerate(split_evenly(plans, ranks.count)):
        for plan in split:
            clip = own.pop(0) if sender == ranks.rank else b""
            arrived = ranks.post([clip] + [b""] * (ranks.count - 1))[sender]
            if ranks.is_first:
                folder.write_clip(plan, arrived)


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


class _Pairs(dict[str, object]):
    """A JSON object in a dataset's row, kept under this class name so that older checkpoints' hashes match."""


def _as_stored(value: object, kind: type = dict) -> object:
    if isinstance(value, dict):
        return kind((name, _as_stored(item, _Pairs)) for name, item in value.items())
    return [_as_stored(item, _Pairs) for item in value] if isinstance(value, list) else value
