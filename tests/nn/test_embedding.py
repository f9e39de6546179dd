import copy
import io
import pickle

import pytest
import torch
from torch.testing import assert_close

import embkit as ek
from tests import reference
from tests.simulated import is_simulated


def on(device, *keys):
    return torch.tensor(keys, dtype=torch.int64, device=device)


@pytest.mark.parametrize("seed", [0, -5, 2**64 - 1])
def test_special_keys_get_their_own_rows_and_survive_a_file(device, seed):
    table, keys = ek.HashEmbedding(5, seed=seed, device=device), on(device, *reference.SPECIAL_KEYS)
    expected = torch.stack([reference.first_row(seed, "", key, 5) for key in keys.tolist()])
    assert_close(table(keys).cpu(), expected, rtol=1e-6, atol=0)
    torch.save(table.state_dict(), file := io.BytesIO())
    file.seek(0)
    loaded = ek.HashEmbedding(5, device=device)
    loaded.load_state_dict(torch.load(file))
    assert loaded.keys().tolist() == sorted(keys.tolist())
    assert torch.equal(loaded.get(keys), table.get(keys))
    assert_close(loaded(on(device, 99))[0].cpu(), reference.first_row(seed, "", 99, 5))


def test_new_rows_are_uniform_and_independent_of_order(fast_device):
    keys = torch.arange(50_000, device=fast_device)
    rows = ek.HashEmbedding(4, seed=1, init=2, device=fast_device)(keys).detach()
    other = ek.HashEmbedding(4, seed=1, init=2, capacity=99_999, device=fast_device)
    assert torch.equal(other(keys.flip(0)).flip(0), rows)
    assert rows.abs().max() < 2
    assert_close(rows.histc(10, -2, 2).cpu(), torch.full((10,), 20_000.0), rtol=0.03, atol=0)
    assert_close(
        torch.cat([rows[1:], rows[:-1]], 1).T.corrcoef().cpu(), torch.eye(8), rtol=0, atol=0.02
    )


def test_no_seed_draws_from_torch():
    first, second = ek.HashEmbedding(4), ek.HashEmbedding(4)
    torch.manual_seed(0)
    key = torch.tensor([1])
    assert torch.equal(ek.HashEmbedding(4)(key), first(key))
    assert not torch.equal(first(key), second(key))


def test_one_new_key_many_times_is_one_row(device):
    table = ek.HashEmbedding(4, seed=0, device=device)
    optimizer, keys = ek.optim.SGD(table, lr=1), on(device, *[42] * 1024)
    first = table(keys)
    assert table.num_keys() == 1 and torch.equal(first, table(keys))
    first.sum().backward()
    optimizer.step()
    assert_close(table.get(keys[0]).cpu(), reference.first_row(0, "", 42, 4) - 1024)


@pytest.mark.parametrize("how", ["eval", "no_grad", "inference", "requires_grad"])
def test_only_training_lookups_insert(device, how):
    table = ek.HashEmbedding(4, capacity=2, device=device)
    table.set(on(device, 1, 2), torch.ones(2, 4, device=device))
    table.train(how != "eval").requires_grad_(how != "requires_grad")
    with (
        torch.inference_mode(how == "inference"),
        torch.set_grad_enabled(how != "no_grad" and how != "inference"),
    ):
        out = table(on(device, 1, 3))
    assert out.tolist() == [[1] * 4, [0] * 4] and not out.requires_grad
    assert table.keys().tolist() == [1, 2]


def test_a_table_used_in_inference_mode_still_trains(device):
    with torch.inference_mode():
        table = ek.HashEmbedding(4, device=device)
        table.set(on(device, 1, 2), torch.ones(2, 4, device=device))
        table.erase(on(device, 2))
    optimizer = ek.optim.SGD(table, lr=1)
    table(on(device, 1, 3)).sum().backward()
    optimizer.step()
    table.erase(on(device, 3))
    assert table.get(on(device, 1)).tolist() == [[0] * 4]


def test_masked_places_read_zeros_and_touch_nothing(device):
    table = ek.HashEmbedding(3, device=device)
    table.set(on(device, 1), torch.ones(1, 3, device=device))
    optimizer, keys = ek.optim.SGD(table, lr=1), on(device, 1, 1, 2, 1).view(2, 2)
    mask = on(device, 1, 0, 0, 0).view(2, 2).bool()
    for training in (False, True):
        out = table.train(training)(keys, mask)
        assert out[..., 0].tolist() == [[1, 0], [0, 0]]
    out.backward(torch.where(mask, 0.25, torch.inf)[..., None].expand_as(out))
    optimizer.step()
    assert table.keys().tolist() == [1] and table.get(keys[0, 0]).tolist() == [0.75] * 3


