"""The `h3` command. Scripts depend on its flags: only ever add."""

import json
import sys
from collections.abc import Sequence

from ..errors import H3Error
from .console import INTERRUPTED, USER_ERROR, Console
from .parser import parse
from .ranks import leave_refusal_to_first

_OUT_OF_MEMORY = (
    "Ran out of memory. Close other programs, use smaller references, or pass --device cpu, and run it again: "
    "it goes on from any work that was kept."
)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        options = parse(sys.argv[1:] if argv is None else argv)
        with Console() as console:
            result = options.run(options, console)
    except H3Error as error:
        leave_refusal_to_first()
        print(f"h3: {error}", file=sys.stderr)
        return USER_ERROR
    except (RuntimeError, MemoryError) as error:
        from ..devices import is_out_of_memory

        if not is_out_of_memory(error):
            raise
        print(f"h3: {_OUT_OF_MEMORY}", file=sys.stderr)
        return USER_ERROR
    except KeyboardInterrupt:
        print("h3: interrupted.", file=sys.stderr)
        return INTERRUPTED
    if options.json:
        print(json.dumps(result | {"notes": console.notes}))
    return 0
