"""Every API example runs on a real server, to a file that plays."""

import av
import pytest
from PIL import Image

from support.examples import EXAMPLES, NAMES, api_form, canvas_form, example_models, shrunk  # noqa: F401


def nodes_of(prompt, kind):
    return {key: node["inputs"] for key, node in prompt.items() if node["class_type"] == kind}


def check_video(path, shot):
    with av.open(path) as file:
        frames = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
    with av.open(path) as file:
        sound = [frame.to_ndarray() for frame in file.decode(audio=0)]
    # An example may go on to lengthen or enlarge its shot.
    height, width, _ = frames[0].shape
    assert len(frames) >= shot["num_frames"] and width >= shot["width"] and height >= shot["height"]
    assert all(frame.std() > 1 for frame in frames)
    assert sum(part.shape[1] for part in sound) / 32_000 == pytest.approx(len(frames) / 24, abs=0.05)
    assert all(part.shape[0] == 2 for part in sound) and any(part.any() for part in sound)


def check_image(path, shot):
    with Image.open(path) as image:
        assert image.size == (shot["width"], shot["height"])
        assert image.convert("L").entropy() > 1


@pytest.mark.usefixtures("example_models")
@pytest.mark.parametrize("name", NAMES)
def test_example_runs_to_a_playable_file(server, name):
    prompt = shrunk(api_form(name))
    run = server.run(prompt)
    shot = next(iter(nodes_of(prompt, "H3PackShot").values()))
    videos, images = nodes_of(prompt, "SaveVideo"), nodes_of(prompt, "SaveImage")
    assert videos or images
    for key in videos:
        check_video(server.saved(run, key), shot)
    for key in images:
        check_image(server.saved(run, key), shot)


def test_text_to_a_saved_video_takes_seven_nodes():
    prompt = api_form("text_to_video")
    assert len(prompt) == 7 and nodes_of(prompt, "SaveVideo")


@pytest.mark.parametrize("name", NAMES)
def test_example_has_a_thumbnail_and_a_link_for_each_model_file(name):
    with Image.open(EXAMPLES / f"{name}.jpg") as thumbnail:
        assert thumbnail.format == "JPEG"
    for node in canvas_form(name)["nodes"]:
        if node["type"] in ("H3PackLoader", "UNETLoader", "H3PackLora"):
            files = [value for value in node["widgets_values"] if str(value).endswith(".safetensors")]
            links = node["properties"].get("models", [])
            assert [link["url"].rpartition("/")[2] for link in links] == files
