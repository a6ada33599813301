"""Running the command line inside the test's own process, which spares importing torch again."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout

from comfyui_h3.h3.cli import main


def _run(arguments):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        status = main([str(argument) for argument in arguments])
    return status, out.getvalue(), err.getvalue()


def h3(*arguments):
    """The --json result of a command that must succeed."""
    status, out, err = _run([*arguments, "--json"])
    assert status == 0, err
    return json.loads(out)


def refusal(*arguments):
    """The one message of a command that must be refused."""
    status, out, err = _run(arguments)
    messages = [line for line in err.splitlines() if line.startswith("h3: ")]
    assert (status, out, len(messages)) == (2, "", 1), err
    return messages[0]
