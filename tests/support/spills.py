"""Planting a card's spill into RAM, on any device."""

import pytest

from comfyui_h3.h3.pipeline.sample import spills


def plant_spills(monkeypatch, excesses):
    """`excesses` has the bytes for some of the looks at the card, counted from 1. Gives the list of looks."""
    looks = []

    def look(device):
        looks.append(device)
        return excesses.get(len(looks), 0)

    monkeypatch.setattr(spills, "can_spill", lambda device: True)
    monkeypatch.setattr(spills, "excess_bytes", look)
    return looks


def spilling_on_the_second_rank(folder, rank):
    """Sets up a rank, which marks each look at its card in a file."""
    monkeypatch = pytest.MonkeyPatch()
    looks, look = plant_spills(monkeypatch, {3: 1} if rank else {}), spills.excess_bytes

    def marked(device):
        (folder / f"looks{rank}").write_text(str(len(looks) + 1))
        return look(device)

    monkeypatch.setattr(spills, "excess_bytes", marked)
