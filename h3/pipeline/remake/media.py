"""Finds the media that a clip was made with, by their names and digests, and opens them as they were used."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...base.reporting import H3Error
from ...media.files import Media, read_media, read_track
from ...media.film import MEDIA
from ...media.pictures import Picture
from ...media.series import series_files
from ...media.sound import Track
from ...media.video import Video
from ...request.media import Guide, Reference, ReferenceSize
from ..placements.media_record import FIRST_FRAME, GUIDE, LAST_FRAME, REFERENCE
from .passes import base_name
from .record import MASK, NEXT, SOUNDTRACK, SOURCE, Entry, media_digest

# The option that gives the media of each role. A task's own videos cannot be replaced.
OPTION_OF = {
    FIRST_FRAME: "first_frame",
    LAST_FRAME: "last_frame",
    REFERENCE: "references",
    GUIDE: "guides",
    SOUNDTRACK: "soundtrack",
}
_TITLES = {
    FIRST_FRAME: "the first frame",
    LAST_FRAME: "the last frame",
    REFERENCE: "a reference",
    GUIDE: "a guide",
    SOUNDTRACK: "the soundtrack",
    SOURCE: "the source video",
    NEXT: "the second video",
    MASK: "the mask",
}


class MediaFinder:
    """The search for a clip's media: among the files given, and in a few folders and their subfolders."""

    def __init__(self, folders: Sequence[Path], given: Iterable[Path] = ()) -> None:
        self.folders = list(dict.fromkeys(folder.absolute() for folder in folders if folder.is_dir()))
        self.found = {media_digest(path): path for path in given if path.exists()}

    def find_all(self, entries: Iterable[Entry], name: str) -> None:
        """Finds these media, or refuses with a list of all that are missing. `name` is the clip's file's."""
        missing = []
        for entry in entries:
            if entry["role"] not in OPTION_OF and "digest" not in entry:  # and no option could give it
                raise H3Error(
                    f"{name} cannot be made again from its settings, which name no file for "
                    f"{_TITLES[entry['role']]}. Repeat the edit, or open the file's workflow if it has one."
                )
            for part in (entry, entry["sound"]) if "sound" in entry else (entry,):
                if problem := self._find(part, _TITLES[entry["role"]]):
                    missing.append(problem)
        if missing:
            folders = ", ".join(map(str, self.folders))
            remedy = f"Put the files in one of these folders, or give the media again: {folders}"
            lines = [f"{name} was made with media that are not at hand.", *dict.fromkeys(missing), remedy]
            raise H3Error("\n".join(lines))

    def _find(self, entry: Entry, title: str) -> str | None:
        """Looks for one file, and returns what is wrong if it is not found."""
        if "digest" not in entry:
            return f"It had {title} that came from no file."
        if entry["digest"] in self.found:
            return None
        name = base_name(entry["file"])
        namesakes = [path for path in self._places(name) if _exists(path)]
        for path in namesakes:
            if media_digest(path) == entry["digest"]:
                self.found[entry["digest"]] = path
                return None
        if namesakes:
            return f"It had {name} as {title}, and {namesakes[0]} has other content."
        return f"It had {name} as {title}."

    def _places(self, name: str) -> Iterator[Path]:
        for folder in self.folders if name.strip(". ") else ():
            yield folder / name
            with suppress(OSError):
                yield from (inner / name for inner in sorted(folder.iterdir()))

    def path(self, entry: Entry) -> Path:
        return self.found[entry["digest"]]

    def open(self, entry: Entry, name: str) -> Media:
        """Opens a picture, a video or a sound, with the same part picked as before."""
        media = read_media(self.path(entry), name)
        if isinstance(media, Video) and entry.get("silent"):
            media = media.muted()
        if not isinstance(media, Picture) and "part" in entry:
            media = media.trimmed(*entry["part"])
        return media

    def track(self, entry: Entry, name: str) -> Track:
        track = read_track(self.path(entry), name)
        return track.trimmed(*entry["part"]) if "part" in entry else track

    def options(self, entries: Iterable[Entry]) -> dict[str, Any]:
        """Returns these keyframes, references, guides, soundtrack and mask as a request's options."""
        options: dict[str, Any] = {}
        for entry in entries:
            role, name = entry["role"], base_name(entry.get("file"))
            if role in (FIRST_FRAME, LAST_FRAME, MASK):
                options[role] = self.path(entry)
            elif role == SOUNDTRACK:
                options[role] = self.track(entry, "The soundtrack")
            elif role == REFERENCE:
                reference = Reference(self.open(entry, f"Reference {name}"), ReferenceSize(entry["size"]))
                options.setdefault("references", []).append(reference)
            elif role == GUIDE:
                sound = self.track(entry["sound"], f"Guide {name}") if "sound" in entry else None
                guide = Guide(self.open(entry, f"Guide {name}"), int(entry["frame"]), sound)
                options.setdefault("guides", []).append(guide)
        return options


def media_of(settings: Entry) -> list[Entry]:
    return list(settings.get(MEDIA, ()))


def _exists(path: Path) -> bool:
    with suppress(OSError):  # such as a folder that the user may not enter
        return path.is_file() or bool(series_files(path))
    return False
