"""What a node can learn of the prompt that it is part of."""

from typing import Any


def source_of(hidden: Any, name: str) -> tuple[str, int] | None:
    """The class and output slot of the node that feeds this input."""
    link = (hidden.prompt or {}).get(hidden.unique_id, {}).get("inputs", {}).get(name)
    if not isinstance(link, list) or link[0] not in hidden.prompt:
        return None
    return hidden.prompt[link[0]]["class_type"], link[1]
