"""API prompts on the tiny model, with nodes named by their role."""

TINY = "tiny test model (random weights: makes noise)"
FROM_FOLDER = "from the model's folder"
PROMPT = "A kite over a beach. <d>[English] Hi.</d>"


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


def clip_graph(**changes):
    """Text to a probed latent, on a small canvas. Each keyword updates that node's inputs, or adds a node."""
    parts = dict.fromkeys(("text_encoder", "video_vae", "audio_vae"), FROM_FOLDER)
    size = {"width": 96, "height": 64, "num_frames": 22, "aspect_ratio": "16:9", "megapixels": 0}
    graph = {
        "loader": node("H3PackLoader", diffusion_model=TINY, **parts),
        "shot": node("H3PackShot", **size, allow_untrained_length=True),
        "text": node("H3PackTextEncode", clip=["loader", 1], shot=["shot", 0], prompt=PROMPT),
        "conditioning": node(
            "H3PackConditioning", text=["text", 0], vae=["loader", 2], audio_vae=["loader", 3]
        ),
        "sampler": node(
            "H3PackSampler",
            model=["loader", 0],
            positive=["conditioning", 0],
            latent=["conditioning", 1],
            seed=7,
            steps=3,
        ),
        "probe": node("Probe", value=["sampler", 0]),
    }
    for name, change in changes.items():
        if change is None:
            del graph[name]
        elif "class_type" in change:
            graph[name] = change
        else:
            graph[name]["inputs"] |= change
    return graph


def with_keyframes(**changes):
    keyframes = {"first_frame": ["first", 0], "last_frame": ["last", 0]}
    return clip_graph(
        first=node("LoadImage", image="first_frame.png"),
        last=node("LoadImage", image="last_frame.png"),
        shot=keyframes | changes.pop("shot", {}),
        **changes,
    )


def saving_video(samples="sampler"):
    return {
        "decode": node("H3PackDecode", samples=[samples, 0], vae=["loader", 2], audio_vae=["loader", 3]),
        "save": node("SaveVideo", video=["decode", 0], filename_prefix="clip", format="auto", codec="auto"),
    }


def command_line_flags(**changes):
    """`h3 generate`'s flags for the request of `clip_graph`."""
    flags = {"prompt": PROMPT, "width": 96, "height": 64, "frames": 22, "seed": 7, "steps": 3} | changes
    given = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items() if value is not None]
    return ["--allow-untrained-length", *given]