def test_set_keeps_a_keys_last_value_and_get_gives_a_copy(device):
    table, keys = ek.HashEmbedding(2, dtype=torch.float16, device=device), on(device, 5, 6, 5)
    table.set(keys, torch.tensor([[1, 1], [2, 0.1], [3, 3]], dtype=torch.float64, device=device))
    table.get(keys).zero_()
    expected = torch.tensor([[3, 3], [2, 0.1], [0, 0]], dtype=torch.float16)
    assert_close(table.get(on(device, 5, 6, 7)).cpu(), expected, rtol=0, atol=0)


def test_erase_takes_repeated_and_unknown_keys(device):
    table = ek.HashEmbedding(2, dtype=torch.float16, device=device)
    keys = on(device, 5, 6, 5)
    table.set(keys, torch.ones(3, 2, device=device))
    table.erase(on(device, 5, 5, 8))
    assert table.contains(keys).tolist() == [False, True, False] and table.num_keys() == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_new_rows_round_to_nearest_and_steps_to_a_neighbour(device, dtype):
    table, keys = (
        ek.HashEmbedding(8, seed=0, init=1, dtype=dtype, device=device),
        on(device, *range(9)),
    )
    optimizer, gradient = ek.optim.SGD(table, lr=1), torch.randn(9, 8)
    gradient[0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    first = (
        torch.stack([reference.first_row(0, "", key, 8, 1) for key in range(9)]).to(dtype).float()
    )
    out = table(keys)
    assert_close(out.cpu(), first, rtol=0, atol=0)
    out.backward(gradient.to(device))
    optimizer.step()
    exact, found = first - gradient, table.get(keys).cpu()
    nearest = exact.to(dtype)
    beyond = torch.where(
        exact > nearest, torch.inf, torch.where(exact < nearest, -torch.inf, exact)
    )
    other = torch.nextafter(nearest, beyond.to(dtype))
    assert_close(found, torch.where(found == other, other, nearest), rtol=0, atol=0, equal_nan=True)


def test_casts_touch_vectors_only(device):
    model = torch.nn.Sequential(
        ek.HashEmbedding(8, device=device), torch.nn.Linear(8, 1, device=device)
    )
    optimizer, keys = ek.optim.Adagrad(model), on(device, 2**60 + 1)
    model(keys).sum().backward()
    before = model[0].get(keys)
    model.half()
    assert model(keys).dtype == model[0].dtype == torch.float16
    assert torch.equal(model[0].get(keys), before.half())
    optimizer.step()  # the pending gradient came along
    state = optimizer.state_dict()["modules"][0]["tables"][""]
    assert state["keys"].tolist() == [2**60 + 1] and state["sum"].dtype == torch.float32
    assert (
        state["sum"].min() > 0 and len(list(model.parameters())) == 2 and not list(model.buffers())
    )


def test_training_continues_between_the_cpu_and_a_gpu(gpu):
    moved, still = (ek.HashEmbedding(8, seed=0) for _ in range(2))
    optimizers = [ek.optim.Adam(table, lr=0.1) for table in (moved, still)]
    for step, device in enumerate([gpu, "cpu", gpu, "cpu"]):
        keys = torch.arange((50 if is_simulated(gpu) else 20_000) * (step + 1))
        for table in (moved, still):
            table(keys.to(table.device, non_blocking=True)).sum().backward()
        moved.to(device, non_blocking=True)
        for optimizer in optimizers:
            optimizer.step()
    assert_close(moved.get(keys), still.get(keys))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_are_whole_and_independent(device, clone):
    table, keys = ek.HashEmbedding(4, init=0.5, device=device), on(device, 1, 2, 3)
    pairs = [(table, ek.optim.Adam(table, lr=0.1))]
    for count in (2, 3):
        for each, optimizer in pairs:
            each(keys[:count]).square().sum().backward()
            optimizer.step()
        pairs.append(clone(pairs[0]))
    assert torch.equal(pairs[1][0].get(keys), table.get(keys))
    table.erase(keys)
    assert pairs[1][0].num_keys() == 3


def saved_state_and_another_table(device):
    source, target = (ek.HashEmbedding(2, device=device) for _ in range(2))
    source(on(device, 1, 2))
    target(on(device, 2, 3))
    return source.state_dict(), target


def test_loading_replaces_what_was_there(device):
    good, target = saved_state_and_another_table(device)
    target.load_state_dict(good)
    assert_close(target.state_dict(), good, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"vectors": torch.zeros(2, 3)}, r"vectors has shape \(2, 3\); expected \(2, 2\)"),
        ({"keys": torch.tensor([1, 1])}, "a key twice"),
        ({"seed": torch.tensor([1, 2])}, "seed has shape"),
        ({"other": torch.zeros(1)}, "unexpected"),
    ],
    ids=["vectors", "keys", "seed", "other"],
)
def test_a_bad_state_changes_nothing(device, change, message):
    good, target = saved_state_and_another_table(device)
    with pytest.raises(ValueError, match=message):
        target.load_state_dict(good | change)
    assert target.keys().tolist() == [2, 3]


