"""Python runs this in each process that a test starts, so that commands, ranks and servers are watched too."""

import os

import deprecations

if deprecations.RECORD in os.environ:
    deprecations.watch_warnings(shows_all=False)
    deprecations.watch_logs()
