"""A module for each command: a docstring for its help, `add_flags(parser)` and `run(options, reporter)`.

They import torch only inside `run`, after their checks, so that help and mistakes come at once.
"""
