"""The `h3` command. Scripts depend on its flags: only ever add."""

import json
import sys
from collections.abc import Sequence

from ..errors import H3Error
from .console import INTERRUPTED, USER_ERROR, Console
from .parser import build_parser
from .ranks import leave_refusal_to_first


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = list(sys.argv[1:] if argv is None else argv)
        options = build_parser().parse_args(arguments)
        options.arguments = arguments
        with Console() as console:
            result = options.run(options, console)
    except H3Error as error:
        leave_refusal_to_first()
        print(f"h3: {error}", file=sys.stderr)
        return USER_ERROR
    except KeyboardInterrupt:
        print("h3: interrupted.", file=sys.stderr)
        return INTERRUPTED
    if options.json:
        print(json.dumps(result | {"notes": console.notes}))
    return 0
