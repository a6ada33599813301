"""H3 Pack: MiniMax H3 video and sound for ComfyUI."""

WEB_DIRECTORY = "js"


def comfy_entrypoint() -> object:
    # Imported here so that the core and the command line work without ComfyUI.
    from .nodes import Extension

    return Extension()
