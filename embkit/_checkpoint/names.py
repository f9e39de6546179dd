"""Names as a plain model has them, whatever wrappers such as `torch.compile` lie within it."""

import itertools
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from .._base.torch_internals import WRAPPED_NAMES, child_of
from .manifest import Content

_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_PARALLEL_CHILD = "module"


def _child(module: nn.Module | None, name: str) -> nn.Module | None:
    try:
        return None if module is None else child_of(module, name)
    except KeyError:
        return None


def plain_name(module: nn.Module, name: str) -> str:
    """A dotted name within a module, without the parts that wrappers have added."""
    kept = []
    inside: nn.Module | None = module
    for part in name.split("."):
        child = _child(inside, part)
        added = (_PARALLEL_CHILD,) if isinstance(inside, _PARALLEL) else WRAPPED_NAMES
        if child is None or part not in added:
            kept.append(part)
        inside = child
    return ".".join(kept)


def _shortened(name: str) -> Iterator[str]:
    """A name without each choice of the parts that a wrapper may have added, the most first."""
    parts = name.split(".")
    places = [i for i, part in enumerate(parts) if part in (*WRAPPED_NAMES, _PARALLEL_CHILD)]
    for count in range(len(places), -1, -1):
        for dropped in itertools.combinations(places, count):
            yield ".".join(part for i, part in enumerate(parts) if i not in dropped)


def matched(saved: Collection[str], own: Collection[str]) -> dict[str, str]:
    """Each saved name as `own` has it. The first release saved the wrappers' parts too."""
    if set(saved) == set(own):
        return {name: name for name in saved}
    # A model may call a layer of its own "module". Under DDP, its "x" and "module.x" were saved as
    # "module.x" and "module.module.x". So the shortest name chooses first, among those left.
    free = set(own)
    found = {}
    for name in sorted(saved, key=len):
        found[name] = next((each for each in _shortened(name) if each in free), name)
        free.discard(found[name])
    # Names that fit nothing must stay distinct, so that the error can list them.
    return found if len(set(found.values())) == len(found) else {name: name for name in saved}


def with_plain_paths(
    versions: dict[str, Any], paths: set[str], weight_names: dict[str, str]
) -> dict[str, Any]:
    """Layers' versions by their plain paths, given the weights' names as `matched` gave them."""
    found = {}
    for path, version in versions.items():  # A layer's replaces that of its wrapper, before it.
        found[max(paths.intersection(_shortened(path)), key=len, default=path)] = version
    # A path may fit two layers. For those that have weights, their names have settled it.
    for old, new in weight_names.items():
        if old != new and (layer := old.rpartition(".")[0]) in versions:
            found[new.rpartition(".")[0]] = versions[layer]
    return found


def with_plain_tables(content: Content, tables: Collection[str]) -> Content:
    """A manifest's content, in which the tables have the names that this module gives them."""
    names = matched(content["tables"], tables)
    if all(old == new for old, new in names.items()):
        return content

    def renamed(covered: list[Any]) -> list[Any]:
        is_of_tables = all(isinstance(each, str) for each in covered)
        return sorted(names.get(each, each) for each in covered) if is_of_tables else covered

    return content | {
        "tables": {names[name]: table for name, table in content["tables"].items()},
        "optimizers": [
            each | {"covers": [renamed(covered) for covered in each["covers"]]}
            for each in content["optimizers"]
        ],
    }
