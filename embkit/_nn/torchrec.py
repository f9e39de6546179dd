"""A stand-in for TorchRec's `EmbeddingBagCollection`."""

import copy
from collections import Counter
from typing import Any

import torch
from torch import nn

from .._base import checks as check
from .._base.batch import SparseBatch
from .bag import HashEmbeddingBag
from .collection import runs_of, side_by_side
from .slots import check_batch


def _groups(configs: list[Any]) -> list[list[Any]]:
    """Tables that can be pooled in one launch: they are alike, and read different features."""
    groups: list[list[Any]] = []
    for config in configs:
        for group in groups:
            is_alike = all(
                getattr(config, name) == getattr(group[0], name)
                for name in ("embedding_dim", "data_type")
            )
            features = {name for other in group for name in other.feature_names}
            if is_alike and features.isdisjoint(config.feature_names):
                group.append(config)
                break
        else:
            groups.append([config])
    return groups


def _bag_for(group: list[Any], weight: torch.Tensor, options: dict[str, Any]) -> HashEmbeddingBag:
    table_of = {feature: config for config in group for feature in config.feature_names}
    like: dict[str, Any] = {
        "dtype": weight.dtype,
        "device": None if weight.is_meta else weight.device,
    }
    return HashEmbeddingBag(
        list(table_of),
        group[0].embedding_dim,
        pooling={feature: config.pooling.name.lower() for feature, config in table_of.items()},
        shared={feature: config.feature_names[0] for feature, config in table_of.items()},
        **like | options,
    )


class TorchRecBags(nn.Module):
    """What `from_torchrec` gives: a KeyedJaggedTensor in, and a KeyedTensor out."""

    def __init__(self, collection: Any, options: dict[str, Any]) -> None:
        super().__init__()
        self._configs = copy.deepcopy(collection.embedding_bag_configs())
        self._is_weighted = collection.is_weighted()
        weights = {name: table.weight for name, table in collection.embedding_bags.items()}
        self.bags: Any = nn.ModuleDict()
        self._places: dict[str, tuple[str, str]] = {}  # Each table's bag, and its slot there.
        for number, group in enumerate(_groups(self._configs)):
            self.bags[str(number)] = _bag_for(group, weights[group[0].name], options)
            self._places |= {each.name: (str(number), each.feature_names[0]) for each in group}
        for name, weight in weights.items():
            table = self.table(name).requires_grad_(weight.requires_grad)
            if not weight.is_meta:
                table.set(torch.arange(len(weight), device=table.device), weight.to(table.device))

        # TorchRec adds the table's name to a feature that several tables read.
        outputs = [(feature, each) for each in self._configs for feature in each.feature_names]
        readers = Counter(feature for feature, _ in outputs)
        self._features = list(readers)
        self._names = [f if readers[f] == 1 else f"{f}@{each.name}" for f, each in outputs]
        self._widths = [each.embedding_dim for _, each in outputs]
        self._order = runs_of(self._places[each.name][0] for _, each in outputs)
        self.train(collection.training)

    def forward(self, features: Any) -> Any:
        from torchrec import KeyedTensor

        batch = SparseBatch.from_torchrec(features)
        check_batch(batch, self._features)
        if not self._is_weighted:
            batch.weights = None
        elif batch.weights is None:
            raise ValueError("the collection is weighted, but features has no weights")
        values = side_by_side({name: bag(batch) for name, bag in self.bags.items()}, self._order)
        return KeyedTensor(self._names, self._widths, values)

    def table(self, name: str) -> Any:
        """A table by its name in TorchRec: a view of the same rows."""
        check.choice("name", name, self._places)
        bag, slot = self._places[name]
        return self.bags[bag].table(slot)

    def embedding_bag_configs(self) -> list[Any]:
        return self._configs

    def is_weighted(self) -> bool:
        return self._is_weighted

    @property
    def device(self) -> torch.device:
        return self.bags["0"].device


def from_torchrec(collection: Any, **options: Any) -> nn.Module:
    """A copy of an unsharded `EmbeddingBagCollection` that stands in for it, and takes any ids.

    Row i of each table becomes the key i. Tables on the meta device start empty. The copy has
    `embedding_bag_configs()`, `is_weighted()` and `table(name)`.

    Args:
        collection: TorchRec's module.
        **options: for `HashEmbeddingBag`, such as `device`, `init` or `evict`.
    """
    if not isinstance(getattr(collection, "embedding_bags", None), nn.ModuleDict) or not hasattr(
        collection, "embedding_bag_configs"
    ):
        raise TypeError(
            "collection must be TorchRec's EmbeddingBagCollection, not yet sharded, "
            f"got {type(collection).__name__}"
        )
    if "cvm" in options:
        raise ValueError("cvm needs labels and changes the widths, so a stand-in cannot have it")
    return TorchRecBags(collection, options)
