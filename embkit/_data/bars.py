"""The splits of the BARS benchmark, from Hugging Face."""

import contextlib
import hashlib
import re
import zipfile
import zlib
from pathlib import PurePosixPath
from typing import Any

from .._base import checks as check
from .dataset import Dataset
from .reading import read

_FILES = ("train.csv", "valid.csv", "test.csv")
# The MD5 sums that BARS publishes for those files.
SUMS = {
    "Frappe_x1": (
        "ba7306e6c4fc19dd2cd84f2f0596d158",
        "88d51bf2173505436d3a8f78f2a59da8",
        "3470f6d32713dc5f7715f198ca7c612a",
    ),
    "Avazu_x1": (
        "f1114a07aea9e996842c71648e0f6395",
        "d9568f246357d156c4b8030fadb8b623",
        "9e2fe9c48705c9315ae7a0953eb57acf",
    ),
    "Criteo_x1": (
        "30b89c1c7213013b92df52ec44f52dc5",
        "f73c71fb3c4f66b6ebdfa032646bea72",
        "2c48b26e84c04a69b948082edae46f8c",
    ),
}


def _checked_members(path: str, name: str) -> list[str]:
    """The three files' names within the archive."""
    members = []
    try:
        with zipfile.ZipFile(path) as archive:
            by_name = {PurePosixPath(member).name: member for member in archive.namelist()}
            for file, expected in zip(_FILES, SUMS[name], strict=True):
                if file not in by_name:
                    raise ValueError(f"{path} has no {file}")
                stream: Any = archive.open(by_name[file])
                with stream:
                    digest = hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False))
                if digest.hexdigest() != expected:
                    raise ValueError(
                        f"{file} in {path} has the MD5 sum {digest.hexdigest()}, "
                        f"but BARS publishes {expected}"
                    )
                members.append(by_name[file])
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    return members


def _fetched(name: str) -> tuple[str, list[str]]:
    """The cached archive if it is sound, or else a new download; and its checked members."""
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise ImportError("bars() needs huggingface_hub: pip install huggingface_hub") from error
    source = (f"reczoo/{name}", f"{name}.zip")
    with contextlib.suppress(FileNotFoundError, ValueError):
        path = hf_hub_download(*source, repo_type="dataset", local_files_only=True)
        return path, _checked_members(path, name)
    path = hf_hub_download(*source, repo_type="dataset", force_download=True)
    return path, _checked_members(path, name)


def bars(name: str) -> tuple[Dataset, Dataset, Dataset]:
    """The train, validation and test sets of a BARS benchmark (Zhu et al., 2022), unchanged.

    The archive is downloaded into Hugging Face's cache, and its files are checked against their
    published sums at every call. Criteo's `I1` to `I13` are dense, and are not scaled again.
    Every other column is a slot. Needs the `huggingface_hub` package.

    Args:
        name: "Frappe_x1", a download of 3 MB; "Avazu_x1", of 0.6 GB; or "Criteo_x1", of 3 GB.
    """
    check.choice("name", name, SUMS)
    path, members = _fetched(name)
    with zipfile.ZipFile(path) as archive, contextlib.ExitStack() as stack:
        train, valid, test = (stack.enter_context(archive.open(member)) for member in members)
        columns = train.readline().decode("utf-8-sig").strip().split(",")
        train.seek(0)
        dense = [column for column in columns if re.fullmatch(r"I\d+", column)]
        sparse = [column for column in columns if column not in ("label", *dense)]
        first = read(train, label="label", sparse=sparse, dense=dense, scale=False, format="csv")
        return first, read(valid, like=first), read(test, like=first)
