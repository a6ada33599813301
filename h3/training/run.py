"""A whole training run: begun or resumed, and saved after every iteration."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

from ..base.errors import H3Error
from ..base.identity import digest, path_identity
from ..base.memory import is_out_of_memory
from ..base.progress import Progress
from ..base.splitting import split_evenly
from ..diffusion.sampler_settings import SamplerSettings
from ..distributed.agreement import check_alike
from ..distributed.ranks import Ranks
from ..pipeline.context import Context
from ..pipeline.store import Store
from .checkpoint import History, Identity, restore_checkpoint, save_checkpoint
from .iteration import Trainer, runs_in_lockstep
from .learner import Learner
from .networks import Networks
from .placement import load_dit
from .plan import Draw, plan_iteration, planned_rows
from .policy import Policy
from .rewards import RewardChoice
from .rows import Row, Size
from .run_folder import RunFolder, as_mp4
from .scoring import Scorer
from .settings import Settings


@dataclass(frozen=True)
class Run:
    """A training run's inputs: all that decides the result."""

    networks: Networks
    rows: Sequence[Row]
    size: Size
    rewards: Sequence[RewardChoice]
    settings: Settings

    def identity(self) -> Identity:
        data = [
            (row.prompt, row.fields, [(kind, path_identity(path), start) for kind, path, start in row.media])
            for row in self.rows
        ]
        files = self.networks.identities() | {"dataset": data}
        if embeddings := self.networks.embeddings(self.rows):
            files["embeddings"] = [path_identity(path) for path in embeddings]
        return {
            **self.settings.decisive(),
            **{name: value for name, value in self.size.items() if name != "allow_untrained_length"},
            "reward": " + ".join(map(str, self.rewards)),
            **{name: {"digest": digest(value)} for name, value in files.items()},
        }

    def check_alike(self, context: Context) -> None:
        """Refuses ranks whose runs differ. Unlike the identity, this ignores where the files lie."""
        rows = [(row.prompt, [(kind, start) for kind, _, start in row.media]) for row in self.rows]
        rewards = [(choice.name, choice.weight) for choice in self.rewards]
        values = {"settings": (self.settings, self.size, rewards, context.dtype), "dataset": rows}
        parts = self.networks.dit, self.networks.text_encoder, *self.networks.vaes
        files = {
            "model files": [path for part in parts for path in part.weights.files.paths],
            "embeddings": self.networks.embeddings(self.rows),
            "media": [path for row in self.rows for _, path, _ in row.media],
        }
        check_alike(context.ranks, values, files)


def train(context: Context, run: Run, folder: RunFolder, allow_changes: bool = False) -> History:
    """Goes on from the folder's checkpoint, if it has one, to `run.settings.iterations`.

    Of several ranks, the first alone reads that checkpoint and writes the results.
    """
    settings, identity, ranks = run.settings, run.identity(), context.ranks
    run.check_alike(context)
    history: History = []

    def publish() -> None:
        for problem in folder.publish(learner.adapter, history, settings.keep_every):
            if len(history) >= settings.iterations:
                raise H3Error(f"{problem} The checkpoint is safe: run the same command again to write it.")
            context.note(f"Warning: {problem} Training goes on.")

    with folder.claimed() if ranks.is_first else nullcontext():
        try:
            learner = Learner(run.networks.dit.build(context.dtype), settings, context.device)
            if ranks.is_first and folder.checkpoint.exists():
                history = restore_checkpoint(folder.checkpoint, learner, identity, allow_changes, context.note)
                publish()
            if history := ranks.gather(history)[0]:
                ranks.copy_from_first(learner.state().values())
            remaining = range(len(history) + 1, settings.iterations + 1)
            if not remaining:
                context.note(f"This run has done {len(history)} iterations already. Ask for more to go on.")
                return history
            if history:
                context.note(f"Resuming after iteration {len(history)} of {settings.iterations}.")

            clips: list[bytes] = []
            trainer = _trainer(context, run, folder, learner, remaining, clips.append)
            progress, warned = context.watch("Training"), set()
            for iteration in remaining:
                draws = plan_iteration(settings, iteration, len(run.rows))
                outcome = trainer.iterate(draws, partial(_advance, progress, remaining, iteration))
                _write_clips(ranks, folder, draws, clips)
                metrics = {"iteration": iteration, **outcome.metrics}
                if ranks.is_first:
                    folder.write_rollouts(iteration, draws, outcome, run.rows, trainer.policy.schedule)
                    save_checkpoint(folder.checkpoint, learner, identity, [*history, metrics])
                history.append(metrics)
                if ranks.is_first:
                    publish()
                for warning in _warnings(metrics, settings):
                    if warning not in warned:
                        warned.add(warning)
                        context.note(f"Warning: in iteration {iteration}, {warning}")
                reward = f"{metrics['reward']:.4g} (sd {metrics['reward_sd']:.2g})"
                context.log(f"Iteration {iteration} of {settings.iterations}: reward {reward}.")
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise H3Error(
                f"Iteration {len(history) + 1} ran out of memory; those before it are saved. Keep fewer "
                "weights on the device (weight_memory, --weight-memory), or "
                "use a smaller canvas, fewer frames or a lower rank."
            ) from None
    return history


def _trainer(
    context: Context,
    run: Run,
    folder: RunFolder,
    learner: Learner,
    remaining: range,
    keep: Callable[[bytes], None],
) -> Trainer:
    networks, settings = run.networks, run.settings
    # The reward models first: a bad one is then refused early, and the DiT takes only what they leave.
    scorer = Scorer(context, networks.vaes, run.rewards, run.rows, lambda clip: keep(as_mp4(clip)))
    needed = [run.rows[row] for row in set(planned_rows(settings, remaining, len(run.rows)))]
    sampler = SamplerSettings(settings.steps, shifts=networks.dit.shifts)
    dit = load_dit(context, networks, needed, run.size, runs_in_lockstep(settings, context.ranks.count))
    policy = Policy(dit, learner.adapter, sampler, context.device, is_alone=context.ranks.count == 1)
    store = Store(folder.encoded, context.note)
    return Trainer(
        policy,
        learner,
        settings,
        lambda row: networks.encode(context, policy, run.rows[row], run.size, store),
        scorer,
        context.ranks,
    )


def _write_clips(ranks: Ranks, folder: RunFolder, draws: Sequence[Draw], own: list[bytes]) -> None:
    """Empties `own`. They travel to the first rank one at a time."""
    for sender, split in enumerate(split_evenly(range(len(draws)), ranks.count)):
        for index in split:
            clip = own.pop(0) if sender == ranks.rank else b""
            arrived = ranks.post([clip] + [b""] * (ranks.count - 1))[sender]
            if ranks.is_first:
                folder.write_clip(draws[index], arrived)


def _advance(progress: Progress, iterations: range, iteration: int, done: int, total: int) -> None:
    progress(iterations.index(iteration) * total + done, len(iterations) * total)


def _warnings(metrics: dict[str, float], settings: Settings) -> list[str]:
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
