"""Masks as segmenters and paint programs write them give the edit that a clean white one gives."""

import tracemalloc
from contextlib import suppress
from fractions import Fraction

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageFilter

from comfyui_h3 import H3Error
from comfyui_h3.h3.diffusion.geometry import Canvas, ClipShape
from comfyui_h3.h3.media.files import read_media
from comfyui_h3.h3.media.pictures import Picture
from comfyui_h3.h3.media.video import video_from_pictures
from comfyui_h3.h3.pipeline.deliver.outputs import check_outputs
from comfyui_h3.h3.pipeline.placements.edit_plan import Editing, plan_edit
from comfyui_h3.h3.request.edit import video_source
from comfyui_h3.h3.request.edit_mask import mask_rows, read_mask
from comfyui_h3.h3.request.request import EditRequest, given_media, paths_in
from comfyui_h3.harness.media_files import LOSSLESS, write_video
from comfyui_h3.harness.pictures import picture, saved

WIDTH, HEIGHT = 192, 128
CANVAS = Canvas(WIDTH, HEIGHT)
BLACK, WHITE, RED, BLUE, CLEAR = (0, 0, 0), (255, 255, 255), (255, 0, 0), (0, 0, 255), (0, 0, 0, 0)
# The first eight colours of DAVIS's palette. The last is grey.
OBJECTS = [(128 * (n & 1), 64 * (n & 2), 32 * (n & 4)) for n in range(8)]
Y, X = np.mgrid[:HEIGHT, :WIDTH]
DISC = np.hypot(Y - 48, X - 60) < 24  # in 3×2 rows
BOX = (Y > 100) & (Y < 120) & (X > 135) & (X < 180)
BOTH = DISC + 2 * BOX


def still_source(count=22, rate=24):
    frame = Picture("The source", Image.new("RGB", (WIDTH, HEIGHT)))
    return video_source(video_from_pictures(lambda index: frame, count, Fraction(rate), frame.name))


def plan(mask, source=None, **asked):
    return plan_edit(
        Editing(source or still_source(), mask=read_mask(mask), **asked), ClipShape(CANVAS, 124), None
    )


def note(edit):
    (line,) = (line for line in edit.notes if line.startswith("The mask is read"))
    return line


def pooled(mask, source):
    return mask_rows(read_mask(mask), CANVAS, source.size, source, (0, float(source.seconds))).rows


