"""H3 Doctor, the node that checks the install and names the files to download."""

from typing import Any

from comfy_api.latest import io

from ..h3.base.reporting import H3Error
from ..h3.weights.kinds import Kind
from ..h3.weights.opening import open_dit
from .host import catalogue
from .host.doctor import examine_host
from .loader import AUTOMATIC, NONE
from .schema import output, schema


class Doctor(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackDoctor",
            display_name="H3 Doctor",
            description="Checks the install, times the card, and names the files to download.",
            inputs=[
                io.Combo.Input(
                    "diffusion_model",
                    [AUTOMATIC, *catalogue.entries(Kind.DIT), catalogue.DEMO, NONE],
                    tooltip="The model to run once and compare with ComfyUI's own network. Automatic takes one "
                    "of yours, or else the demo model.",
                )
            ],
            outputs=[io.String.Output("report", tooltip="The report in English, without paths or prompts.")],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> object:
        return float("nan")  # never cached, since the user runs it again to see what a remedy has changed

    @classmethod
    def execute(cls, diffusion_model: str) -> io.NodeOutput:
        picked = None
        if diffusion_model not in (AUTOMATIC, NONE):
            picked = open_dit(catalogue.find(Kind.DIT, diffusion_model).path)
            if picked.config.is_image:
                raise H3Error("The doctor runs H3's video models, and this is H3-Image. Pick another.")
        report = examine_host(picked, runs_model=diffusion_model != NONE)
        result = output(str(report), notes=report.lines())
        # For the node's two buttons.
        result.ui |= {"report": [str(report)], "commands": report.commands(needed=True)}
        return result
