"""Every API example runs on a real server, to a file that plays."""

import json
import re

import av
import pytest
from PIL import Image

from support.current import official_templates
from support.examples import (
    EXAMPLES,
    NAMES,
    RENDERS,
    api_form,
    canvas_form,
    example_models,  # noqa: F401
    shrunk,
)

QUICK = "tiny", "text_to_video", "keyframes", "references", "inpaint", "refine", "like"


def nodes_of(prompt, kind):
    return {key: node["inputs"] for key, node in prompt.items() if node["class_type"] == kind}


def check_video(path, shot):
    with av.open(path) as file:
        frames = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
    with av.open(path) as file:
        sound = [frame.to_ndarray() for frame in file.decode(audio=0)]
        rate = file.streams.audio[0].codec_context.rate  # a soundtrack keeps its own
    # An example may go on to lengthen or enlarge its shot.
    height, width, _ = frames[0].shape
    assert len(frames) >= shot["num_frames"] and width >= shot["width"] and height >= shot["height"]
    assert all(frame.std() > 1 for frame in frames)
    assert sum(part.shape[1] for part in sound) / rate == pytest.approx(len(frames) / 24, abs=0.05)
    assert all(part.shape[0] == 2 for part in sound) and any(part.any() for part in sound)


def check_image(path, shot):
    with Image.open(path) as image:
        assert image.size == (shot["width"], shot["height"])
        assert image.convert("L").entropy() > 1


@pytest.mark.usefixtures("example_models")
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in RENDERS],
)
def test_example_runs_to_a_playable_file(server, name):
    prompt = shrunk(api_form(name))
    run = server.run(prompt)
    shots = list(nodes_of(prompt, "H3PackShot").values()) or [{"width": 96, "height": 64, "num_frames": 22}]
    shot = shots[0]  # or that of H3 Like's video
    videos, images = nodes_of(prompt, "SaveVideo"), nodes_of(prompt, "SaveImage")
    assert videos or images
    clip = next((each for each in shots if not each.get("picture")), None)
    for key in videos:
        for file in run.outputs[key]["images"]:  # a list of prompts saves several
            check_video(server.base / "output" / file["subfolder"] / file["filename"], clip)
    for key in images:
        check_image(server.saved(run, key), shot)


def test_text_to_a_saved_video_takes_seven_nodes():
    prompt = api_form("text_to_video")
    assert len(prompt) == 7 and nodes_of(prompt, "SaveVideo")


def links_in(value):
    """The (name, url, directory) of each download that a workflow offers, in its subgraphs too."""
    if isinstance(value, dict) and value.keys() >= {"name", "url", "directory"}:
        return {(value["name"], value["url"], value["directory"])}
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return set().union(*map(links_in, parts))


@pytest.mark.parametrize("name", NAMES)
def test_example_has_a_thumbnail_and_a_link_for_each_model_file(name):
    with Image.open(EXAMPLES / f"{name}.jpg") as thumbnail:
        assert thumbnail.format == "JPEG"
    for node in canvas_form(name)["nodes"]:
        files = {value for value in node.get("widgets_values", ()) if str(value).endswith(".safetensors")}
        assert {file for file, _, _ in links_in(node)} == files


def test_every_download_link_is_one_that_the_official_templates_give():
    official = [json.loads(path.read_bytes()) for path in official_templates().glob("video_minimax_h3_*.json")]
    ours = links_in([canvas_form(name) for name in NAMES])
    ours = {link for link in ours if "h3_image" not in link[0]}  # which is later than those templates
    assert len(ours) >= 6 and ours <= links_in(official)


@pytest.mark.parametrize("name", NAMES)
def test_example_has_its_texts_in_chinese_and_warns_before_a_download(name):
    workflow = canvas_form(name)
    chinese = {text["en"]: text["zh"] for text in workflow["extra"]["h3pack_texts"]}
    (note,) = (node["widgets_values"][0] for node in workflow["nodes"] if node["type"] == "MarkdownNote")
    titles = [item["title"] for item in workflow["nodes"] + workflow["groups"] if "title" in item]
    assert all(re.search("[\u4e00-\u9fff]", chinese[text]) for text in [note, *titles])
    for text, licence in (note, "licence"), (chinese[note], "许可协议"):
        assert ("40 GB" in text and licence in text) == bool(links_in(workflow))
        has_h3_image = any("h3_image" in file for file, _, _ in links_in(workflow))
        assert ("MiniMaxAI/MiniMax-H3-Image" in text) == has_h3_image


