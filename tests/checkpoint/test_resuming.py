"""What follows a load or a return to an earlier state: the next step, delta or export."""

import copy

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import embkit as ek
from tests.checkpoint.test_checkpoint import assert_same, snapshot


def step(table, optimizer, keys, **labels):
    table(torch.tensor(keys, device=table.device), **labels).sum().backward()
    optimizer.step()


@pytest.mark.parametrize("capturable", [False, True])
def test_an_optimiser_that_a_load_leaves_out_starts_afresh(device, tmp_path, capturable):
    table = ek.HashEmbedding(2, device=device)
    optimizer = ek.optim.Adam(table, lr=0.01, capturable=capturable)
    for _ in range(3):
        step(table, optimizer, [7])
    ek.save(tmp_path, table, optimizer)
    ek.load(tmp_path, table)
    row = torch.nn.Parameter(table.get(table.keys()).cpu())
    row.sum().backward()
    torch.optim.Adam([row], lr=0.01).step()
    step(table, optimizer, [7])
    assert_close(table.get(table.keys()).cpu(), row.detach())


def keys_in_next_delta(path, *parts):
    before = set(path.glob("*.safetensors"))
    ek.save_delta(path, *parts)
    written = map(safetensors.torch.load_file, set(path.glob("*.safetensors")) - before)
    return sorted(key for each in written if "vectors" in each for key in each["keys"].tolist())


def test_a_delta_after_going_back_holds_only_rows_that_were_trained(device, tmp_path):
    table = ek.HashEmbedding(2, device=device)
    parts = (table, ek.optim.Adam(table))
    step(*parts, list(range(50)))
    ek.save(tmp_path, *parts)
    step(*parts, [3, 60])
    states = copy.deepcopy([part.state_dict() for part in parts])
    expected = snapshot(parts)
    assert keys_in_next_delta(tmp_path, *parts) == [3, 60]
    step(*parts, [3, 4, 70])
    assert keys_in_next_delta(tmp_path, *parts) == [3, 4, 70]
    for part, state in zip(parts, states, strict=True):
        part.load_state_dict(state)
    assert keys_in_next_delta(tmp_path, *parts) == [3, 4]
    fresh = ek.HashEmbedding(2, device=device)
    loaded = (fresh, ek.optim.Adam(fresh))
    ek.load(tmp_path, *loaded)
    assert_same(snapshot(loaded), expected)


def test_a_delta_after_fit_has_restored_its_best_epoch_holds_only_its_keys(tmp_path):
    data = ek.datasets.synthetic(2000, num_slots=1, ids_per_slot=5000)
    batch = next(data.batches(100))
    # The opposite labels get no better with training, so fit goes back to the first epoch.
    few, valid = ek.Dataset(batch), ek.Dataset(batch._replace(labels=1 - batch.labels))

    def build():
        model = ek.models.DCNv2(data.slots, 2, num_dense=data.num_dense, hidden=[4])
        return model, ek.optim.Adagrad(model, lr=1), torch.optim.Adam(model.parameters(), 0.1)

    model, *optimizers = parts = build()
    model(next(data.batches(2000)))
    ek.save(tmp_path, *parts)
    history = ek.fit(model, few, valid=valid, optimizers=optimizers, epochs=3, progress=False)
    assert len(history) == 3 and optimizers[0].state_dict()["modules"][0]["steps"] == 1
    trained = batch.sparse.keys.unique().tolist()
    assert keys_in_next_delta(tmp_path, *parts) == trained
    assert len(trained) < model.bag.num_keys() / 4
    loaded = build()
    ek.load(tmp_path, *loaded)
    assert_same(snapshot(loaded), snapshot(parts))


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(("clicks", "exported"), [(0, [2]), (1, [1, 2])])
def test_an_export_never_keeps_the_vector_of_an_erased_key(
    device, tmp_path, clicks, exported, restarts
):
    def build():
        table = ek.HashEmbedding(2, evict=ek.ScoreDecay(), device=device)
        return table, ek.optim.SGD(table, lr=1)

    table, optimizer = build()
    step(table, optimizer, [1, 2] * 3, clicks=torch.ones(6, device=device))
    ek.export_by_score(tmp_path / "export", table)
    table.erase(torch.tensor([1], device=device))
    step(table, optimizer, [1, 1], clicks=torch.full((2,), clicks, device=device))
    if restarts:
        ek.save(tmp_path / "checkpoint", table)
        table, _ = build()
        ek.load(tmp_path / "checkpoint", table)
    ek.export_by_score(tmp_path / "export", table, delta=True)
    served = ek.freeze(table)
    ek.load(tmp_path / "export", served)
    assert served.keys().tolist() == exported
    assert_same(served.get(served.keys()), table.get(served.keys()))