def rows_of(levels):
    """The rows that a plain mask touches, worked out apart from the pack."""
    levels = levels * 255 if levels.dtype == bool else levels
    return levels.reshape(*levels.shape[:-2], HEIGHT // 32, 32, WIDTH // 32, 32).max((-3, -1))


def painted(labels, *colours):
    return np.array(colours, np.uint8)[labels.astype(int)]


def drawn(labels, *colours):
    return Image.fromarray(painted(labels, *colours))


def indexed(labels, colours=OBJECTS):
    image = Image.fromarray(labels.astype(np.uint8))
    image.putpalette(np.ravel(colours).tolist())
    return image


def erased(image, hole, keeps_colours=True):
    pixels = np.array(image.convert("RGBA"))
    pixels[hole, 3 if keeps_colours else slice(None)] = 0
    return Image.fromarray(pixels)


def transparent_index(labels):
    image = indexed(labels, [WHITE, BLUE])
    image.info["transparency"] = 0
    return image


def moving(count):
    """A square that is in another row in each frame. It is absent from the first, and fills the second."""
    masks = np.zeros((count, HEIGHT, WIDTH), bool)
    for index, mask in enumerate(masks):
        top, left = 32 * (index % 4) + 8, 32 * (index // 4 % 6) + 8
        mask[top : top + 16, left : left + 16] = True
    masks[0], masks[1] = False, True
    return masks


def folder_of(folder, images, name="{}.png", numbers=None):
    folder.mkdir(exist_ok=True)
    for number, image in zip(numbers or range(len(images)), images, strict=True):
        image.save(folder / name.format(number))
    return folder


PHOTO = picture(WIDTH, HEIGHT)
CARTOON = drawn(DISC + 2 * (Y > 90), (90, 160, 230), (250, 220, 0), (30, 140, 40))
STILLS = {
    "SAM 2's palette": (indexed(DISC), DISC, "numbered objects"),
    "its grey object": (indexed(7 * DISC), DISC, "numbered objects"),
    "its several objects": (indexed(DISC + 7 * BOX), BOTH, "numbered objects"),
    "another palette": (indexed(BOTH, [BLACK, (31, 119, 180), (255, 127, 14)]), BOTH, "colours on black"),
    "a palette that starts with white": (indexed(~DISC, [WHITE, BLACK]), DISC, "white on black"),
    "red": (drawn(DISC, BLACK, RED), DISC, "colours on black"),
    "dark red": (drawn(DISC, BLACK, OBJECTS[1]), DISC, "colours on black"),
    "navy in white": (drawn(DISC + 1 * (X < 96), BLACK, WHITE, (0, 0, 64)), X < 96, "colours on black"),
    "all red": (drawn(X >= 0, BLACK, RED), X >= 0, "colours on black"),
    "1 bit": (Image.fromarray(DISC), DISC, "white on black"),
    "0 and 1": (Image.fromarray(DISC.astype(np.uint8)), DISC, "numbered objects"),
    "0 and 1 in RGB": (drawn(DISC, BLACK, (1, 1, 1)), DISC, "numbered objects"),
    "0 to 2 in 16 bits": (Image.fromarray(BOTH.astype(np.uint16)), BOTH, "numbered objects"),
    "0 and 255 in 16 bits": (Image.fromarray(DISC * np.uint16(255)), DISC, "numbered objects"),
    "0, 3 and 26": (Image.fromarray(painted(BOTH, 0, 3, 26)), BOTH, "numbered objects"),
    "white paint": (drawn(DISC, CLEAR, (*WHITE, 255)), DISC, "paint on transparency"),
    "white paint all round": (drawn(~DISC, CLEAR, (*WHITE, 255)), ~DISC, "paint on transparency"),
    "a white matte": (drawn(DISC, (255, 0), (255, 255)), DISC, "paint on transparency"),
    "red paint": (drawn(DISC, (*WHITE, 0), (*RED, 255)), DISC, "paint on transparency"),
    "a tinted overlay": (drawn(DISC, (30, 144, 255, 0), (30, 144, 255, 153)), DISC, "paint on transparency"),
    "two paints": (drawn(BOTH, CLEAR, (*RED, 255), (*BLUE, 255)), BOTH, "paint on transparency"),
    "a transparent index": (transparent_index(DISC), DISC, "paint on transparency"),
    "the mask editor's photo": (erased(PHOTO, DISC), DISC, "transparent part is edited"),
    "the mask editor's product on white": (
        erased(drawn(DISC, WHITE, (40, 90, 160)), DISC),
        DISC,
        "transparent",
    ),
    "an erased photo": (erased(PHOTO, DISC, False), DISC, "transparent part is edited"),
    "an erased grey photo": (erased(PHOTO.convert("L"), DISC, False), DISC, "transparent part is edited"),
    "an erased background": (erased(PHOTO, ~DISC, False), ~DISC, "transparent part is edited"),
    "an erased cartoon": (erased(CARTOON, BOX, False), BOX, "transparent part is edited"),
    "the mask editor's cartoon": (erased(CARTOON, X < 32), X < 32, "transparent part is edited"),
    "a cartoon's figure": (erased(CARTOON, ~DISC), ~DISC, "transparent part is edited"),
    "erased black": (drawn(DISC, (*BLACK, 255), CLEAR), DISC, "transparent part is edited"),
    "white and erased": (drawn(BOTH, (*BLACK, 255), CLEAR, (*WHITE, 255)), BOTH, "white or transparent"),
}


@pytest.mark.parametrize("name", STILLS)
def test_one_picture_edits_what_it_marks_and_the_note_says_how(tmp_path, name):
    image, marked, words = STILLS[name]
    marked = marked > 0
    for given in saved(image, tmp_path / "m.png"), image:
        edit = plan(given)
        assert (edit.rows == rows_of(marked)).all()
        assert words in note(edit) and f"covers {marked.mean():.0%} of the picture" in note(edit)


@pytest.mark.parametrize("kind", [np.uint8, np.uint16, np.int32, np.int64, torch.uint8, torch.int64])
def test_arrays_of_objects_numbers(kind):
    labels = moving(22) * np.arange(22)[:, None, None].clip(0, 3)
    labels = torch.from_numpy(labels).to(kind) if isinstance(kind, torch.dtype) else labels.astype(kind)
    for given in labels, list(labels), labels[:, None]:
        assert np.array_equal(pooled(given, still_source()), rows_of(moving(22)))
    assert (plan(labels[5]).rows == rows_of(moving(22)[5])).all()


def test_numbers_as_load_image_gives_them_and_a_list_of_booleans():
    assert (plan(torch.from_numpy(BOTH)[None, ..., None] / 255).rows == rows_of(BOTH > 0)).all()
    assert np.array_equal(pooled(list(moving(22)), still_source()), rows_of(moving(22)))


@pytest.mark.parametrize("colour", [RED, BLUE, OBJECTS[1], OBJECTS[2], WHITE])
def test_smooth_or_compressed_edges_add_no_rows(tmp_path, colour):
    near_rows = np.hypot(Y - 48, X - 64) < 14  # 2 pixels from the rows above and below
    image = drawn(near_rows, BLACK, colour)
    smooth = image.resize((4 * WIDTH, 4 * HEIGHT), Image.Resampling.LANCZOS)
    video = write_video(tmp_path / "m.mp4", [np.asarray(image)] * 22)
    for given in saved(image, tmp_path / "m.jpg", quality=60), saved(smooth, tmp_path / "m.png"), video:
        edit = plan(given)
        assert (edit.rows[:7] == rows_of(near_rows)).all()
        assert "covers 2%" in note(edit) or "covers 3%" in note(edit)


GREYS = {
    "grey": (Image.fromarray(DISC * np.uint8(128)), 128),
    "a tenth": (Image.fromarray(DISC * np.uint8(26)), 26),
    "a grey palette": (indexed(DISC, [BLACK, (128, 128, 128)]), 128),
    "16 bits": (Image.fromarray(DISC * np.uint16(32768)), 128),
    "floats": (DISC * 0.2, 51),
    "thin white paint": (drawn(DISC, CLEAR, (*WHITE, 128)), 128),
    "grey paint": (drawn(DISC, CLEAR, (128, 128, 128, 255)), 128),
    "half erased": (Image.fromarray(np.dstack([PHOTO, painted(DISC, 255, 127)])), 128),
}


@pytest.mark.parametrize("name", GREYS)
def test_grey_lowers_the_strength(name):
    given, level = GREYS[name]
    edit = plan(given)
    assert (edit.rows == rows_of(DISC * level)).all() and f"at most {level / 255:.0%} of its" in note(edit)


def test_a_soft_dark_brush_is_not_taken_for_objects_numbers():
    soft = Image.fromarray(DISC * np.uint8(50)).filter(ImageFilter.GaussianBlur(8))
    levels = rows_of(np.asarray(soft))
    assert (plan(soft).rows == levels * (levels > 16)).all()


REFUSED = {
    "black paint": (drawn(DISC, CLEAR, (*BLACK, 255)), "black on transparency"),
    "black and red paint": (drawn(BOTH, CLEAR, (*RED, 255), (*BLACK, 255)), "black on transparency"),
    "red with a hole": (drawn(~DISC, CLEAR, (*RED, 255)), "or a drawing"),
    "a cartoon without its sky": (erased(CARTOON, (Y <= 90) & ~DISC), "or a drawing"),
    "a smooth figure": (
        erased(CARTOON.filter(ImageFilter.GaussianBlur(1.2)), np.hypot(Y - 48, X - 60) > 44, False),
        "or a drawing",
    ),
    "an empty layer": (drawn(X < 0, CLEAR), "wholly transparent"),
    "a photo": (PHOTO, "photo with nothing erased"),
    "red on white": (drawn(DISC, WHITE, RED), "no black"),
    "matplotlib's colours": (drawn(DISC, (68, 1, 84), (253, 231, 36)), "no black"),
    "no object": (indexed(X < 0), "is empty"),
    "video's black": (np.full((HEIGHT, WIDTH), 16, np.uint8), "is empty"),
    "dark noise": (np.random.default_rng(0).integers(0, 4, DISC.shape, np.uint8), "is empty"),
    "a low probability": (DISC * 0.01, "is empty"),
    "no frames": ([], "no frames"),
    "logits": (DISC * 20.0 - 10, "values from -10 to 10"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_mask_that_is_unclear_or_edits_nothing_is_refused(name):
    given, words = REFUSED[name]
    with pytest.raises(H3Error, match=words):
        plan(given)


def test_numbers_that_a_jpeg_has_blurred_are_refused(tmp_path):
    with pytest.raises(H3Error, match="need a PNG"):
        plan(saved(Image.fromarray(DISC.astype(np.uint8)), tmp_path / "m.jpg"))


def test_a_compressed_video_of_paint_is_never_read_inside_out(tmp_path):
    def video(mask):
        frames = [painted(mask, CLEAR, (*RED, 255))] * 3
        return write_video(tmp_path / "m.webm", frames, codec="libvpx-vp9", pixels="yuva420p")

    large, small = (np.hypot(Y - 63, X - 95) < radius for radius in (56, 8))
    assert (pooled(video(large), still_source(3)) == rows_of(large)).all()
    with suppress(H3Error):  # so little is left of its colour that it may be refused
        assert (pooled(video(small), still_source(3)) == rows_of(small)).all()


def test_a_turned_mask_is_upright_and_keeps_its_transparency(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    layer = drawn(DISC[::-1, ::-1], CLEAR, (*WHITE, 255))
    video = write_video(
        tmp_path / "m.mov", [np.asarray(layer)] * 22, codec="qtrle", pixels="argb", rotation=180
    )
    for given in saved(layer, tmp_path / "m.png", exif=exif), video:
        edit = plan(given)
        assert (edit.rows == rows_of(DISC)).all() and any("The mask: turned" in line for line in edit.notes)


def test_the_note_counts_only_the_frames_that_are_edited():
    masks = np.zeros((48, HEIGHT, WIDTH), bool)
    masks[:17, :, :48], masks[17:] = True, True
    assert "covers 25% of the picture, and 33%" in note(plan(masks, still_source(48), end_time=0.7))
    assert "covers under 1%" in note(plan((X == 5) & (Y == 5)))


@pytest.mark.parametrize(
    "draw",
    [
        indexed,
        lambda mask: Image.fromarray(mask.astype(np.uint16)),
        lambda mask: drawn(mask, BLACK, RED),
        lambda mask: drawn(mask, CLEAR, (*WHITE, 255)),
        lambda mask: drawn(mask, CLEAR, (*RED, 255)),
        lambda mask: erased(PHOTO, mask),
    ],
    ids=["palette", "numbers", "red", "white paint", "red paint", "erased"],
)
def test_frames_that_the_object_is_absent_from_or_fills_are_read_like_the_rest(tmp_path, draw):
    folder = folder_of(tmp_path, [draw(mask) for mask in moving(6)])
    assert np.array_equal(pooled(folder, still_source(6)), rows_of(moving(6)))


@pytest.mark.parametrize(
    ("name", "first", "pattern"),
    [("{:05}.png", 0, "%05d.png"), ("m_{:04}.png", 1, "m_%04d.png"), ("cam2_{}_.PNG", 1, "cam2_%d_.PNG")],
)
def test_a_folder_or_a_pattern_is_read_in_order_and_never_replaced(tmp_path, name, first, pattern):
    folder = folder_of(tmp_path / "m", [*map(indexed, moving(12))], name, range(first, first + 12))
    for other in "Thumbs.db", "desktop.ini", ".DS_Store", f"._{name.format(1)}", "scores.json":
        (folder / other).write_bytes(b"\0other")
    for given in folder, str(folder / pattern):
        assert np.array_equal(pooled(given, still_source(12)), rows_of(moving(12)))
        inputs = list(paths_in(given_media(EditRequest("v.mp4", "Rain.", mask=given))))
        for output in name.format(first), name.format(first + 11), pattern:
            with pytest.raises(H3Error, match="overwrite"):
                check_outputs(folder / output, inputs=inputs)
        check_outputs(folder / "out.mp4", inputs=inputs)


def test_numbers_that_skip_are_refused_unless_each_frame_has_a_mask(tmp_path):
    folder = folder_of(tmp_path, [*map(indexed, moving(6))], numbers=[0, 1, 2, 5, 6, 7])
    assert np.array_equal(pooled(folder, still_source(6)), rows_of(moving(6)))
    for asked in {}, {"end_time": 0.25}:
        with pytest.raises(H3Error, match=r"6 frames, whose numbers skip from 2.png to 5.png.*source's 8"):
            plan(folder, still_source(8), **asked)


@pytest.mark.parametrize(
    ("names", "given", "words"),
    [
        ([], "", "has no pictures"),
        (["001/0.png", "002/0.png"], "", "Name one of those, such as .*001"),
        (["0.png", "1.png", "0.jpg"], "", "not of one numbered series"),
        (["1.png", "01.png"], "", "not of one numbered series"),
        (["f0_o1.png", "f0_o2.png", "f1_o1.png"], "", "not of one numbered series"),
        (["m_01.png", "m_02.png"], "m_%04d.png", "no file fits"),
    ],
)
def test_files_that_are_not_one_series_are_refused(tmp_path, names, given, words):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        PHOTO.save(tmp_path / name)
    with pytest.raises(H3Error, match=words):
        read_mask(tmp_path / given)


def test_a_damaged_frame_is_named(tmp_path):
    folder = folder_of(tmp_path, [*map(indexed, moving(6))])
    (folder / "3.png").write_bytes((folder / "3.png").read_bytes()[:-40])
    with pytest.raises(H3Error, match=r"3\.png is damaged"):
        read_mask(folder)


@pytest.mark.parametrize("name", ["m.tif", "m.webp", "m.gif", "m.png"])
def test_each_picture_of_a_stack_or_an_animation_is_a_frame(tmp_path, name):
    first, *others = (drawn(mask, BLACK, RED) for mask in moving(6))
    first.save(tmp_path / name, save_all=True, append_images=others, lossless=True, duration=100)
    assert np.array_equal(pooled(tmp_path / name, still_source(6)), rows_of(moving(6)))


def test_71_masks_fit_a_video_that_dropped_one_of_72_frames(tmp_path):
    times = [Fraction(index, 24) for index in range(72) if index != 30]
    path = write_video(tmp_path / "v.mp4", np.zeros((71, HEIGHT, WIDTH, 3), np.uint8), times=times)
    source, masks = video_source(read_media(path, "The source")), moving(71)
    held = rows_of(masks)[[*range(30), *range(29, 71)]]
    assert np.array_equal(pooled(masks, source), held)
    assert np.array_equal(pooled(moving(72), source), rows_of(moving(72)))  # as FFmpeg extracts its frames
    in_range = mask_rows(read_mask(masks[24:47]), CANVAS, source.size, source, (1.0, 2.0))
    assert in_range.first == 24 and np.array_equal(in_range.rows, held[24:48])
    with pytest.raises(H3Error, match=r"has 70 frames.* source's 71 frames"):
        pooled(masks[:70], source)


@pytest.mark.parametrize("rate", [29, 8])
@pytest.mark.parametrize("at_a_time", [1, 2])  # the model sees all frames at 29.97 fps, and half at 59.94
def test_a_mask_for_each_frame_is_paired_whatever_its_stated_rate(tmp_path, rate, at_a_time):
    source, masks = still_source(60, Fraction(30_000, 1001) * at_a_time), moving(60)
    path = write_video(tmp_path / "m.mkv", painted(masks, BLACK, WHITE), rate, **LOSSLESS)
    expected = rows_of(masks).reshape(-1, at_a_time, 4, 6).max(1)
    assert np.array_equal(pooled(path, source), expected)
    assert "one frame for each of the source's 60" in note(plan(path, source))


def test_a_mask_as_long_as_the_source_at_another_rate_goes_by_its_times(tmp_path):
    frames = painted(moving(6), BLACK, WHITE)
    for given in write_video(tmp_path / "m.mkv", frames, 12, **LOSSLESS), (frames, 12):
        assert np.array_equal(pooled(given, still_source(12)), rows_of(moving(6)).repeat(2, 0))


def test_memory_does_not_hold_a_long_masks_pixels(tmp_path):
    peaks = []
    for count in 10, 60:
        folder = folder_of(tmp_path / str(count), [indexed(DISC).resize((768, 512))] * count)
        source = still_source(count)
        tracemalloc.start()
        pooled(folder, source)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 768 * 512  # one more frame


@pytest.mark.parametrize(("name", "levels"), [("clipspace-mask-1.png", [255, 127]), ("own.png", [178, 89])])
def test_one_stroke_of_the_mask_editors_brush_has_full_strength(tmp_path, name, levels):
    painted = picture(96, 64).convert("RGBA")
    alpha = np.full((64, 96), 255, np.uint8)
    alpha[8:24, 8:24], alpha[8:24, 40:56] = 255 - 178, 255 - 89
    painted.putalpha(Image.fromarray(alpha))
    painted.save(path := tmp_path / name)
    for mask in read_mask(path), read_mask(1 - alpha / 255, path):  # the second as Load Image gives it
        assert mask.style.levels(next(mask.frames.read()))[16, [16, 48, 80]].tolist() == [*levels, 0]
