"""A pytest plugin that fails a test during which our own code made a deprecated call, in any process."""

import os
import tempfile
from pathlib import Path

import pytest

from .watched import deprecations


def pytest_configure(config):
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    os.environ[deprecations.RECORD] = str(Path(folder.name) / "deprecations.txt")
    paths = str(Path(deprecations.__file__).parent), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    deprecations.watch_logs()


@pytest.hookimpl(tryfirst=True)
def pytest_collection():
    deprecations.watch_warnings()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    deprecations.watch_warnings()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Fails for calls made since the test before, so those of imports and fixtures count too."""
    record = Path(os.environ[deprecations.RECORD])
    result = yield
    if record.exists():
        calls = sorted(set(record.read_text(encoding="utf-8").splitlines()))
        record.unlink()
        pytest.fail("\n".join(["Our own code made deprecated calls:", *calls]), pytrace=False)
    return result
