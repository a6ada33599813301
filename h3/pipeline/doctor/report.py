"""The doctor's report: its findings, the files to download, and their form as text and as JSON."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ...base.version import VERSION
from ...weights.downloads import LICENCE, Download

Status = Literal["problem", "warning", "ok"]


class Finding(NamedTuple):
    """What one check found. A problem or a warning has a remedy, and may have commands that carry it out."""

    check: str
    status: Status
    text: str
    remedy: str = ""
    commands: tuple[str, ...] = ()

    @property
    def line(self) -> str:
        advice = f"{self.text} {self.remedy}"
        if self.status == "problem":
            return f"Problem: {advice}"
        if self.status == "warning":
            return f"Warning: {advice}"
        return self.text


class Wanted(NamedTuple):
    """A file that the user lacks. One that H3 can run without has a `purpose`, which says what it is for."""

    file: Download
    purpose: str = ""

    @property
    def is_needed(self) -> bool:
        return not self.purpose

    @property
    def line(self) -> str:
        file = f"{self.file.target} ({size_text(self.file.size or 0)})"
        return file if self.is_needed else f"{file}: {self.purpose}"


@dataclass
class DoctorReport:
    """All that the doctor found. As a string, it is the text to paste into a bug report."""

    findings: list[Finding] = field(default_factory=list)
    downloads: list[Wanted] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)  # the findings' numbers, for scripts

    @property
    def healthy(self) -> bool:
        """Whether no problem was found. Warnings do not count."""
        return not self._with("problem")

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def lines(self) -> list[str]:
        """Returns the report's entries: what is wrong, then what to download, and then what is well."""
        problems, warnings = self._with("problem"), self._with("warning")
        lines = [
            f"H3 Pack {VERSION} checked this install. Problems: {len(problems)}. Warnings: {len(warnings)}."
        ]
        # A finding's commands stay in its entry, since the canvas may put entries in another order.
        lines += ["\n".join([finding.line, *finding.commands]) for finding in problems + warnings]
        if any(finding.commands for finding in self.findings):
            lines.append(
                "In these commands, python is the one that runs H3 Pack. ComfyUI's portable build has it in "
                "the folder python_embeded."
            )
        return [*lines, *self._download_lines(), *(finding.line for finding in self._with("ok"))]

    def commands(self, needed: bool) -> list[str]:
        """Returns the commands that download the files which H3 needs, or else the optional ones."""
        return [wanted.file.command for wanted in self.downloads if wanted.is_needed == needed]

    def to_json(self) -> dict[str, Any]:
        downloads = [
            {
                "name": wanted.file.name,
                "folder": wanted.file.folder,
                "bytes": wanted.file.size,
                "url": wanted.file.url,
                "command": wanted.file.command,
                "needed": wanted.is_needed,
            }
            for wanted in self.downloads
        ]
        return {
            "version": VERSION,
            "healthy": self.healthy,
            "findings": [finding._asdict() for finding in self.findings],
            "downloads": downloads,
            "licence": LICENCE,
            **self.figures,
            "report": str(self),
        }

    def _with(self, status: Status) -> list[Finding]:
        return [finding for finding in self.findings if finding.status == status]

    def _download_lines(self) -> Iterator[str]:
        if not self.downloads:
            return
        yield (
            f"H3's files come under the MiniMax H3 Community License Agreement. Read it first, at {LICENCE} "
            "(it reportedly grants no rights in the EU, the UK, South Korea or the USA)."
        )
        needed = [wanted for wanted in self.downloads if wanted.is_needed]
        if needed:
            total = size_text(sum(wanted.file.size or 0 for wanted in needed))
            yield f"H3 needs these files, {total} in all, which suit any card from 8 GB on:"
            yield from (wanted.line for wanted in needed)
            yield "To download them, run these commands in the models folder. If one stops, run it again."
            yield from self.commands(needed=True)
        if len(needed) < len(self.downloads):
            yield "These files are optional. To download one, run the command below it in the models folder."
            for wanted in self.downloads:
                if not wanted.is_needed:
                    yield from (wanted.line, wanted.file.command)


def size_text(size: int) -> str:
    """Words a file's size in decimal units, as download pages do."""
    if size >= 1e8:
        return f"{size / 1e9:.1f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"
