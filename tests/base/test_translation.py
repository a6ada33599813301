"""Messages as the canvas words them, from the real catalogues."""

import pytest

from comfyui_h3.h3.base import translation
from comfyui_h3.h3.base.po_files import Entry, read_entries
from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.base.translation import JOINTS, LOCALES, Template, catalogue_of
from comfyui_h3.h3.diffusion.geometry import check_frames
from support.messages import english_of_ours, left_in_english

# ruff: noqa: RUF001


def chinese(message):
    return catalogue_of("zh").translate(message)


@pytest.mark.parametrize("language", translation.languages())
def test_every_entry_comes_back_as_its_own_translation(language):
    wrong = []
    verbatim = {entry.english: entry.verbatim for entry in read_entries(LOCALES / "messages.pot")}
    for entry in read_entries(LOCALES / language / "messages.po"):
        if entry.english in JOINTS or " " not in entry.english:  # these are read only within a message
            continue
        template = Template(entry)
        values = [
            repr(f"my {i}") if slot in verbatim[entry.english] else str(71 + i)
            for i, slot in enumerate(template.slots)
        ]
        if "" in template.fixed[1:-1]:  # what follows another slot at once is optional
            values = [
                value if before or i == 0 else ""
                for i, (before, value) in enumerate(zip(template.fixed, values, strict=False))
            ]
        message = entry.english.format(**dict(zip(template.slots, values, strict=True)))
        shown = catalogue_of(language).translate(message)
        if shown != template.fill(values):
            wrong.append((message, shown))
    assert not wrong, "\n".join(map(str, wrong))


def test_a_refusal_names_the_input_by_its_label_and_no_flag():
    with pytest.raises(H3Error, match="--allow-untrained-length") as refusal:
        check_frames(22, False)
    assert chinese(str(refusal.value)) == (
        "22 帧不在 H3 训练过的长度之内：请用 107（4.46 秒）到 362（15.08 秒），静态图则用 5。"
        "如果仍想尝试，请打开“允许未训练的长度”。"
    )
    assert catalogue_of("en").translate(str(refusal.value)).endswith(" anyway, set allow_untrained_length.")


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        (
            "The first frame: resized from 150×90 to 96×64, cropping 10% of it.",
            "首帧：已从 150×90 缩放到 96×64，裁掉了 10%。",
        ),
        ("ManualSigmas 0.9, 0.5, 0", "ManualSigmas 0.9, 0.5, 0"),
        ("output is 'a.'. Remove the dot at its start or end.", "output 是 'a.'。请去掉开头或结尾的点。"),
        ("The typed list has no header. Shorten it.", "输入的列表没有表头。请缩短它。"),
        ("Shot 2: Resuming after step 3 of 8.", "镜头 2：从第 3 步之后继续，共 8 步。"),
        ("The learning rate setting is 7: use 0 to 1.", "“学习率”为 7：请用 0 到 1。"),
        ("H3 Refine needs clip and vae connected.", "H3 精修需要连接 CLIP 和视频 VAE。"),
        (
            "my list.csv, line 3: it repeats the header. Remove it.",
            "my list.csv 第 3 行：它重复了表头。请删除。",
        ),
        (
            "The list has 1 fault, so nothing was made.\n  Row 2: it is a folder",
            "列表有 1 处错误，因此没有生成任何内容。\n  第 2 行：它是文件夹",
        ),
        ("Cannot write /a b/c.mp4: Disk quota exceeded.", "无法写入 /a b/c.mp4：Disk quota exceeded。"),
    ],
)
def test_the_phrases_and_inputs_within_a_message_are_translated_in_turn(message, shown):
    assert chinese(message) == shown


@pytest.mark.parametrize(
    "own", ["the source", "a cut", "width", "A guide. The sound is kept. Shorten it.", "{0} <b>"]
)
@pytest.mark.parametrize(
    "message",
    [
        "The dataset {} does not exist. Name a folder of clips, a .jsonl or a .csv.",
        "The run_name {!r} is not a folder's name. Use letters, digits, - and _.",
        'Warning: The prompt says "{}", but the shot has only <Picture 1>. Add it, or change the prompt.',
        "Clip 1: a cut, seed 5. {}",
        "The prompt has speech in quotes. H3 was trained on speech in tags, like this: (S1) says <d>{}</d>",
    ],
)
def test_a_users_text_stays_even_if_it_is_a_phrase_of_ours(message, own):
    plain = chinese(message.format("X1"))
    assert not english_of_ours(plain)
    assert chinese(message.format(own)) == plain.replace("X1", own)


