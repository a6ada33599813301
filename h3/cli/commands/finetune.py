"""Train a LoRA on your own clips and stills. The same command again goes on where it stopped."""

from argparse import ArgumentParser, Namespace

from ...base.progress import Reporter
from ...distributed.launch import Result
from ...training.data.buckets import Limits
from ...training.data.clips import TASKS
from ...training.launch import FinetuneRequest, finetune_lora
from ...training.settings import FinetuneSettings
from ..request import add_shape_flags
from ..training import add_run_flags, read_run


def add_flags(parser: ArgumentParser) -> None:
    data = "a folder with a .txt caption beside each clip or still, or a .jsonl or .csv that lists them"
    add_run_flags(parser, FinetuneSettings, ("FOLDER", data))
    add, usual = parser.add_argument, Limits()
    add("--caption", default="", metavar="TEXT", help="for the clips that have none")
    add(
        "--task",
        choices=list(TASKS),
        default="auto",
        help="keyframes and first-and-last give each clip its own frames as keyframes; auto: as the rows say",
    )
    add(
        "--sample-prompt",
        action="append",
        metavar="TEXT",
        help="for the sample clips; repeatable; default: the first clip's caption",
    )
    add_shape_flags(parser, f"at most {usual.frames}", usual.megapixels)
    parser.set_defaults(frames=usual.frames, aspect_ratio=usual.aspect_ratio)


def run(options: Namespace, reporter: Reporter) -> Result:
    shared, prompts = read_run(options, FinetuneSettings, Limits._fields), options.sample_prompt or []
    return finetune_lora(reporter, FinetuneRequest(**shared, caption=options.caption, sample_prompts=prompts))