@pytest.mark.parametrize("name", NAMES)
def test_example_takes_each_pictures_transparency_along(name):
    for node in (prompt := api_form(name)).values():
        links = [value for value in node["inputs"].values() if isinstance(value, list)]
        pictures = [key for key, slot in links if prompt[key]["class_type"] == "LoadImage" and slot == 0]
        assert all([key, 1] in links for key in pictures)


@pytest.mark.usefixtures("example_models")
def test_a_transparent_keyframe_is_filled_with_white_and_says_so(server):
    prompt = shrunk(api_form("keyframes"))
    prompt["9"]["inputs"]["image"] = "painted_frame.png"
    prompt["7"] = {"class_type": "PreviewAny", "inputs": {"source": prompt["3"]["inputs"]["prompt"]}}
    (note,) = (line for line in server.run(prompt).outputs["2"]["notes"] if "white" in line)
    assert note.startswith("The last frame")


@pytest.mark.usefixtures("example_models")
@pytest.mark.parametrize(("name", "bypassed"), [("keyframes", "8"), ("keyframes", "9"), ("guides", "8")])
def test_examples_prompt_stays_right_without_a_keyframe(server, name, bypassed):
    prompt = shrunk(api_form(name))
    shot = prompt["2"]["inputs"]
    for key in [key for key, value in shot.items() if isinstance(value, list) and value[0] == bypassed]:
        del shot[key]
    prompt["7"] = {"class_type": "PreviewAny", "inputs": {"source": prompt["3"]["inputs"]["prompt"]}}
    (text,) = server.run(prompt).outputs["7"]["text"]
    keyframes = len(shot.keys() & {"first_frame", "last_frame"})
    assert set(re.findall(r"Picture (\d)", text)) == {str(n + 1) for n in range(keyframes)}


@pytest.mark.usefixtures("example_models")
def test_every_size_that_a_chain_reports_is_the_one_that_renders(server):
    prompt = shrunk(api_form("extend"))
    prompt["8"]["inputs"] |= {"width": 0, "height": 0}
    run = server.run(prompt)
    assert "96×64, 22 frames" in run.notes("10")
    assert set(re.findall(r"\d+×\d+", json.dumps(run.outputs, ensure_ascii=False))) == {"96×64"}


@pytest.mark.usefixtures("example_models")
def test_refine_says_on_its_node_that_the_shape_changed(server):
    prompt = shrunk(api_form("refine"))
    prompt["2"]["inputs"]["num_frames"] = 5
    prompt["7"] = {"class_type": "PreviewAny", "inputs": {"source": ["8", 1]}}
    assert "96×64 becomes 128×96" in server.run(prompt).notes("8")


@pytest.mark.slow
@pytest.mark.usefixtures("example_models")
@pytest.mark.parametrize("name", ["bridge", "retake", "redo"])
def test_a_trim_is_checked_before_sampling_against_the_length_that_the_result_gets(server, name):
    prompt = shrunk(api_form(name))
    ((key, save),) = nodes_of(prompt, "SaveVideo").items()
    decode = prompt[save["video"][0]]["inputs"]
    for sampler in nodes_of(prompt, "H3PackSampler").values():
        sampler["seed"] = 30  # which no other test has cached
    decode["trim_to"] = 100
    (seconds,) = re.findall(r"would last ([\d.]+) s", server.attempt(prompt).error)
    decode["trim_to"] = 0
    with av.open(server.saved(server.run(prompt), key)) as file:
        picture = file.streams.video[0]
        assert float(picture.duration * picture.time_base) == pytest.approx(float(seconds), abs=0.002)
