"""The doctor's checks in their order, for the command line, Python and the node alike."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch

from ...base.devices import current_device
from ...base.memory import empty_caches, is_out_of_memory
from ...base.reporting import Cancelled, H3Error
from ...weights.parts import DiTPart
from . import hardware, kernels, timing
from .files import Library, Stock, take_stock
from .privacy import impersonal, quoted
from .report import DoctorReport, Finding

# Runs a model, and reports on it. It is given the library's likeliest, or None if that has none.
CheckModel = Callable[[DiTPart | None], Iterable[Finding]]


def examine(
    report: DoctorReport, device: torch.device, dtype: torch.dtype, library: Library, check_model: CheckModel
) -> None:
    """Adds to a report all the checks that need PyTorch. One that fails is reported, and the others go on."""
    findings, figures = report.findings, report.figures
    stock, has_room, has_int8 = Stock(), False, False
    findings += [hardware.check_pytorch(device), hardware.check_ram()]
    with _reporting_failure("files", report):
        stock = take_stock(library)
        findings += stock.findings
    report.downloads, part = stock.downloads, next(iter(stock.dits), None)

    with torch.no_grad(), current_device(device):
        with _reporting_failure("card", report):
            findings += hardware.check_card(device, dtype)
            room = hardware.room_for(part, device, dtype)
            findings += hardware.check_room(room)
            figures["blocks"] = room._asdict()
            has_room = hardware.room_for(None, device, dtype).fits
        with _reporting_failure("kernels", report):
            obstacles = kernels.try_kernels(device, dtype, stock.dits)
            findings += kernels.check_kernels(obstacles)
            figures["kernels"] = {name: reason and impersonal(reason) for name, reason in obstacles.items()}
            has_int8 = obstacles["int8_attention"] is None
        with _reporting_failure("speed", report):
            timed = timing.time_block(device, dtype, device.type == "cuda" and has_room, has_int8)
            findings += timing.check_time(timed)
            figures["timing"] = timed._asdict()
        with _reporting_failure("forward", report):
            for finding in check_model(part):  # one by one, so that a failure keeps those before it
                findings.append(finding)
    empty_caches(device)


@contextmanager
def _reporting_failure(check: str, report: DoctorReport) -> Iterator[None]:
    """Turns a check's exception into a problem in the report, since a traceback is full of paths."""
    try:
        yield
    except Cancelled:
        raise
    except Exception as error:
        remedy = "Update the card's driver and ComfyUI, and send us this report if that does not help."
        if is_out_of_memory(error):
            remedy = "Close other programs, and run the doctor again."
        elif isinstance(error, H3Error | OSError):
            remedy = "Mend that, and run the doctor again."
        text = f"The check `{check}` could not finish ({quoted(error)})."
        report.findings.append(Finding(check, "problem", text, remedy))
