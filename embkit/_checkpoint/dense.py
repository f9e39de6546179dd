"""All that a checkpoint holds beyond its tables: dense weights, and optimisers' own state.

It is saved whole and under plain names, however the model is wrapped or split.
"""

import contextlib
import copy
from collections import OrderedDict
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._base import checks as check
from .._base.dtensors import mesh_of, split_like, whole
from .._base.ranks import Ranks, in_a_group
from .._base.torch_internals import pytree
from .._nn.module import dense_only, ranks_of
from ..optim._base import SparseOptimizer
from .folder import Reader
from .forms import DENSE_STATE, SPARSE_OPTIMIZER, check_form
from .manifest import Content, path_of
from .names import matched, plain_name, with_plain_paths
from .parts import check_same_names
from .tree import decode

State = dict[str, Any]


def _state_of(owner: Any) -> State:
    """The state dict of a module or optimiser, without what is kept for each key."""
    if isinstance(owner, SparseOptimizer):
        steps = [state.steps for state in owner._states.values()]
        return torch.optim.Optimizer.state_dict(owner) | {"steps": steps}
    with dense_only():
        return owner.state_dict()


def _put(owner: Any, state: State) -> None:
    """The reverse of `_state_of`."""
    if isinstance(owner, SparseOptimizer):
        torch.optim.Optimizer.load_state_dict(owner, state)
        for each, steps in zip(owner._states.values(), state["steps"], strict=True):
            each.steps = steps
        return
    with dense_only():
        owner.load_state_dict(state)


def _meshes(module: nn.Module) -> list[Any]:
    """The ranks of each dense tensor that is split."""
    values = _state_of(module).values() if in_a_group() else ()
    return [mesh for mesh in map(mesh_of, values) if mesh is not None]


def ranks_for_checkpoint(module: nn.Module) -> Ranks:
    """The ranks that save and load together: those of the tables, or else of the dense part."""
    ranks = ranks_of(module)
    meshes = [] if ranks.joined else _meshes(module)
    if not meshes:
        return ranks
    mesh = max(meshes, key=lambda each: each.size())
    return Ranks(mesh.get_group() if mesh.ndim == 1 else None)


def gathered(module: nn.Module, optimizers: Sequence[Any], ranks: Ranks) -> State | None:
    """The state to save, on rank 0. The others get None, once they have sent their parts."""
    state = None
    with ranks.raise_together():
        is_split = bool(_meshes(module))
        if ranks.rank == 0 or is_split:
            weights = _state_of(module)
            versions = getattr(weights, "_metadata", {})
            state = {
                "module": {plain_name(module, name): value for name, value in weights.items()},
                "optimizers": [_state_of(optimizer) for optimizer in optimizers],
                # A wrapper comes before what it wraps, whose version therefore stays.
                "versions": {plain_name(module, path): each for path, each in versions.items()},
            }

    def on_host(part: Tensor) -> Tensor | None:
        value = whole(part)
        return value.cpu() if ranks.rank == 0 else None

    if is_split:
        state = pytree.tree_map_only(Tensor, on_host, state)
    return state if ranks.rank == 0 else None


def _has_other_shape(value: Any, own: Any) -> bool:
    if not isinstance(own, Tensor) or nn.parameter.is_lazy(own):
        return False
    return not isinstance(value, Tensor) or value.shape != own.shape


def fitted_weights(
    source: Path, saved: State, module: nn.Module, skipped: list[str] | None
) -> State:
    """The module's state dict, without its tables, out of what `gathered` gave."""
    own = _state_of(module)
    names = {plain_name(module, name): name for name in own}
    renamed = matched(saved["module"], names)
    weights = {new: saved["module"][old] for old, new in renamed.items()}
    if skipped is None:
        check_same_names(source, "dense state", weights, names)
    else:
        skipped += sorted(weights.keys() - names.keys())
    fitted = OrderedDict()
    for plain, name in names.items():
        value: Any = weights.get(plain)
        if plain in weights and not _has_other_shape(value, own[name]):
            fitted[name] = split_like(value, own[name])
        elif skipped is not None:
            skipped.append(plain)
            fitted[name] = own[name]
        else:
            shape = tuple(value.shape) if isinstance(value, Tensor) else None
            raise ValueError(
                f"{plain!r} in {source} has shape {shape}; expected {tuple(own[name].shape)}"
            )

    # torch upgrades a layer's state by its saved version, which it finds by the layer's path.
    paths = {path: plain_name(module, path) for path in getattr(own, "_metadata", {})}
    versions = with_plain_paths(saved.get("versions", {}), set(paths.values()), renamed)
    metadata = {path: versions[plain] for path, plain in paths.items() if plain in versions}
    fitted._metadata = metadata  # type: ignore[attr-defined]
    return fitted


