"""One small request, rendered by the server or by the command line."""

from safetensors.torch import load

from comfyui_h3.harness.graphs import command_line_flags

from .command import h3

# The request of `clip_graph` and `command_line_flags`, as keywords of `H3Pipeline.generate`.
SMALL_CLIP = {
    "width": 96,
    "height": 64,
    "num_frames": 22,
    "seed": 7,
    "steps": 3,
    "allow_untrained_length": True,
}


def probed_latents(server, run, node="probe"):
    probed = server.probed(run, node)
    return probed["video"], probed["audio"]


def server_latents(server, graph):
    return probed_latents(server, server.run(graph))


def saved_latents(path):
    saved = load(path.read_bytes())
    return saved["video"], saved["audio"]


def command_line_latents(model, folder, **changes):
    outputs = [f"--output={folder / 'out.png'}", f"--save-latents={folder / 'latents'}"]
    h3("generate", f"--model={model}", *outputs, *command_line_flags(**changes))
    return saved_latents(folder / "latents")
