"""The nodes that keep a film's latents in a file: H3 Save Latent and H3 Load Latent."""

from dataclasses import replace

from comfy_api.latest import io

from ..h3.media import film_clips
from ..h3.pipeline.deliver.latent_file import load_film, save_film, saving_notes
from ..h3.request.request import Delivery
from .host import storage
from .host.data import Latent, finished_film, to_latent
from .host.results import saved_result
from .schema import fingerprint, next_missing, option_inputs, output, schema, verdict


class SaveLatent(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackSaveLatent",
            display_name="H3 Save Latent",
            description="Saves picture and sound latents exactly, for H3 Load Latent or `h3 decode`.",
            inputs=[
                io.Latent.Input("samples", lazy=True, tooltip="The sampled latent."),
                io.String.Input(
                    "filename_prefix", default="latents/H3", tooltip="Its name in the output folder."
                ),
                *option_inputs(
                    Delivery,
                    ["metadata"],
                    optional=True,
                    tooltip="Store each clip's prompt and settings in the file.",
                ),
            ],
            outputs=[io.Latent.Output("samples", tooltip="The same latent, passed on.")],
            is_output_node=True,
        )

    @classmethod
    def validate_inputs(cls, filename_prefix: str | None) -> bool | str:
        return filename_prefix is None or verdict(lambda: storage.check_prefix(filename_prefix))

    @classmethod
    def check_lazy_status(cls, samples: Latent | None, filename_prefix: str, **_: object) -> list[str]:
        storage.check_prefix(filename_prefix)
        return next_missing(samples=samples)

    @classmethod
    def execute(cls, samples: Latent, filename_prefix: str, metadata: bool = True) -> io.NodeOutput:
        film = finished_film(samples)
        size = film.canvas.width, film.canvas.height
        with storage.new_output_file(filename_prefix, *size, storage.LATENTS_SUFFIX) as path:
            save_film(film if metadata and storage.wants_metadata() else replace(film, settings={}), path)
        result = output(samples, notes=[f"Saved as {storage.output_name(path)}", *saving_notes(film)])
        result.ui["results"] = [saved_result(film, path)]
        return result


class LoadLatent(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackLoadLatent",
            display_name="H3 Load Latent",
            description="Opens latents from H3 Save Latent or from `h3 generate --save-latents`.",
            inputs=[
                io.Combo.Input(
                    "file", list(storage.latents_files()), tooltip="A file in the input or output folder."
                )
            ],
            outputs=[io.Latent.Output("samples", tooltip="The film, to decode, extend, redo or refine.")],
        )

    @classmethod
    def fingerprint_inputs(cls, file: str) -> object:
        return fingerprint(lambda: [storage.find_latents(file)], file)

    @classmethod
    def execute(cls, file: str) -> io.NodeOutput:
        film = load_film(storage.find_latents(file))
        return output(to_latent(film), notes=film_clips.describe(film))
