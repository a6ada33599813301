"""The `h3` command: flags in, messages out. Scripts depend on its flags, so only ever add."""

import json
import sys
from collections.abc import Sequence
from contextlib import closing

from ..base.errors import INTERRUPTED, USER_ERROR, H3Error
from ..base.progress import Console, Reporter
from ..distributed.launch import leave_refusal_to_first
from .parser import parse


def main(argv: Sequence[str] | None = None) -> int:
    try:
        options = parse(sys.argv[1:] if argv is None else argv)
        with closing(Console()) as console:
            result = options.run(options, reporter := Reporter(console))
    except H3Error as error:
        leave_refusal_to_first()
        print(f"h3: {error}", file=sys.stderr)
        return USER_ERROR
    except (RuntimeError, MemoryError) as error:
        from ..base.memory import OUT_OF_MEMORY, is_out_of_memory

        if not is_out_of_memory(error):
            raise
        print(f"h3: {OUT_OF_MEMORY}", file=sys.stderr)
        return USER_ERROR
    except KeyboardInterrupt:
        print("h3: interrupted.", file=sys.stderr)
        return INTERRUPTED
    if options.json:
        print(json.dumps(result | {"notes": reporter.notes}))
    return 0
