"""What notes and settings call a LoRA."""

import pytest

from comfyui_h3.h3.weights.lora.files import lora_name


@pytest.mark.parametrize("stem", ["lora", "lora-00250", "lora.2", "adapter_model (1)", "step-500"])
def test_a_name_that_every_run_has_comes_with_its_folder(tmp_path, stem):
    assert lora_name(tmp_path / "my-dog" / f"{stem}.safetensors") == f"my-dog/{stem}.safetensors"


def test_any_other_name_stands_alone_and_none_gives_the_users_away(tmp_path, monkeypatch):
    assert lora_name(tmp_path / "lora_of_rex.safetensors") == "lora_of_rex.safetensors"
    for variable in "HOME", "USERPROFILE":
        monkeypatch.setenv(variable, str(tmp_path))
    assert lora_name(tmp_path / "lora.safetensors") == "lora.safetensors"
