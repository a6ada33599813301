"""Running `h3` as several gloo ranks on loopback."""

import ctypes
import json
import os
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from .forking import forked

PATIENCE = 300  # seconds, after which a job counts as hung


class Ended(NamedTuple):
    status: int
    out: str
    err: str


def request(model, folder, *flags, output="clip.png"):
    """Later flags win. The tiny DiT runs two blocks in each step."""
    folder.mkdir(exist_ok=True)
    paths = [f"--output={folder / output}", f"--save-latents={folder / 'latents'}"]
    settings = ["--prompt=A kite.", "--width=96", "--height=32", "--frames=5", "--steps=3"]
    return ["generate", f"--model={model}", *paths, f"--state-dir={folder / 'state'}", *settings, *flags]


def require_gloo():
    """Skips a test of several ranks under Wine, where even PyTorch's own all_reduce of two never returns."""
    if sys.platform == "win32" and hasattr(ctypes.cdll.ntdll, "wine_get_version"):
        pytest.skip("under Wine, gloo's ranks cannot send to each other")


def run_ranks(commands, setup=None, machines=1):
    """A rank for each command, as under torchrun, but with nobody to end them. `setup(rank)` runs first."""
    if len(commands) > 1:
        require_gloo()
    with tempfile.TemporaryDirectory() as name:
        folder, count = Path(name), len(commands)
        local = count // machines
        places = [(rank, count, rank % local, local, folder / "meeting") for rank in range(count)]
        processes = [
            forked(_run, info, [str(word) for word in command], setup, folder)
            for info, command in zip(places, commands, strict=True)
        ]
        deadline = time.monotonic() + PATIENCE
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        if hung := [process for process in processes if process.is_alive()]:
            for process in hung:
                process.kill()
            raise AssertionError(f"{len(hung)} ranks hung")
        return [
            Ended(process.exitcode, *((folder / f"{rank}.{stream}").read_text() for stream in (1, 2)))
            for rank, process in enumerate(processes)
        ]


def on_ranks(commands, setup=None, machines=1):
    """The --json result of a job that must succeed, and of which only the first rank may say anything."""
    first, *others = run_ranks([[*command, "--json"] for command in commands], setup, machines)
    assert first.status == 0, first.err
    assert others == [Ended(0, "", "")] * len(others)
    return json.loads(first.out)


def refusal_on_ranks(commands, setup=None):
    """The one message of a job that must be refused."""
    first, *others = run_ranks(commands, setup)
    messages = [line for line in first.err.splitlines() if line.startswith("h3: ")]
    assert (first.status, first.out, len(messages), "Traceback" in first.err) == (2, "", 1, False), first.err
    assert others == [Ended(2, "", "")] * len(others)
    return messages[0]


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _run(info, arguments, setup, folder):
    from comfyui_h3.h3.cli import main
    from comfyui_h3.h3.distributed.rank_info import RankInfo

    for stream in 1, 2:
        os.dup2(os.open(folder / f"{info[0]}.{stream}", os.O_WRONLY | os.O_CREAT), stream)
    RankInfo.under_torchrun = lambda: RankInfo(*info) if info[1] > 1 else None
    if setup is not None:
        setup(info[0])
    sys.exit(main(arguments))


# Ways to set a rank up. Bind all but the last argument with `partial`.


def _at_block(number, act):
    """Counts the DiT's blocks, and not the text refiner's."""
    from comfyui_h3.h3.models.dit.block import Block

    forward, calls = Block.forward, []

    def counted(block, x, chunks, runtime, *more):
        calls.extend([None] * bool(more))
        if more and len(calls) == number:
            act()
        return forward(block, x, chunks, runtime, *more)

    Block.forward = counted


def killed(victim, block, rank):
    if rank == victim:
        _at_block(block, lambda: psutil.Process().kill())


def signalled(number, block, rank):
    """Every rank gets the signal, as from torchrun."""
    _at_block(block, lambda: signal.raise_signal(number))


def killed_while_first_is_busy(rank):
    _at_block(1, lambda: psutil.Process().kill() if rank else time.sleep(10 * PATIENCE))


def killing_in_devices(victim, record, rank):
    """The command with `--devices 2` records a rank's process and the time, and strikes.

    It kills that rank after the first step, and itself while the ranks are starting.
    """
    from comfyui_h3.h3.base.reporting import Console

    def strike():
        (worker,) = (child for child in psutil.Process().children() if rank_of(child) == 1)
        record.write_text(f"{worker.pid} {time.time()}")
        (worker if victim == "follower" else psutil.Process()).kill()

    tempfile.tempdir = str(record.parent)

    def strike_early():
        while len(psutil.Process().children()) < 2:
            time.sleep(0.05)
        time.sleep(1)
        strike()

    if victim == "follower":
        Console.__call__ = lambda console, event: event.text == "Sampling" and event.done == 1 and strike()
    else:
        threading.Thread(target=strike_early, daemon=True).start()


def rank_of(process):
    """The place of a crew's process among those of its machine, or None for any other process."""
    return json.loads(process.environ().get("H3_WORKER", "[0, 0, null]"))[2]


def short_of_memory(victim, blocks, rank):
    import torch

    def fail():
        raise torch.OutOfMemoryError("CUDA out of memory.")

    for block in blocks if rank == victim else ():
        _at_block(block, fail)


def counting_windows(folder, rank):
    from comfyui_h3.h3.models.vae.video import VideoVae

    decode = VideoVae.decode_window

    def counted(vae, *given):
        with (folder / f"windows{rank}").open("a") as file:
            file.write("x")
        return decode(vae, *given)

    VideoVae.decode_window = counted


def keeping_gradients(path, rank):
    """Saves the LoRA's gradient of each update, as the optimiser is about to get it."""
    import safetensors.torch

    from comfyui_h3.h3.training.checkpoint import Learner

    step, kept = Learner.step, {}

    def keeping(learner):
        update = len(kept) // len(learner.weights)
        kept.update({f"{update}.{name}": weight.grad.clone() for name, weight in learner.weights.items()})
        safetensors.torch.save_file(kept, f"{path}{rank}")
        return step(learner)

    Learner.step = keeping


def weighing_blocks(path, rank):
    """Saves the share of each block's first MLP matrix that this rank holds, and the gradients."""
    from comfyui_h3.h3.training.grpo.iteration import Trainer

    add_gradient = Trainer.add_gradient

    def weighing(trainer, *given):
        replayed = add_gradient(trainer, *given)
        weights = [block.mlp.fc1.weight for block in trainer.policy.dit.blocks]
        Path(f"{path}.held{rank}").write_text(json.dumps([w.to_local().numel() / w.numel() for w in weights]))
        return replayed

    Trainer.add_gradient = weighing
    keeping_gradients(path, rank)
