"""Running `h3` in a process that is killed at a chosen moment."""

import io
from pathlib import Path

import psutil

from .forking import forked


def run_until(moment, arguments, log, setup=None):
    """Gives the exit code. Each moment that passes is named in `log`; at number `moment`, it is killed."""
    process = forked(_run, moment, [str(argument) for argument in arguments], log, setup)
    process.join()
    return process.exitcode


def _run(moment, arguments, log, setup):
    import torch

    from comfyui_h3.h3.cli import main
    from comfyui_h3.h3.models.dit.block import Block
    from comfyui_h3.h3.models.dit.network import DiT
    from comfyui_h3.h3.models.vae.video_decoder import VideoDecoder

    if setup:
        setup()
    passed = []

    def reach(name):
        passed.append(name)
        log.write_text("\n".join(passed))
        if len(passed) - 1 == moment:
            psutil.Process().kill()

    class HalfWritten(io.FileIO):
        def write(self, data):
            half = super().write(data[: len(data) // 2])
            reach("writing the clip" if Path(self.name).parent == log.parent / "out" else "writing a step")
            return half + super().write(data[half:])

    def watch(layer, inputs):
        if isinstance(layer, DiT | Block | VideoDecoder):
            reach(type(layer).__name__)

    open_path, rename = Path.open, Path.replace
    Path.open = lambda path, mode="r", *a, **k: (
        HalfWritten(path, mode) if mode == "xb" else open_path(path, mode, *a, **k)
    )
    Path.replace = lambda path, target: (reach("renaming"), rename(path, target), reach("renamed"))
    torch.nn.modules.module.register_module_forward_pre_hook(watch)
    raise SystemExit(main(arguments))
