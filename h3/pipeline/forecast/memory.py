"""The memory that sampling a job needs, for the forecasts of the pipeline and of the canvas alike."""

from dataclasses import dataclass

from ...diffusion.geometry import ClipShape
from ...diffusion.schedule import DENSE, EXACT
from ...models.working_memory import least_sampling_bytes, lora_bytes, sampling_bytes
from .estimate import Tally
from .work import Steps

_STOCK_FACTOR = 3  # ComfyUI's own network works in this many times our memory


@dataclass(frozen=True)
class ModelMemory:
    """The bytes that a DiT's weights take on its device."""

    whole: int  # all that a step uses
    resident: int = 0  # those that cannot be streamed
    passing: int = 0  # those on their way, and cast for use
    lora_rank: int = 0  # the LoRAs' largest ranks, added up

    def add_to(self, tally: Tally, steps: Steps) -> None:
        """Adds a job's need to a tally, with how it would change for another size of clip."""
        config, job, size = steps.config, steps.job, steps.setup.dtype.itemsize
        shape, factor = job.given.clip_shape(), 1 if steps.setup.is_ours else _STOCK_FACTOR
        other_rows = job.rows - shape.rows
        next_block = (self.whole - self.resident) // config.depth  # which is fetched ahead
        is_approximate = steps.paths.attention not in (EXACT, DENSE)
        rank, devices = 0 if steps.paths.merges_loras else self.lora_rank, steps.devices

        def rows_of(shape: ClipShape) -> int:
            return -(-(shape.rows + other_rows) // devices)

        def least(shape: ClipShape) -> int:
            rows = rows_of(shape)
            attention = factor * least_sampling_bytes(config, rows, size, is_approximate) + next_block
            mlp = rows * config.block.width * size + self.passing
            return self.resident + max(attention, mlp) + lora_bytes(config, rows, size, rank)

        working = factor * sampling_bytes(config, rows_of(shape), size, len(job.text.tags))
        tally.needs_for(shape, least, self.whole + self.passing + working)
        tally.rows = max(tally.rows, job.rows)
