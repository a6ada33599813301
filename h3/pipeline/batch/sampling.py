"""Runs a batch's longest stage, which samples its clips: one after another, or dealt out to several devices."""

import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ...base.reporting import Event, H3Error, Reporter
from ...distributed.crew import ChildEnded, Crew
from ...media.film import Film, Segment
from ..context import Context
from ..forecast.rehearsal import blank_latents
from ..parallel import crew_of, job_message, lending_device, read_sampled
from ..render import with_previews
from ..sample.denoiser import Job, Sampled
from ..sample.passes import recorded
from ..sampling import sample_here
from .encoding import Encodings
from .identities import model_identity
from .items import Batch, Item
from .record import KeptClip

_MOST_LOSSES = 2  # of a clip, or of a rank with no clip made between: then it is the one at fault


class Sampling:
    """The stage of a batch that samples the clips which have no stored latents. A film's go in order."""

    def __init__(self, batch: Batch, items: Sequence[Item], encodings: Encodings) -> None:
        self._batch, self._ledger, self._items, self._encodings = batch, batch.ledger, items, encodings
        self.new: dict[Item, KeptClip] = {}
        self._before: dict[Item, Item] = {}  # the clip that each continuation goes on from
        # The old clip whose end each keeps, and for how many frames.
        self._held: dict[Item, tuple[KeptClip, int]] = {}
        end = ""
        for index, item in enumerate(items):
            if item.seams.head:
                self._before[item] = items[index - 1]
            following = items[index + 1] if index + 1 < len(items) else None
            end = self._plan(item, end if item.seams.head else "", following).end

    @property
    def chains(self) -> int:
        """How many of the new clips wait for no other, and so could be sampled at the same time."""
        return sum(self._before.get(item) not in self.new for item in self.new)

    def blank_job(self, item: Item, job: Job) -> Job:
        """Joins a clip's job to its neighbours as sampling will, but with blank latents, for a dry run."""
        if item in self._held:
            return replace(job, masks=replace(item.seams, tail=self._held[item][1]).holding_ends(item.shape))
        if item in self._before:
            return item.seams.continuing(job, blank_latents(self._before[item].shape))
        return job

    def run(self, previews: bool) -> None:
        batch, components = self._batch, self._batch.components
        waiting = [item for item in self.new if item.error is None]
        if not batch.target.is_film:
            waiting.sort(key=lambda item: item.order)
        with components.working(Reporter(batch.tell, batch.reporter.cancel)) as context:
            if previews:
                with context.releasing_memory("Encoding"):
                    context = with_previews(context, components.video_vae(batch.target.has_pictures))
            if components.options.devices > 1:
                crew = crew_of(components, joined=False)
                with lending_device(crew, components, context):
                    self._deal(crew, context, waiting)
                return
            with components.keeping_networks():
                for item in waiting:
                    batch.announce("Sampling", item, waiting)
                    with batch.working_on(item) as own:
                        own = replace(own, preview_colours=context.preview_colours)
                        self._keep(item, sample_here(components, own, self._job(item)))

    def _deal(self, crew: Crew, context: Context, items: Sequence[Item]) -> None:
        """Shares out a batch's clips among worker processes: an idle one gets the next that waits for no other.

        A lost worker's clip is given out again.
        """
        batch, waiting, unfinished = self._batch, list(items), set(items)
        idle, busy, losses = list(range(crew.count)), dict[int, Item](), Counter[Item | int]()
        while busy or (waiting and idle):
            item = next((item for item in waiting if self._before.get(item) not in unfinished), None)
            if item is not None and idle:
                waiting.remove(item)
                batch.announce("Sampling", item, items)
                with batch.surviving(item):
                    crew.send(idle[0], job_message(batch.components, context, self._job(item)))
                    busy[idle.pop(0)] = item
                if item.error:
                    unfinished.remove(item)
                continue
            rank, heard = crew.receive(context.stop_if_cancelled)
            if rank not in busy:  # an idle rank that has ended is started again with its next clip
                continue
            reporter = batch.reporter_of(busy[rank])
            if isinstance(heard, Event):
                reporter(heard)
                continue
            item = busy.pop(rank)
            if isinstance(heard, ChildEnded):
                losses[item] += 1
                losses[rank] += losses[item] == 1  # a clip that is lost again is more likely at fault itself
                if losses[rank] < _MOST_LOSSES:
                    idle.append(rank)
                if losses[item] < _MOST_LOSSES:
                    reporter.note(f"Rank {rank} was lost while it sampled this clip, which is dealt out again.")
                    waiting.insert(0, item)
                    continue
            else:
                losses[rank] = 0
                idle.insert(0, rank)  # it has the model loaded, which matters if only one clip is ever ready
            unfinished.remove(item)
            with batch.surviving(item):
                if isinstance(heard, H3Error):
                    raise heard
                self._keep(item, read_sampled(heard))
        for item in waiting:
            batch.fail(item, "every rank was lost twice in a row, so none was left to sample it.")

    def _job(self, item: Item) -> Job:
        job, seams, before = self._encodings.job(item), item.seams, None
        dit = self._batch.components.dit(job.has_references, job.is_picture)
        if model_identity(dit, self._batch.components.loras(dit)) != item.model_key:
            raise H3Error("the model or a LoRA changed while the batch ran.")
        if item in self._before:
            if self._before[item].error:
                raise H3Error("it goes on from the clip before, which failed.")
            before = self._ledger.latents_of(self._before[item].latents_key).latents
        if item in self._held:
            old, frames = self._held[item]
            seams, note = replace(seams, tail=frames), self._batch.reporter_of(item).note
            note(f"Its last {frames} frames stay as they were, since the next clip goes on from them.")
            given = seams.redone(self._ledger.latents_of(old.key).latents, job.given, before)
            return replace(job, given=given, masks=seams.holding_ends(item.shape))
        return job if before is None else seams.continuing(job, before)

    def _keep(self, item: Item, sampled: Sampled) -> None:
        latents, settings = recorded(sampled, item.prompt, item.sampler, item.record)
        self._ledger.keep(self.new[item], Film((Segment(latents),), settings=settings))
        item.status = "made"

    def _plan(self, item: Item, after: str, following: Item | None) -> KeptClip:
        kept = self._ledger.kept(item.latents_key)
        if kept is not None and kept.after == after:
            return kept
        clip = KeptClip(item.latents_key, after, secrets.token_hex(8))
        old = None if following is None else self._old_end(item, following)
        if following is not None and old is not None:
            clip = clip._replace(end=old.end)
            self._held[item] = old, following.seams.head + following.seams.unshared
        self.new[item] = clip
        return clip

    def _old_end(self, item: Item, following: Item) -> KeptClip | None:
        """Finds the earlier version of a changed clip, whose ending is kept so the next need not be redone."""
        head, kept = item.seams.head, self._ledger.kept(following.latents_key)
        tail = following.seams.head + following.seams.unshared
        if item.request.last_frame is not None or not 0 < tail < item.shape.frames - head or kept is None:
            return None
        others = {other.latents_key for other in self._items if other is not item}
        spare = (clip for clip in self._ledger.ending_in(kept.after) if clip.key not in others)
        return next((clip for clip in spare if self._ledger.latents_of(clip.key).frames > head), None)
