"""`embedding:name` in a prompt: how it is read, what Qwen makes of it, and where its files are found."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from comfyui_h3 import H3Error, H3Pipeline
from comfyui_h3.h3.diffusion.packing import Tag
from comfyui_h3.h3.models.text_encoder.encoder import TextEncoder
from comfyui_h3.h3.request.embeddings import EmbeddingName, split_prompt
from comfyui_h3.h3.request.prompt_structure import review_request
from comfyui_h3.h3.request.shot import plan_shot
from comfyui_h3.h3.weights.embeddings import Embeddings
from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.harness.pictures import picture
from support.command import h3, refusal
from support.compare import assert_matches, distance, told
from support.embeddings import WIDTH, write_embedding
from support.networks import CPU
from support.training import train_arguments, write_rows

STILL = {"width": 32, "height": 32, "num_frames": 5, "steps": 1}


@pytest.fixture
def folder(tmp_path):
    write_embedding(tmp_path / "embeddings/fire.safetensors")
    write_embedding(tmp_path / "embeddings/风格/v1.2.safetensors", tokens=2, seed=1, key="emb_params")
    return tmp_path / "embeddings"


@pytest.mark.parametrize(
    ("prompt", "pieces"),
    [
        ("embedding:fire", ["@fire"]),
        ("A kite.\nembedding:fire  It\n\nburns. ", ["A kite.\n", "@fire", "It burns."]),
        ("embedding:fire, embedding:v1.2 kite", ["@fire", ", ", "@v1.2", "kite"]),
        ("A embedding:fire<d>Hi.</d>", ["A ", "@fire", "<d>Hi.</d>"]),
        ("A embedding:fire. Then", ["A ", "@fire", ". Then"]),
        ("风筝 embedding:fire\uff0c在飞", ["风筝 ", "@fire", "\uff0c在飞"]),
        ("A embedding: fire kite", ["A ", "@fire", "kite"]),
        ("An embedding: a  list. embedding:", ["An embedding: a  list. embedding:"]),
        ("embedding:fire see the embedding: a list", ["@fire", "see the embedding: a list"]),
        ("(embedding:fire:1.2)", ["(embedding:fire:1.2)"]),
    ],
)
def test_where_a_name_starts_and_ends(folder, prompt, pieces):
    found = split_prompt(prompt, Embeddings((folder,)))
    assert [f"@{piece}" if isinstance(piece, EmbeddingName) else piece for piece in found] == pieces


@pytest.mark.parametrize("prompt", ["(embedding:fire:1.2)", "A kite,embedding:fire", "风筝embedding:fire"])
def test_one_that_is_read_as_words_gets_a_note(prompt):
    assert told(review_request(prompt, plan_shot()), "embedding:fire", "plain words")
    assert review_request("A\u3000embedding:fire, and word-embedding:x", plan_shot()) == []


@pytest.mark.parametrize("name", ["v1.2", "V1.2", "风格/v1.2", "风格\\v1.2", "v1.2.safetensors"])
def test_the_spellings_of_a_name(folder, name):
    assert Embeddings((folder,)).find(name) == folder / "风格/v1.2.safetensors"


def test_the_states_are_those_of_transformers_given_the_same_vectors(tiny, folder):
    """The reference has the embedding as new words in its vocabulary, and a picture before them."""

    def ours():
        shown = part.processor.process("A embedding:fire kite.", [image])
        return shown, part.encoder.encode(shown, CPU, torch.float32)

    part, image = CheckpointFolder(tiny, embedding_folders=(folder,)).text_encoder(), picture(256, 256)
    vectors = write_embedding(folder / "fire.safetensors", seed=5)
    qwen = transformers.Qwen3VLForConditionalGeneration.from_pretrained(
        tiny / "text_encoder", dtype=torch.float32
    ).model
    table = qwen.get_input_embeddings().weight
    qwen.set_input_embeddings(torch.nn.Embedding.from_pretrained(torch.cat([table, vectors])))
    before = part.processor.process("A ", [image])
    after = transformers.AutoTokenizer.from_pretrained(tiny / "tokenizer")("kite.", add_special_tokens=False)
    ids = torch.cat([before.ids, len(table) + torch.arange(3), torch.tensor(after["input_ids"])])[None]
    with torch.no_grad():
        theirs = qwen(
            input_ids=ids,
            mm_token_type_ids=(ids == qwen.config.image_token_id).long(),
            output_hidden_states=True,
            **before.vision,
        ).hidden_states[50][0]

    shown, states = ours()
    write_embedding(folder / "fire.safetensors", seed=6)
    assert_matches(states, theirs, 1e-4, control=ours()[1])
    assert shown.tags.tolist() == before.tags.tolist() + [Tag.TEXT] * (3 + len(after["input_ids"]))


def test_the_prompt_cache_follows_the_files_content(tiny, folder):
    pipe = H3Pipeline.from_pretrained(tiny, embeddings=folder)
    first, again = (pipe.generate("A embedding:fire kite.", **STILL) for _ in range(2))
    write_embedding(folder / "fire.safetensors", seed=9)
    changed = pipe.generate("A embedding:fire kite.", **STILL)
    assert [told(clip.notes, "encoded before") for clip in (first, again, changed)] == [False, True, False]
    assert distance(changed.latents.video, first.latents.video) > 1e-3


def test_comfyuis_folders_serve_the_command_line(models, tmp_path, monkeypatch):
    root = shutil.copytree(models, tmp_path / "models")
    write_embedding(root / "embeddings/fire.safetensors")
    write_embedding(tmp_path / "more/ice.safetensors")
    (tmp_path / "extra_model_paths.yaml").write_text("other:\n  embeddings: more\n")
    command = ["generate", "--model", root, "-o", tmp_path / "out.png", "--width=32", "--height=32"]
    command += ["--frames=5", "--steps=1"]
    h3(*command, "--prompt", "embedding:fire embedding:ice")

    monkeypatch.delattr(TextEncoder, "encode_group")
    message = refusal(*command, "--prompt", "A embedding:fier kite.")
    assert "embedding:fier" in message
    assert "These are: fire, ice." in message
    assert "These are: ice." in refusal(*command, "--prompt=embedding:fire", "--embeddings", tmp_path / "more")
    assert "does not exist" in refusal(*command, "--prompt=A", "--embeddings", tmp_path / "less")


def test_a_checkpoint_without_embeddings_says_how_to_give_them(tiny):
    with pytest.raises(H3Error, match="--embeddings"):
        H3Pipeline.from_pretrained(tiny).generate("embedding:fire", **STILL)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("pickled", "a pickle"),
        ("sd15", "768 wide"),
        ("sdxl", "not an embedding for H3"),
        ("nan", "NaN"),
        ("cut", "truncated"),
        ("../outside", "is not in"),
    ],
)
def test_a_file_that_cannot_serve(folder, name, words):
    torch.save({"qwen3vl_32b": torch.ones(2, WIDTH)}, folder / "pickled.pt")
    write_embedding(folder / "sd15.safetensors", width=768)
    write_embedding(folder.parent / "outside.safetensors")
    save_file({"clip_l": torch.ones(2, 768), "clip_g": torch.ones(2, 1280)}, folder / "sdxl.safetensors")
    save_file({"qwen3vl_32b": torch.full((2, WIDTH), torch.nan)}, folder / "nan.safetensors")
    (folder / "cut.safetensors").write_bytes((folder / "fire.safetensors").read_bytes()[:-4])
    with pytest.raises(H3Error, match=words):
        Embeddings((folder,), WIDTH).read(name)


def test_training_checks_the_names_first_and_notices_a_changed_file(tiny, folder, tmp_path):
    def command(prompt, *more):
        data = write_rows(tmp_path / "data.jsonl", {"prompt": "A kite."}, {"prompt": prompt})
        return train_arguments(tiny, data, tmp_path / "run", "--embeddings", folder, "--steps=2", *more)

    message = refusal(*command("embedding:ice", "--check"))
    assert all(word in message for word in ("data.jsonl", "2", "embedding:ice", "fire"))
    assert h3(*command("embedding:fire", "--groups=2"))["iterations"] == 1
    write_embedding(folder / "fire.safetensors", seed=3)
    assert "embeddings" in refusal(*command("embedding:fire", "--groups=2", "--iterations=2"))
