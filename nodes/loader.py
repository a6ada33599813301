from comfy_api.latest import io

from ..h3.checkpoints.folders import CheckpointFolder
from ..h3.checkpoints.parts import check_fit
from .host.catalogue import TINY, checkpoint_folders, find_checkpoint
from .host.clip import load_clip
from .host.model import load_model
from .host.vae import HostedAudioVae, HostedVideoVae
from .schema import CATEGORY, output

NODE_ID = "H3PackLoader"
VAE_SLOTS = {2: "video", 3: "audio"}
FROM_FOLDER = "from the model's folder"


class Loader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id=NODE_ID,
            display_name="H3 Loader",
            category=CATEGORY,
            description="Loads MiniMax H3's model, text encoder and two VAEs.",
            inputs=[
                io.Combo.Input("diffusion_model", [*checkpoint_folders(), TINY], tooltip="The model."),
                io.Combo.Input("text_encoder", [FROM_FOLDER], tooltip="Qwen3-VL-32B."),
                io.Combo.Input("video_vae", [FROM_FOLDER], tooltip="H3's video VAE."),
                io.Combo.Input("audio_vae", [FROM_FOLDER], tooltip="H3's audio VAE."),
            ],
            outputs=[
                io.Model.Output("model"),
                io.Clip.Output("clip"),
                io.Vae.Output("vae"),
                io.Vae.Output("audio_vae"),
            ],
        )

    @classmethod
    def execute(cls, diffusion_model: str, text_encoder: str, video_vae: str, audio_vae: str) -> io.NodeOutput:
        folder = CheckpointFolder(find_checkpoint(diffusion_model))
        dit, qwen, video, audio = folder.dit(), folder.text_encoder(), folder.video_vae(), folder.audio_vae()
        check_fit(dit, qwen)
        notes = ["These weights are random: the picture and sound will be noise."] * (diffusion_model == TINY)
        return output(
            load_model(dit), load_clip(qwen), HostedVideoVae(video), HostedAudioVae(audio), notes=notes
        )


NODES = [Loader]