@pytest.mark.parametrize("between", ["erase", "load"])
def test_a_stale_backward_raises(device, between):
    table, keys = ek.HashEmbedding(2, device=device), on(device, 1)
    out = table(keys)
    table.erase(keys) if between == "erase" else table.load_state_dict(table.state_dict())
    with pytest.raises(RuntimeError, match="stale"):
        out.sum().backward()


def test_row_two_to_the_24_at_width_128(device):
    table, keys = ek.HashEmbedding(128, seed=0, device=device), on(device, 1, 2, 3)
    reference.skip_to_row(table, 2**24 - 1)
    optimizer = ek.optim.SGD(table, lr=1)
    expected = torch.stack([reference.first_row(0, "", key, 128) for key in (1, 2, 3)])
    out = table(keys)
    assert table._store.index.rows_of(0).max() == 2**24 + 1
    assert_close(out.cpu(), expected)
    out.sum().backward()
    optimizer.step()
    assert_close(table.state_dict()["vectors"].cpu(), expected - 1)


def test_growth_moves_no_row_and_memory_follows_the_keys():
    table = ek.HashEmbedding(16)
    index, sizes = table._store.index, {}
    for end in range(20_000, 2_000_001, 20_000):
        before = table._store.vectors.blocks.addresses.tolist()
        table(torch.arange(end - 20_000, end))
        assert table._store.vectors.blocks.addresses.tolist()[: len(before)] == before
        slabs = [slab for column in index.columns for slab in column.slabs]
        sizes[end] = sum(part.nbytes for part in [*slabs, index.raw.entries])
    assert 8 < sizes[2_000_000] / sizes[200_000] < 11


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: t(torch.ones(2)), TypeError, "keys must be an integer tensor"),
        (lambda t: t([1]), TypeError, "keys must be a dense tensor"),
        (
            lambda t: t(torch.ones(1, dtype=torch.int64, device="meta")),
            ValueError,
            "keys is on meta",
        ),
        (lambda t: t(on("cpu", 1), torch.ones(1)), TypeError, "mask must be a boolean"),
        (lambda t: t(on("cpu", 1), torch.ones(2).bool()), ValueError, "mask has shape"),
        (lambda t: t.set(on("cpu", 1), torch.ones(1, 3)), ValueError, "values has shape"),
        (lambda t: t.to("meta"), ValueError, "CPU or CUDA"),
        (lambda t: ek.HashEmbedding(0), ValueError, "dim must be from 1"),
        (lambda t: ek.HashEmbedding(2.0), TypeError, "dim must be an integer"),
        (lambda t: ek.HashEmbedding(2, init=float("nan")), ValueError, "init"),
        (lambda t: ek.HashEmbedding(2, dtype=torch.int8), ValueError, "dtype"),
        (lambda t: ek.HashEmbedding(2, capacity=-1), ValueError, "capacity"),
    ],
)
def test_bad_input_raises_before_anything_changes(call, error, message):
    table = ek.HashEmbedding(2)
    with pytest.raises(error, match=message):
        call(table)
    assert table.num_keys() == 0


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("ids", [65_535, 65_536, 65_537, 140_000])
def test_repeats_meet_on_both_sides_of_sixteen_bits(fast_device, ids, sharded):
    """Distinct keys and rows are numbered in 16 bits, where they fit."""
    options = {"dim": 1, "init": 0, "device": fast_device}
    table = ek.ShardedEmbedding(ids, **options) if sharded else ek.HashEmbedding(**options)
    optimizer, every = ek.optim.Adagrad(table, lr=0), torch.arange(ids, device=fast_device)
    expected = torch.zeros(ids)
    for keys in (every, every.clamp(max=ids - 2), torch.cat([every, every.flip(0)])):
        table(keys).sum().backward()
        optimizer.step()
        expected += keys.cpu().bincount(minlength=ids) ** 2
        state = optimizer.state_dict()["modules"][0]["tables"][""]
        assert torch.equal(state["sum"].cpu().view(-1), expected)
