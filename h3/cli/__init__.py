"""The `h3` command. Scripts depend on its flags: only ever add."""

import json
import sys
from collections.abc import Sequence

from ..errors import H3Error
from .console import Console
from .parser import build_parser

_USER_ERROR = 2
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    try:
        options = build_parser().parse_args(argv)
        with Console() as console:
            result = options.run(options, console)
    except H3Error as error:
        print(f"h3: {error}", file=sys.stderr)
        return _USER_ERROR
    except KeyboardInterrupt:
        print("h3: interrupted.", file=sys.stderr)
        return _INTERRUPTED
    if options.json:
        print(json.dumps(result | {"notes": console.notes}))
    return 0
