"""The catalogues in `locales/` have every message that the canvas can show. `make messages` updates them."""

import shutil

import pytest

from comfyui_h3.h3.base.po_files import read_entries
from comfyui_h3.h3.base.translation import LOCALES
from comfyui_h3.tools.messages.catalogues import faults, update, write_template
from comfyui_h3.tools.messages.finding import find_messages

PLANTED = '''
def check(path, frames):
    """A docstring is no message."""
    raise H3Error(f"{path} has {len(frames)} {'odd' if frames else 'even'} frames. Set num_frames (--frames).")
'''
ODD = "{path} has {count} odd frames. Set num_frames (--frames)."


def test_every_message_that_the_canvas_can_show_is_translated_and_names_no_flag():
    assert list(faults(LOCALES, find_messages(LOCALES.parent))) == []


@pytest.fixture
def pack(tmp_path):
    """A pack whose one node imports the planted message. The command line has another."""
    files = {
        "nodes/a.py": "from ..h3.deep import check",
        "h3/deep.py": PLANTED,
        "h3/cli.py": "say('Not this.')",
    }
    for name, source in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    shutil.copytree(LOCALES, tmp_path / "locales")
    return tmp_path


def test_a_planted_message_is_missed_in_both_languages(pack):
    found = [fault for fault in faults(pack / "locales", find_messages(pack)) if "stale" not in fault]
    assert {
        f"messages.pot is out of date: {ODD}",
        f"zh: no translation: {ODD}",
        f"zh: no translation: {ODD.replace('odd', 'even')}",
        f"en: it names a flag or a command: {ODD}",
    } <= set(found)
    assert not [fault for fault in found if "docstring" in fault or "Not this" in fault]


@pytest.mark.parametrize(
    ("chinese", "fault"),
    [
        ("{path} {count} 帧数", None),
        ("{path} {counted} 帧数", "its slots differ"),
        ("{path} {count} 帧数--frames", "it names a flag or a command"),
        ("{path} {count} num_frames", "it does not call num_frames 帧数"),
    ],
)
def test_a_wrong_translation_is_found(pack, chinese, fault):
    (pack / "locales/zh/messages.po").write_text(f'msgid "{ODD}"\nmsgstr "{chinese}"\n', encoding="utf-8")
    found = [
        line for line in faults(pack / "locales", find_messages(pack)) if line.startswith("zh") and ODD in line
    ]
    assert found == ([f"zh: {fault}: {ODD}"] if fault else [])


def test_an_update_drops_stale_entries_and_flags_and_follows_a_renamed_slot(pack):
    locales, messages = pack / "locales", find_messages(pack)
    old = (
        f'msgid "{ODD.replace("count", "n")}"\nmsgstr "{{n}} {{path}} 帧数"\n\nmsgid "Gone now"\nmsgstr "无"\n'
    )
    (locales / "zh/messages.po").write_text(old, encoding="utf-8")
    assert "zh: stale: Gone now" in faults(locales, messages)
    write_template(locales / "messages.pot", messages)
    shown = {}
    for language in "en", "zh":
        update(path := locales / language / "messages.po", messages)
        shown[language] = {entry.english: entry.translation for entry in read_entries(path)}[ODD]
    assert shown == {"en": "{path} has {count} odd frames. Set num_frames.", "zh": "{count} {path} 帧数"}
    assert all(fault.startswith("zh: no translation") for fault in faults(locales, messages))
