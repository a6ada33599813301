"""A leading ~ is the home folder only where a shell would take it so."""

from pathlib import Path

import pytest

from comfyui_h3.h3.base.files import user_path


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """As on Windows, where the home folder is named after its user and lies beside the others'."""
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path / "me"))
    monkeypatch.setenv("USERNAME", "me")
    return tmp_path / "me"


@pytest.mark.parametrize("name", ["~again.mp4", "~root", "~$shots.csv", "~drafts/a.mp4", "./~/a.mp4", "a/~/b"])
def test_a_name_that_only_starts_with_a_tilde_stays_here(name):
    assert user_path(name) == Path(name)


def test_a_tilde_alone_is_the_home_folder(home):
    assert user_path("~") == home
    assert user_path("~/a.mp4") == user_path(Path("~", "a.mp4")) == home / "a.mp4"
