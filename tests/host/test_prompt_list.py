"""H3 Prompt List, on a real server."""

import torch
from safetensors.torch import load_file

from comfyui_h3.harness.graphs import clip_graph, node
from support.renders import server_latents

SMALL = {"width": 64, "height": 32, "num_frames": 5}


def listing(file):
    return clip_graph(
        shots=node("H3PackPromptList", file=file, prompts="", seeds="4, 5"),
        shot=SMALL,
        text={"prompt": ["shots", 0]},
        sampler={"seed": ["shots", 1], "steps": 1},
        probe=node("H3PackSaveLatent", samples=["sampler", 0], filename_prefix=["shots", 2]),
    )


def test_each_prompt_and_seed_gives_the_clip_that_it_gives_alone(server):
    path = server.base / "input" / "shots.csv"
    path.write_text("Prompt;Seed;Name;First frame\nA kite.;;;\n\nA boat, red.;9;boat;../../a.png", "utf-8-sig")
    try:
        run = server.run(listing(path.name))
        assert run.notes("shots") == "Prompts: 2. Clips: 3.\nThese columns are not used: first_frame."
        saved = {file.name.partition("_0000")[0]: file for file in server.base.glob("output/batch/*.h3latent")}
        assert saved.keys() == {"shots_001_seed4", "shots_001_seed5", "boat"}
        alone = clip_graph(shot=SMALL, text={"prompt": "A boat, red."}, sampler={"seed": 9, "steps": 1})
        video = server_latents(server, alone)[0]
        assert [name for name, file in saved.items() if torch.equal(load_file(file)["video"], video)] == [
            "boat"
        ]

        path.write_text("prompt,seed\nA kite.,x\n,3")
        error = server.attempt(listing(path.name)).error
        assert "shots.csv, line 2: seed is 'x'" in error and "line 3: it has no prompt" in error
    finally:
        path.unlink()
