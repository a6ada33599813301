"""Loading a chosen reward: a built-in measure, a model from a folder or the hub, or another package's."""

from collections.abc import Callable
from importlib.metadata import entry_points
from pathlib import Path

from ..base.errors import H3Error
from ..base.files import user_path
from ..pipeline.context import Context
from . import measures, model_rewards
from .rewards import ENTRY_POINTS, HUB, MEASURES, MODELS, DecodedClip, RewardChoice

_HUB_FILES = ["*.json", "*.txt", "*.safetensors"]  # no code, and no pickle

# Higher is better.
Reward = Callable[[DecodedClip], float]
# What an entry point names. It gets the folder that the user gave, if any.
MakeReward = Callable[[Path | None, Context], Reward]


def open_reward(choice: RewardChoice, context: Context) -> Reward:
    if choice.name in MEASURES:
        return getattr(measures, choice.name)
    if choice.name in MODELS:
        match = model_rewards.SoundMatch if choice.name == "clap" else model_rewards.PictureMatch
        # A wrong name on the hub could be a model of a hundred gigabytes.
        match.check_family(_folder(choice, ["config.json"]))
        return match(_folder(choice, _HUB_FILES), context)
    try:
        make: MakeReward = entry_points(group=ENTRY_POINTS)[choice.name].load()
    except (ImportError, AttributeError) as error:
        raise H3Error(f"The reward {choice.name} cannot be loaded ({error}). Reinstall its package.") from None
    return make(_folder(choice, _HUB_FILES) if choice.source else None, context)


def _folder(choice: RewardChoice, hub_files: list[str]) -> Path:
    if choice.source.startswith(HUB):
        from huggingface_hub import snapshot_download

        try:
            return Path(snapshot_download(choice.source.removeprefix(HUB), allow_patterns=hub_files))
        except Exception as error:  # its HTTP client, and so its exceptions, change between versions
            cause = str(error).strip().partition("\n")[0]
            raise H3Error(
                f"Cannot download {choice.source} ({cause}). Check the name, or give a folder."
            ) from None
    if not (folder := user_path(choice.source)).is_dir():
        raise H3Error(
            f"The reward {choice.name} names {folder}, which is not a folder. To download a model, "
            f"write {choice.name}={HUB}OWNER/NAME."
        )
    return folder
