"""The nodes' boxes for a prompt on each line, which are checked as a file is."""

import pytest

from comfyui_h3 import H3Error

STRUCTURED = "integrated_multimodal_description: A kite.\noverall_soundscape: Wind.\nnon_diegetic_music: N/A"


@pytest.fixture
def prompt_list(comfyui):
    from comfyui_h3.nodes.prompt import TYPED, PromptList

    return lambda prompts, seeds="0": PromptList.execute(TYPED, prompts, seeds)


def test_each_typed_prompt_and_seed_is_a_clip(prompt_list):
    prompts, seeds, names = prompt_list("# Mine\nOld terminal, prompt, blinking cursor\n\nA kite.", "4").args
    assert prompts == ["Old terminal, prompt, blinking cursor", "A kite."]
    assert (seeds, names) == ([4, 4], ["batch/clip_001", "batch/clip_002"])


def test_a_structured_prompt_of_three_lines_is_not_three_clips(prompt_list):
    with pytest.raises(H3Error, match="The typed list, line 2: overall_soundscape belongs to the prompt above"):
        prompt_list(STRUCTURED)


def test_too_many_clips_are_refused(prompt_list):
    with pytest.raises(H3Error, match="100,100 clips"):
        prompt_list("A kite.\n" * 1001, "1-100")