@pytest.mark.parametrize(
    "name", ["a cut.safetensors", "the source and the mask.safetensors", "seed 5.safetensors"]
)
def test_a_files_name_stays_in_a_slot_that_may_also_hold_a_phrase(name):
    assert chinese(f"{name} gives the model 4 per-step heads.") == f"{name} 为模型提供 4 个逐步输出头。"


@pytest.mark.parametrize("language", translation.languages())
@pytest.mark.parametrize(
    "line",
    [
        "Failed to load",
        "The model exploded, and nobody knows why.",
        "KeyError: seed",
        "Expected 3 to 5",
        "'seed'",
        "width",
        "",
        "a cat",
    ],
)
def test_an_unknown_line_stays_as_it_came(language, line):
    assert catalogue_of(language).translate(line) == line


@pytest.mark.parametrize("piece", ["Clip 1: ", "the source, ", "1 to 2 of ", "x is y. ", "\n", "Warning: "])
def test_the_work_on_a_long_text_is_bounded(piece, monkeypatch):
    read = []
    candidates = translation.Catalogue.candidates
    monkeypatch.setattr(
        translation.Catalogue, "candidates", lambda self, text: read.append(len(text)) or candidates(self, text)
    )
    long = piece * (100_000 // len(piece))
    assert len(chinese(f"{long}.")) > 1000
    assert sum(read) < 15 * len(long)
    assert repr(long) in chinese(f"The run_name {long!r} is not a folder's name. Use letters, digits, - and _.")


def test_a_catalogue_is_read_as_an_editor_saves_it(tmp_path):
    lines = [
        'msgid ""',
        'msgstr ""',
        '"Language: zh\\n"',
        "",
        "#. Verbatim: a b",
        'msgid ""',
        '"One "',
        '"\\"{a}\\""',
    ]
    lines += [
        'msgstr "一"',
        "",
        "#, fuzzy",
        'msgid "Two"',
        'msgstr "三"',
        "",
        '#~ msgid "Old"',
        '#~ msgstr "旧"',
    ]
    (path := tmp_path / "saved.po").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert list(read_entries(path)) == [Entry('One "{a}"', "一", frozenset("ab")), Entry("Two")]


def test_english_of_ours_is_told_from_a_prompt():
    assert english_of_ours("片段 1：A red ball moves right. my clip.mp4") == []
    assert english_of_ours("警告：the source")
    assert left_in_english(["The mask is empty within the range, as it happens."])


def test_the_items_of_a_list_keep_their_own_numbers():
    line = "In use: float32 linears, exact attention, LoRAs merged, 3 of 4 blocks resident, 0.07 s a step."
    assert (
        chinese(line)
        == "本次使用：float32 线性层，exact 注意力，LoRA 模式 merged，4 个块中 3 个常驻，每步 0.07 秒。"
    )


@pytest.mark.parametrize("linears", ["fused int8 linears", "bfloat16 linears from int8_convrot weights"])
@pytest.mark.parametrize(
    "attention",
    [
        "sparse attention in 6 of 8 steps (int8 before)",
        "VSA in 8 of 8 steps",
        "the file's own attention",
        "exact attention where Model Sparse Attention leaves it",
    ],
)
def test_the_line_on_a_cards_fast_paths_is_translated_whole(linears, attention):
    chunks = "4,096 rows and 14 heads at a time (the fastest of 4 that were timed)"
    parts = f"{linears}, {attention}, LoRAs merged, about 31 of 50 blocks resident, {chunks}, 12.34 s a step"
    lines = [
        f"In use: {parts}. Set attention (--attention) to int8 for more speed.",
        f"In use at 672×384: {parts}.",
    ]
    assert left_in_english(lines) == []
    assert all("每步 12.34 秒" in chinese(line) for line in lines)


@pytest.mark.parametrize(
    ("heading", "shown"), [("Warning: ", "警告："), ("Shot 2: ", "镜头 2："), ("a.mp4: ", "a.mp4：")]
)
def test_a_heading_stays_before_a_message_whose_slots_change_places(heading, shown):
    message = "3 of 4 blocks resident"
    assert chinese(heading + message) == shown + chinese(message)
