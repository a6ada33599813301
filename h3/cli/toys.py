"""The commands that need no download: `h3 demo` and `h3 tiny`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..base.files import user_path
from ..base.reporting import H3Error, Reporter
from ..base.writing import free_name
from ..distributed.launch import Result
from ..pipeline.deliver.outputs import check_outputs
from ..weights.demo import (
    CANVAS,
    DEMO_MODEL,
    DEMO_NOTE,
    FRAMES,
    LARGE_CANVAS,
    LARGE_SCALE,
    LARGE_STEPS,
    LOW_RES_STEPS,
    STEPS,
    WORDS,
    DemoScene,
    missing_words,
)
from ..weights.kinds import Layout

_DEMO_CLIP = Path("h3-demo.mp4")
_FINISH, _LOW_RES_FIRST, _FULL = "finish", "low-res-first", "full"
_WORDS = "; ".join(f"a {kind} ({', '.join(words)})" for kind, words in WORDS.items())


def add_demo_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--prompt",
        default=DemoScene("red", "ball", "right").prompt(),
        metavar="TEXT",
        help=f"with {_WORDS}; default: %(default)s",
    )
    add("--seed", type=int, default=0, metavar="N", help="decides the object's lane; default %(default)s")
    add(
        "--large",
        choices=(_FINISH, _LOW_RES_FIRST, _FULL),
        help=f"make it at {LARGE_CANVAS}: by refining the small clip, with {LOW_RES_STEPS} of {LARGE_STEPS} "
        "steps at low resolution, or with every step at full size",
    )
    add("-o", "--output", type=user_path, help=f"default: {_DEMO_CLIP}, numbered if that exists")
    add("--write-clips", type=user_path, metavar="DIR", help="instead, write clips to try h3 finetune on")


def demo(options: Namespace, reporter: Reporter) -> Result:
    """Check the install: make a clip with the demo model, a toy that has learned one small world."""
    if options.write_clips:
        if options.large:
            raise H3Error(f"--write-clips writes clips at {CANVAS} only. Remove --large.")
        from ..training.data.demo_clips import CLIPS, WORD, write_novel_clips

        folder = write_novel_clips(options.write_clips)
        reporter.note(
            f"{folder} has {CLIPS} clips of a {WORD}, which the model in {DEMO_MODEL} has never seen."
        )
        return {"clips": str(folder), "model": str(DEMO_MODEL)}

    output = options.output or free_name(_DEMO_CLIP)
    check_outputs(output)
    from ..pipeline.pipeline import H3Pipeline

    reporter.note(f"{DEMO_NOTE} A prompt for it has {_WORDS}.")
    if missing := missing_words(options.prompt):
        reporter.note(
            f"Warning: this prompt needs exactly one {' and one '.join(missing)}, so the clip may be a muddle."
        )
    pipe = H3Pipeline.from_pretrained(DEMO_MODEL, resume=False)
    canvas, steps = (CANVAS, STEPS) if options.large in (None, _FINISH) else (LARGE_CANVAS, LARGE_STEPS)
    clip = pipe.generate(
        options.prompt,
        width=canvas.width,
        height=canvas.height,
        num_frames=FRAMES,
        steps=steps,
        low_res_steps=LOW_RES_STEPS if options.large == _LOW_RES_FIRST else None,
        seed=options.seed,
        callback=reporter,
    )
    if options.large == _FINISH:
        clip = pipe.refine(clip, scale=LARGE_SCALE, seed=options.seed, callback=reporter)
    return clip.save(output) | {"latents": None}


def add_tiny_flags(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=user_path, metavar="DIR")
    parser.add_argument(
        "--layout",
        choices=[layout.value for layout in Layout],
        default=Layout.DIFFUSERS.value,
        help="comfy: DIR is a ComfyUI models folder",
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N")


def tiny(options: Namespace, reporter: Reporter) -> Result:
    """Write a complete checkpoint of tiny random weights."""
    from ..weights.tiny import write_tiny

    write_tiny(options.folder, options.seed, Layout(options.layout))
    reporter.log(f"Wrote a tiny random checkpoint to {options.folder}.")
    return {"output": str(options.folder), "layout": options.layout}