def _check_sparse_optimizer(optimizer: SparseOptimizer, saved: State, where: str) -> None:
    check_form(saved, SPARSE_OPTIMIZER, where)
    for field, count in [("steps", len(optimizer._states)), ("param_groups", 1)]:
        if len(saved[field]) != count:
            raise ValueError(f"{where}.{field} has {len(saved[field])} entries; expected {count}")
    settings = saved["param_groups"][0]
    names = sorted(set(optimizer.defaults) - {"differentiable"})  # torch adds that one on loading.
    if lacking := [name for name in names if name not in settings]:
        raise ValueError(f"{where}.param_groups lacks {lacking}")
    try:
        optimizer._check_settings({name: settings[name] for name in names})
    except (TypeError, ValueError) as error:
        raise ValueError(f"{where}.param_groups: {error}") from None


def _split_as_parameters(optimizer: torch.optim.Optimizer, saved: State) -> None:
    """Leave each rank its part of the state of parameters that are split."""
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    for number, parameter in enumerate(parameters):
        if mesh_of(parameter) is None:
            continue
        state = saved["state"].get(number, {})
        for name, value in state.items():
            if isinstance(value, Tensor) and value.ndim:  # A step count is an ordinary tensor.
                state[name] = split_like(value, parameter)


def read_dense(
    reader: Reader,
    content: Content,
    module: nn.Module,
    optimizers: dict[int, Any],
    skipped: list[str] | None,
) -> list[State]:
    """Checked state dicts for the module, and then for each optimiser, given by its saved place.

    Weights that do not fit are added to `skipped`, and stay as they are. Without it, they raise.
    """
    where = f"{path_of(reader.folder, content)} is damaged: content.dense.state"
    pieces: dict[str, Tensor] = {}
    for segment in content["dense"]["segments"]:
        pieces |= reader.read(segment)
    saved = decode(content["dense"]["state"], pieces, where)
    check_form(saved, DENSE_STATE, where)
    if len(saved["optimizers"]) != len(content["optimizers"]):
        raise ValueError(f"{where}.optimizers is not as long as content.optimizers")
    states = [fitted_weights(reader.folder, saved, module, skipped)]
    for place, optimizer in optimizers.items():
        state = saved["optimizers"][place]
        if isinstance(optimizer, SparseOptimizer):
            _check_sparse_optimizer(optimizer, state, f"{where}.optimizers[{place}]")
            # It has a stand-in parameter for each table, and a partial load may have other tables.
            state["param_groups"][0]["params"] = _state_of(optimizer)["param_groups"][0]["params"]
        else:
            _split_as_parameters(optimizer, state)
        states.append(state)
    return states


def load_all_or_none(owners: Sequence[Any], states: Sequence[State]) -> None:
    """Code that is not ours may yet refuse its state dict, so keep the old ones to put back."""
    kept = copy.deepcopy([_state_of(owner) for owner in owners])
    try:
        for owner, state in zip(owners, states, strict=True):
            _put_or_explain(owner, state)
    except Exception:
        for owner, before in zip(owners, kept, strict=True):
            with contextlib.suppress(Exception):
                _put(owner, before)
        raise


def _put_or_explain(owner: Any, state: State) -> None:
    is_torchs = type(owner).__module__.startswith("torch.optim.")
    before = dict(owner.state) if is_torchs else {}
    try:
        _put(owner, state)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(
            f"the {type(owner).__name__} cannot take its part of content.dense.state: {error!r}"
        ) from error
    if is_torchs:
        _check_loaded(owner, before)


def _is_like(value: Any, default: Any) -> bool:
    if isinstance(default, tuple):
        is_as_long = isinstance(value, tuple | list) and len(value) == len(default)
        return is_as_long and all(isinstance(each, Real | Tensor | None) for each in value)
    if isinstance(default, bool):
        return isinstance(value, Real | None)
    return isinstance(value, Real | Tensor) or not isinstance(default, Real)


def _check_loaded(optimizer: torch.optim.Optimizer, before: dict[Tensor, State]) -> None:
    """torch's optimisers load anything, and would fail only at the next step."""

    def wrong(name: str, values: State) -> ValueError:
        found = check.describe(values[name]) if name in values else "missing"
        return ValueError(
            f"in content.dense.state, the {name} of {type(optimizer).__name__} is {found}"
        )

    for group in optimizer.param_groups:
        for name in optimizer.defaults.keys() - {"differentiable"}:
            if name not in group or not _is_like(group[name], optimizer.defaults[name]):
                raise wrong(name, group)
    # Only an optimiser that has taken a step shows what its state should be.
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            old = before.get(parameter, {}).get(name)
            shape = getattr(old, "shape", ())
            is_reshaped = len(shape) > 0 and getattr(value, "shape", None) != shape
            if isinstance(value, str) or (is_reshaped and value is not None):
                raise wrong(name, state)
