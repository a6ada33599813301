"""The commands that need no download: `h3 demo` and `h3 tiny`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..base.files import user_path
from ..base.reporting import Reporter
from ..base.writing import free_name
from ..distributed.launch import Result
from ..pipeline.deliver.outputs import check_outputs
from ..weights.demo import DEMO_MODEL, DEMO_NOTE, FRAMES, HEIGHT, STEPS, WIDTH, WORDS, DemoScene, missing_words
from ..weights.kinds import Layout

_DEMO_CLIP = Path("h3-demo.mp4")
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
    add("-o", "--output", type=user_path, help=f"default: {_DEMO_CLIP}, numbered if that exists")
    add("--write-clips", type=user_path, metavar="DIR", help="instead, write clips to try h3 finetune on")


def demo(options: Namespace, reporter: Reporter) -> Result:
    """Check the install: make a clip with the demo model, a toy that has learned one small world."""
    if options.write_clips:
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
    clip = H3Pipeline.from_pretrained(DEMO_MODEL, resume=False).generate(
        options.prompt,
        width=WIDTH,
        height=HEIGHT,
        num_frames=FRAMES,
        steps=STEPS,
        seed=options.seed,
        callback=reporter,
    )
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
