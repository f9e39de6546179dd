"""A lookup reuses an earlier output's memory, but never while anything can see that."""

import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from torch.utils import checkpoint

import embkit as ek
from embkit._storage.outputs import release_outputs

DIM = 64
KEYS = torch.arange(1024)


@pytest.fixture(autouse=True)
def _nothing_kept():
    release_outputs()


def numbered_table():
    """Each key's vector is filled with the key."""
    table = ek.HashEmbedding(DIM)
    keys = torch.arange(5000)
    table.set(keys, vectors_of(keys))
    return table


def vectors_of(keys):
    return keys[:, None].float().expand(-1, DIM)


def memory_of(out):
    """This tells memory that was kept from memory that malloc handed out again."""
    return weakref.ref(out.untyped_storage())


def from_storage(storage):
    return torch.empty(0).set_(storage).view(-1, DIM)


# How a program may hold an output, and how it reads the values back.
HOLDERS = {
    "itself": (lambda out: out, lambda held: held),
    "view": (lambda out: out.T, lambda held: held.T),
    "detached": (lambda out: out.detach(), lambda held: held),
    "data": (lambda out: out.data, lambda held: held),
    "numpy": (lambda out: out.detach().numpy(), torch.from_numpy),
    "dlpack": (lambda out: torch.to_dlpack(out.detach()), torch.from_dlpack),
    "storage": (lambda out: out.untyped_storage(), from_storage),
    "storage slice": (lambda out: out.untyped_storage()[:], from_storage),
    "saved for backward": (lambda out: out.sin(), lambda held: held.grad_fn._saved_self),
}


def test_a_step_reuses_the_last_ones_output():
    table = numbered_table()
    optimizer = ek.optim.SGD(table, lr=1.0, fused=True)
    first = memory_of(table(KEYS))
    for step in range(3):
        out = table(KEYS)
        assert out.untyped_storage() is first()
        assert_close(out, vectors_of(KEYS - step))
        out.relu_().backward(torch.zeros_like(out))  # Autograd still lets it change in place.
        del out
        table(KEYS).sum().backward()
        optimizer.step()


def test_a_loop_that_holds_its_last_output_takes_turns_with_two():
    table = numbered_table()
    seen = []
    for _ in range(6):
        out = table(KEYS)
        seen.append(memory_of(out))
    assert seen[0]() is not seen[1]()
    assert [each() for each in seen] == [seen[0](), seen[1]()] * 3


@pytest.mark.parametrize("seed", range(5))
def test_whatever_is_held_keeps_its_values(seed):
    rng = random.Random(seed)
    table = numbered_table()
    held = []
    for name in rng.sample([*HOLDERS] * 6, 6 * len(HOLDERS)):
        hold, read = HOLDERS[name]
        keys = torch.arange(rng.choice([1024, 1024, 1500])) + rng.randrange(3000)
        held.append((name, keys, hold(table(keys)), read))
        table(keys + 1)
        while held and rng.random() < 0.5:
            name, keys, holder, read = held.pop(rng.randrange(len(held)))
            assert torch.equal(read(holder), vectors_of(keys)), name
            del holder


@pytest.mark.parametrize(
    "change",
    [torch.Tensor.share_memory_, torch.Tensor.numpy, lambda out: out.untyped_storage().resize_(0)],
    ids=["shared", "numpy", "freed"],
)
def test_memory_that_was_changed_is_not_handed_out_again(change):
    table = numbered_table()
    change(table(KEYS).detach())
    out = table(KEYS)
    assert_close(out, vectors_of(KEYS))
    assert not out.is_shared()
    assert out.untyped_storage().resize_(0).nbytes() == 0


def test_tables_share_what_is_kept_and_sizes_may_alternate():
    tables = [numbered_table() for _ in range(6)]
    sizes = [1024, 2000] * 3
    seen = [memory_of(table(torch.arange(n))) for table, n in zip(tables, sizes, strict=True)]
    assert seen[0]().nbytes() == 4 * DIM * 1024
    assert seen[1]().nbytes() == 4 * DIM * 2000
    assert [each() for each in seen] == [seen[0](), seen[1]()] * 3


def test_kept_memory_is_bounded_and_given_back():
    table = numbered_table()
    outputs = [table(KEYS) for _ in range(20)]
    memories = [memory_of(out) for out in outputs]
    memories.append(memory_of(table(KEYS.repeat(128))))  # This has 32 MB.
    del outputs
    assert [memory() is not None for memory in memories] == [False] * 16 + [True] * 4 + [False]
    table.compact()
    assert not any(memory() is not None for memory in memories)


def test_an_output_follows_the_mode_of_its_own_lookup():
    table = numbered_table()
    with torch.inference_mode():
        assert table(KEYS).is_inference()
    assert table(KEYS).requires_grad
    with torch.inference_mode():
        assert table(KEYS).is_inference()
    table.eval()
    scaled = torch.vmap(lambda scale: table(KEYS + 1) * scale)(torch.tensor([1.0, 2.0]))
    assert_close(scaled[1], 2 * vectors_of(KEYS + 1))


def test_threads_never_get_the_same_memory():
    table = numbered_table().eval()

    def is_always_right(first):
        keys = KEYS + first
        return all(torch.equal(table(keys), vectors_of(keys)) for _ in range(200))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(is_always_right, range(4)))


def test_selective_checkpointing_may_save_every_operator():
    table = numbered_table()
    optimizer = ek.optim.SGD(table, lr=0.25)

    def contexts():
        save = checkpoint.CheckpointPolicy.MUST_SAVE
        return checkpoint.create_selective_checkpoint_contexts(lambda *_, **__: save)

    def loss(keys):
        return table(keys).square().sum()

    for _ in range(2):
        table(KEYS)  # This leaves memory that the next lookup could reuse.
        checkpoint.checkpoint(loss, KEYS, use_reentrant=False, context_fn=contexts).backward()
        optimizer.step()
    assert_close(table.get(KEYS), vectors_of(KEYS) / 4)
