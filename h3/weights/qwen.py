"""What the text encoder needs besides its weights: a config and a tokenizer. Single files bring neither."""

from pathlib import Path

from ..base.reporting import H3Error
from ..models.text_encoder.encoder import DEPTH
from ..request.qwen_inputs import H3_TOKENS, IMAGE_SETTINGS, VIDEO_SETTINGS, QwenProcessor
from .embeddings import Embeddings
from .settings import Settings, positive, section
from .stored import Weights
from .tensor_files import read_json

OWN_TOKENIZER = "h3_tokenizer"  # a folder of this name beside a single file serves it
HOST_TOKENIZER = "comfy/text_encoders/qwen25_tokenizer"
_PROCESSORS = {"preprocessor_config.json": IMAGE_SETTINGS, "video_preprocessor_config.json": VIDEO_SETTINGS}

# The released text encoder's values.
FIRST_H3_TOKEN = 151_669  # the id of <d>
TEXT_WIDTH = 5120
QWEN: Settings = {
    "vision_start_token_id": 151_652,
    "vision_end_token_id": 151_653,
    "image_token_id": 151_655,
    "video_token_id": 151_656,
    "tie_word_embeddings": False,
    "text_config": {
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 262_144,
        "rope_theta": 5_000_000,
        "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]},
    },
    "vision_config": {"deepstack_visual_indexes": [8, 16, 24], "num_heads": 16, "spatial_merge_size": 2},
}
# What a checkpoint may state besides those and its sizes.
_ALSO_STATED = "attention_bias", "hidden_act", "in_channels", "rope_parameters"


def qwen_settings(weights: Weights) -> Settings:
    """Builds Qwen's config: stated settings first, then the shapes, then the released model's constants."""
    settings = QWEN | weights.settings
    for key, sizes in ("text_config", _text_sizes(weights)), ("vision_config", _vision_sizes(weights)):
        settings[key] = QWEN[key] | sizes | section(weights.path, weights.settings, key)
    return settings


def network_settings(weights: Weights) -> Settings:
    """Picks, from an opened text encoder's settings, those that transformers may build the network from.

    It acts on whatever it is given: it builds as many layers or labels as a config says, and a config can
    name attention code for it to fetch.
    """
    settings = {key: weights.settings[key] for key in QWEN}
    counted = {"text_config": _text_sizes(weights), "vision_config": _vision_sizes(weights)}
    for part, sizes in counted.items():
        known = {*QWEN[part], *sizes, *_ALSO_STATED}
        settings[part] = {key: value for key, value in settings[part].items() if key in known}
    text, vision = settings["text_config"], settings["vision_config"]
    layers = positive(weights.path, "num_hidden_layers", text["num_hidden_layers"], whole=True)
    text["num_hidden_layers"] = min(layers, DEPTH)
    # One more than the file has, so that missing last blocks are noticed.
    depth = positive(weights.path, "depth", vision["depth"], whole=True)
    vision["depth"] = min(depth, counted["vision_config"]["depth"] + 1)
    taps = vision["deepstack_visual_indexes"]
    if not isinstance(taps, list) or len(taps) > vision["depth"]:
        raise H3Error(f"The deepstack_visual_indexes of {weights.path} do not fit it. Restore its config.")
    return settings


def find_processor(weights: Weights, named: Path | None, comfyui: Path | None) -> QwenProcessor:
    path = weights.path.absolute()
    folder = named or _nearest_tokenizer(path, comfyui)
    if not _has_vocabulary(folder):
        raise H3Error(f"{folder} holds no tokenizer. Name a folder with Qwen's vocab.json and merges.txt.")
    processors = []
    for name, default in _PROCESSORS.items():
        stated = path.parent / "processor" / name
        processors.append(read_json(stated) if path.is_dir() and stated.exists() else default)
    processor = QwenProcessor(folder, Embeddings(), *processors)

    (first,) = processor.text_ids(H3_TOKENS[0])
    image = weights.settings["image_token_id"]
    size = weights.settings["text_config"]["vocab_size"]
    is_released = image == QWEN["image_token_id"]
    if not image < first <= size - len(H3_TOKENS) or (is_released and first != FIRST_H3_TOKEN):
        raise H3Error(
            f"The tokenizer in {folder} does not fit {weights.path}: it gives {H3_TOKENS[0]} the id {first}. "
            "Use the tokenizer/ folder of that text encoder's checkpoint."
        )
    return processor


def _nearest_tokenizer(encoder: Path, comfyui: Path | None) -> Path:
    own = [encoder.parent / "tokenizer", encoder] if encoder.is_dir() else [encoder.parent / OWN_TOKENIZER]
    hosts = [root / HOST_TOKENIZER for root in (comfyui, *encoder.parents) if root is not None]
    for folder in own + hosts:
        if _has_vocabulary(folder):
            return folder
    raise H3Error(
        f"There is no tokenizer for {encoder}, and no ComfyUI around it to lend one. Put H3's tokenizer "
        f"files in {own[0]}, or pass their folder, or ComfyUI's {HOST_TOKENIZER}, as --tokenizer."
    )


def _has_vocabulary(folder: Path) -> bool:
    return (folder / "vocab.json").exists() or (folder / "tokenizer.json").exists()


def _text_sizes(weights: Weights) -> Settings:
    layer = "language_model.layers.0"
    vocabulary, width = weights.shape("language_model.embed_tokens.weight", ndim=2)
    (head_dim,) = weights.shape(f"{layer}.self_attn.q_norm.weight", ndim=1)
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "head_dim": head_dim,
        "intermediate_size": weights.shape(f"{layer}.mlp.up_proj.weight", ndim=2)[0],
        "num_attention_heads": weights.shape(f"{layer}.self_attn.q_proj.weight", ndim=2)[0] // head_dim,
        "num_key_value_heads": weights.shape(f"{layer}.self_attn.k_proj.weight", ndim=2)[0] // head_dim,
        "num_hidden_layers": DEPTH,
    }


def _vision_sizes(weights: Weights) -> Settings:
    width, _, frames, patch, _ = weights.shape("visual.patch_embed.proj.weight", ndim=5)
    return {
        "hidden_size": width,
        "temporal_patch_size": frames,
        "patch_size": patch,
        "depth": weights.depth("visual.blocks.{}.norm1.weight"),
        "intermediate_size": weights.shape("visual.blocks.0.mlp.linear_fc1.bias", ndim=1)[0],
        "num_position_embeddings": weights.shape("visual.pos_embed.weight", ndim=2)[0],
        "out_hidden_size": weights.shape("visual.merger.linear_fc2.bias", ndim=1)[0],
    }
