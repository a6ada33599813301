"""The guard against deprecated calls fails the tests that it should, and no others."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

LIBRARY = """
import functools, logging, warnings

compiled = functools.partial(warnings.warn, "Use new().", DeprecationWarning)  # which has no frame either

def old(category=DeprecationWarning, stacklevel=2):
    warnings.warn("Use new().", category, stacklevel)

def old_like_torch():
    warnings.warn("This overload is deprecated.", UserWarning)

def old_like_transformers():
    logging.getLogger("library").warning("`size` is deprecated!")

def slow():
    warnings.warn("This is slow.", UserWarning, 2)
"""
OTHER_LIBRARY = """
import library

def run():
    library.old()
    library.compiled()
    library.old(FutureWarning, stacklevel=1)
    library.old_like_torch()
    library.old_like_transformers()
"""
OURS = {
    "deprecation": "library.old()",
    "pending": "library.old(PendingDeprecationWarning)",
    "future": "library.old(FutureWarning)",
    "blaming_itself": "library.old(stacklevel=1)",
    "compiled": "library.compiled()",
    "user_warning": "library.old_like_torch()",
    "logged": "library.old_like_transformers()",
    "caught": "with contextlib.suppress(Exception): library.old()",
    "in_a_thread": "(thread := threading.Thread(target=lambda: library.old())).start(); thread.join()",
    "in_a_child": "subprocess.run([sys.executable, pathlib.Path(__file__).with_name('child.py')], check=True)",
}
NOT_OURS = {"between_libraries": "other_library.run()", "no_deprecation": "library.slow()"}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Runs a test for each of those lines, in a folder with the pack's name, and gives how each ended."""
    folder = tmp_path_factory.mktemp("guard")
    (folder / "library.py").write_text(LIBRARY)
    (folder / "other_library.py").write_text(OTHER_LIBRARY)
    (pack := folder / "ComfyUI-H3-Pack").mkdir()
    (pack / "child.py").write_text("import library; library.old()")
    tests = [f"def test_{name}():\n    {line}\n" for name, line in (OURS | NOT_OURS).items()]
    imports = "import contextlib, pathlib, subprocess, sys, threading, library, other_library\n"
    (pack / "test_calls.py").write_text("".join([imports, *tests]))
    path = os.pathsep.join([str(folder), str(Path(__file__).parents[1])])
    ended = subprocess.run(
        [sys.executable, "-m", "pytest", "-v", "-p", "support.no_deprecations"],
        cwd=pack,
        env=os.environ | {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert ended.stdout.count("\nOur own code made deprecated calls:") == len(OURS), ended.stdout
    return dict(re.findall(r"::test_(\w+) (PASSED|FAILED)", ended.stdout))


def test_each_way_of_saying_deprecated_fails_the_test_that_made_the_call(outcomes):
    assert {name: outcomes[name] for name in OURS} == dict.fromkeys(OURS, "FAILED")


def test_calls_between_libraries_and_other_warnings_fail_nothing(outcomes):
    assert {name: outcomes[name] for name in NOT_OURS} == dict.fromkeys(NOT_OURS, "PASSED")


def test_this_suite_is_guarded(pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("support.no_deprecations")


def test_a_child_that_is_watched_still_lacks_a_hidden_comfy_kitchen():
    hiding = Path(__file__).parents[1] / "support" / "without_kitchen"
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(hiding)])}
    look = "import importlib.util, sys; sys.exit(importlib.util.find_spec('comfy_kitchen') is not None)"
    assert subprocess.run([sys.executable, "-c", look], env=variables).returncode == 0
