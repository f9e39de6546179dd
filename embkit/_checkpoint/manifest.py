"""A checkpoint's manifests: one for its base, and one for each delta.

A delta adds files and changes none, so a copy of the folder needs only the new ones.
"""

import contextlib
import json
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import xxhash

from .._storage.features.changes import Save
from .forms import CONTENT, DELTA, check_form

VERSION = 2
MANIFEST = "embkit.json"
DELTA_NAME = re.compile(r"embkit-([0-9a-f]{32})-delta-([0-9]+)\.json")

Segment = dict[str, Any]
Content = dict[str, Any]


class UnknownFormatError(ValueError):
    """A file that is whole, but not one that this release reads."""


def delta_name(base: str, number: int) -> str:
    return f"embkit-{base}-delta-{number:06}.json"


def save_of(content: Content) -> Save:
    if "parent" not in content:
        return Save(content["id"], 0, content["id"])
    return Save(content["base"], content["number"], content["id"])


def path_of(folder: Path, content: Content) -> Path:
    base, number, _ = save_of(content)
    return folder / (delta_name(base, number) if number else MANIFEST)


def segments_in(content: Content) -> list[Segment]:
    segments = list(content.get("attachments", {}).values())
    for part in (content["dense"], *content["tables"].values()):
        segments += [*part["segments"], *part.get("policy", ())]
    return segments


def _checksum(content: Content) -> str:
    canonical = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return xxhash.xxh64_hexdigest(canonical.encode())


def packed(content: Content, kind: str = "embkit", version: int = VERSION) -> bytes:
    """JSON that names its format, and can be checked."""
    envelope = {"format": kind, "version": version, "checksum": _checksum(content)}
    return json.dumps(envelope | {"content": content}, indent=1).encode()


def unpacked(
    path: Path, data: bytes, form: Any, kind: str = "embkit", newest: int = VERSION
) -> tuple[Content, int]:
    """The checked content of what `packed` gave, and its version."""
    try:
        envelope = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(envelope, dict) or envelope.get("format") != kind:
        raise UnknownFormatError(f"{path} is not an embkit manifest: its format is not {kind!r}")
    version: Any = envelope.get("version")
    if version not in range(1, newest + 1):
        raise UnknownFormatError(
            f"{path} has format version {version!r}; this embkit reads up to {newest}"
        )
    content: Any = envelope.get("content")
    if envelope.get("checksum") != _checksum(content):
        raise ValueError(f"{path} is damaged: its content does not match its checksum")
    check_form(content, form, f"{path} is damaged: content")
    return content, version


def merged(saves: list[Content]) -> Content:
    """Saves that follow one another, as one: the last, with the tables' segments of them all."""
    tables = {}
    for name, table in saves[-1]["tables"].items():
        segments = [segment for save in saves for segment in save["tables"][name]["segments"]]
        tables[name] = table | {"segments": segments}
    return saves[-1] | {"tables": tables, "attachments": saves[0].get("attachments", {})}


class Manifests:
    """Reads a folder's manifests as they are at each call."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._parsed: dict[bytes, tuple[Content, int]] = {}  # With many tables, that takes long.

    def _read(self, name: str, form: Any) -> tuple[Content, int]:
        path = self.folder / name
        data = path.read_bytes()
        if data not in self._parsed:
            content, version = unpacked(path, data, form)
            self._parsed[data] = ({"metadata": None, **content}, version)
        return self._parsed[data]

    def base(self) -> Content:
        return self._read(MANIFEST, CONTENT)[0]

    def base_if_any(self) -> Content | None:
        return self.base() if (self.folder / MANIFEST).exists() else None

    def version(self) -> int:
        return self._read(MANIFEST, CONTENT)[1]

    def delta_numbers(self, base: str) -> list[int]:
        """Those whose manifests are here. A copy in progress may have gaps."""
        matches = filter(None, map(DELTA_NAME.fullmatch, os.listdir(self.folder)))
        return sorted(int(match[2]) for match in matches if match[1] == base)

    def delta(self, base: str, number: int) -> Content:
        name = delta_name(base, number)
        content, _ = self._read(name, DELTA)
        for field, expected in [("base", base), ("number", number)]:
            if content[field] != expected:
                raise ValueError(f"{self.folder / name} is damaged: content.{field} is not its own")
        return content

    def delta_after(self, save: Save, tables: Collection[str] | None) -> Content:
        """The next delta, which must have been made from that save, and of any tables given."""
        content = self.delta(save.base, save.number + 1)
        path = path_of(self.folder, content)
        if content["parent"] != save.id:
            raise ValueError(
                f"{path} does not follow the save before it: content.parent names another. "
                "The folder mixes the files of two runs"
            )
        if tables is not None and content["tables"].keys() != set(tables):
            raise ValueError(f"{path} is damaged: content.tables are not those of its base")
        return content

    def saves(self, upto: int | None = None) -> list[Content]:
        """The base and its deltas, or the first `upto` of those."""
        saves = [self.base()]
        newest = max(self.delta_numbers(saves[0]["id"]), default=0)
        if upto is not None and upto > newest:
            raise ValueError(f"upto is {upto}, but {self.folder} has only {newest} deltas")
        for _ in range(newest if upto is None else upto):
            saves.append(self.delta_after(save_of(saves[-1]), saves[0]["tables"]))
        return saves

    def files(self) -> set[str]:
        """The names of all that belongs to the checkpoint, apart from its base's manifest."""
        base = self.base_if_any()
        if base is None:
            return set()
        numbers = self.delta_numbers(base["id"])
        segments = segments_in(base)
        for number in numbers:
            with contextlib.suppress(ValueError):  # A damaged delta must not block a new base.
                segments += segments_in(self.delta(base["id"], number))
        manifests = {delta_name(base["id"], number) for number in numbers}
        return manifests | {segment["file"] for segment in segments}


def read_manifest(folder: Path, upto: int | None = None) -> Content:
    """What the folder holds with all its deltas, or with the first `upto`."""
    return merged(Manifests(folder).saves(upto))
