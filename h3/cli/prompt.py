"""`h3 prompt`: plain fields in, a structured prompt out."""

import sys
from argparse import ArgumentParser, Namespace

from ..base.files import user_path
from ..base.reporting import Reporter
from ..base.writing import Kind, check_writable, whole_file
from ..distributed.launch import Result
from ..request.prompt_request import PromptRequest
from .flags import add_flags

_PROMPT_FILE = Kind.starting_with(
    "a structured prompt",
    rb"integrated_multi|detailed_descrip|subject_definiti|retention_analys|summary: \[|How the referenc|"
    rb"For the target v",
)


def add_prompt_flags(parser: ArgumentParser) -> None:
    add_flags(parser, PromptRequest)
    parser.add_argument("-o", "--output", type=user_path, metavar="F", help="a text file for --prompt-file")


def prompt(options: Namespace, reporter: Reporter) -> Result:
    """Write a prompt in the structure that H3 was trained on, from plain fields."""
    request = PromptRequest.among(vars(options))
    if options.output is not None:
        check_writable(options.output, _PROMPT_FILE)
    from ..pipeline.prompting import write_prompt

    text = write_prompt(request, reporter.note)
    if options.output is not None:
        with whole_file(options.output, _PROMPT_FILE) as file:
            file.write(f"{text}\n".encode())
        reporter.log(f"Wrote {options.output}.")
    elif not options.json:  # in UTF-8, since a redirected stream on Windows lacks most characters
        sys.stdout.buffer.write(f"{text}\n".encode())
    return {"prompt": text, "output": options.output and str(options.output)}
