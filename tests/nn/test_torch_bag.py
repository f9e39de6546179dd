"""`EmbeddingBag` against torch's, and a collection against a bag for each slot."""

import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import embkit as ek

OPTIONS = [
    {},
    {"mode": "sum", "include_last_offset": True},
    {"mode": "max", "padding_idx": 3},
    {"mode": "mean", "padding_idx": -1, "include_last_offset": True},
    {"mode": "sum", "padding_idx": 0},
    {"mode": "sum", "max_norm": 2.5, "norm_type": 1.0},
]


def calls(options, steps=4):
    """Ragged bags, some of them empty, and then lines of a matrix."""
    for step in range(steps):
        keys = torch.randint(12, (4, 3) if step % 2 else (13,), dtype=torch.int32)
        ends = [13] if options.get("include_last_offset") else []
        offsets = None if step % 2 else torch.tensor([0, 0, 5, 6, *ends], dtype=torch.int32)
        yield keys, offsets, torch.rand(keys.shape) if options.get("mode") == "sum" else None


def on(device, call):
    return [None if part is None else part.to(device) for part in call]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("rule", ["SGD", "Adagrad"])
def test_it_gives_torchs_outputs_and_rows(options, rule, fast_device):
    weight = torch.randn(12, 4)
    theirs = nn.EmbeddingBag.from_pretrained(weight.clone(), freeze=False, **options)
    ours = ek.EmbeddingBag.from_pretrained(weight.to(fast_device), freeze=False, **options)
    optimizers = [
        getattr(torch.optim, rule)(theirs.parameters(), 0.1),
        getattr(ek.optim, rule)(ours, 0.1, fused=True),
    ]
    for call in calls(options):
        expected = theirs(*call)
        found = ours(*on(fast_device, call)).cpu()
        assert_close(found, expected)
        ((found + expected) * torch.randn_like(found)).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(ours.get(ours.keys()).cpu(), theirs.weight)
    frozen = pickle.loads(pickle.dumps(ek.freeze(ours)))
    for call in calls(options, 2):
        assert_close(frozen(*on(fast_device, call)).cpu(), theirs(*call))


def test_any_id_gets_a_row_on_each_back_end(device):
    bag = ek.EmbeddingBag(embedding_dim=4, seed=3, device=device)
    keys = torch.tensor([[-1, 2**63 - 1]], device=device)
    assert_close(bag(keys), ek.HashEmbedding(4, seed=3, device=device)(keys).mean(1))


def test_gradients_are_scaled_by_frequency_and_reach_the_weights():
    weight = torch.randn(5, 4)
    keys = torch.tensor([[1, 1, 4], [1, 4, 2]])
    weights = torch.rand(2, 2, 3, requires_grad=True)
    theirs = nn.Embedding.from_pretrained(weight.clone(), freeze=False, scale_grad_by_freq=True)
    ours = ek.EmbeddingBag.from_pretrained(weight, False, mode="sum", scale_grad_by_freq=True)
    optimizer = ek.optim.SGD(ours, 1.0)
    shared = weights[0].detach()
    ours(keys, None, weights[0]).sum().backward()
    (theirs(keys) * shared[..., None]).sum().backward()
    optimizer.step()
    assert_close(ours.get(torch.arange(5)), weight - theirs.weight.grad)
    assert_close(weights.grad[0], weight[keys].sum(2))


def test_a_pretrained_table_is_fixed_by_default_and_keeps_its_dtype():
    bag = ek.EmbeddingBag.from_pretrained(torch.ones(3, 4, dtype=torch.bfloat16))
    out = bag(torch.tensor([[0, 99]]))
    assert not out.requires_grad and bag.num_keys() == 3
    assert_close(out, torch.full((1, 4), 0.5, dtype=torch.bfloat16))


def test_a_frozen_one_is_exported_whole():
    frozen = ek.freeze(ek.EmbeddingBag.from_pretrained(torch.eye(4), mode="sum"))
    program = torch.export.export(frozen, (torch.tensor([0, 1, 2]), torch.tensor([0, 2])))
    found = program.module()(torch.tensor([3, 3, 1]), torch.tensor([0, 1]))
    assert found.tolist() == [[0, 0, 0, 1], [0, 1, 0, 1]]


KEYS = torch.tensor([1, 2, 3])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda bag: ek.EmbeddingBag(1000, 4), r"no num_embeddings.*EmbeddingBag\(4\)"),
        (lambda bag: ek.EmbeddingBag(1000, embedding_dim=4), "no num_embeddings"),
        (lambda bag: ek.EmbeddingBag(num_embeddings=9, embedding_dim=4), "no num_embeddings"),
        (lambda bag: ek.EmbeddingBag(4, _weight=KEYS), "from_pretrained"),
        (lambda bag: ek.EmbeddingBag(4, "max", scale_grad_by_freq=True), "scale_grad_by_freq"),
        (lambda bag: bag.weight, "use get, set"),
        (lambda bag: bag(KEYS), "offsets must be a dense tensor"),
        (lambda bag: bag(KEYS[None], KEYS), "offsets must be None"),
        (lambda bag: bag(KEYS, torch.tensor([1, 2])), "offsets run from 1"),
        (lambda bag: bag(KEYS, torch.tensor([0, 5])), "offsets must not decrease"),
        (lambda bag: bag(KEYS[None], None, torch.ones(1, 3)), "need mode='sum'"),
    ],
)
def test_what_makes_no_sense_is_named(call, message):
    bag = ek.EmbeddingBag(4)
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        call(bag)
    assert bag.num_keys() == 0


def test_a_collection_is_a_torch_bag_for_each_table(tmp_path):
    dims = {"a": 4, "b": 16, "c": 4, "d": 4, "e": 16}
    options = {"pooling": {"c": "mean"}, "shared": {"e": "b"}}
    ours = ek.HashEmbeddingBagCollection(dims, **options)
    weights = {slot: torch.randn(6, dims[slot], requires_grad=True) for slot in "abcd"}
    for slot, weight in weights.items():
        ours.table(slot).set(torch.arange(6), weight)
    ids = {slot: torch.randint(6, (5, 2)) for slot in "edcba"}
    pooled = [weights.get(slot, weights["b"])[ids[slot]].sum(1) for slot in dims]
    expected = torch.cat([*pooled[:2], pooled[2] / 2, *pooled[3:]], dim=1)
    batch = ek.SparseBatch.from_tensors(ids)
    optimizer = ek.optim.SGD(ours, 1.0, fused=True)
    found = ours(batch)
    assert_close([found, ek.freeze(ours)(batch)], [expected] * 2)
    assert len(ours.bags) == 2 and ours.width == 44

    ((found + expected) * torch.randn(5, 44)).sum().backward()
    optimizer.step()
    ek.save(tmp_path, ours)
    ek.load(tmp_path, loaded := ek.HashEmbeddingBagCollection(dims, **options))
    for slot, weight in weights.items():
        assert_close(loaded.table(slot).get(torch.arange(6)), weight - weight.grad)


def test_a_collection_refuses_before_it_inserts():
    with pytest.raises(ValueError, match="'b' has width 16, but shares"):
        ek.HashEmbeddingBagCollection({"a": 4, "b": 16}, shared={"b": "a"})
    bags = ek.HashEmbeddingBagCollection({"a": 4, "b": 16})
    with pytest.raises(ValueError, match=r"lacks the slots \['b'\]"):
        bags(ek.SparseBatch.from_lists({"a": [1]}))
    assert bags.num_keys() == 0
