import sys

from comfyui_h3.h3.base.translation import LOCALES

from .catalogues import faults, update, write_template
from .finding import find_messages

messages = find_messages(LOCALES.parent)
write_template(LOCALES / "messages.pot", messages)
for path in LOCALES.glob("*/messages.po"):
    update(path, messages)
sys.exit("\n".join(faults(LOCALES, messages)) or None)
