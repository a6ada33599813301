"""The `h3` command: flags in, messages out. Scripts depend on its flags, so only ever add."""

import json
import sys
from collections.abc import Sequence
from contextlib import closing

from ..base.reporting import FAILED, INTERRUPTED, USER_ERROR, Console, H3Error, RankLost, Reporter
from ..distributed.launch import leave_refusal_to_first
from ..pipeline.doctor.packages import check_packages
from ..pipeline.doctor.report import DoctorReport


def main(argv: Sequence[str] | None = None) -> int:
    try:
        from .parser import build_parser
    except Exception:  # a library built for another Python raises whatever it runs into
        report = DoctorReport(list(check_packages()))
        if report.healthy:
            raise
        print(report, file=sys.stderr)
        return USER_ERROR
    try:
        options = build_parser().parse_args(argv)
        with closing(Console()) as console:
            reporter = Reporter(console)
            result = options.run(options, reporter)
    except H3Error as error:
        leave_refusal_to_first()
        print(f"h3: {error}", file=sys.stderr)
        return FAILED if isinstance(error, RankLost) else USER_ERROR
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
