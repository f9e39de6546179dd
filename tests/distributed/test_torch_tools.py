"""Tables beside DDP and `fully_shard`, and in groups that the user has set up."""

import pickle
import time
import warnings
from unittest import mock

import pytest
import torch
from torch import distributed, nn
from torch.testing import assert_close

import embkit as ek
from embkit._base.ranks import Ranks
from tests.distributed.ranks import TOLERANCE, WORLDS, place, shared_folder

on_two_cpus = pytest.mark.parametrize("rank_device", WORLDS[:1], indirect=True)


class Model(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.table = ek.HashEmbedding(3, init=1)
        self.tower = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3))
        self.scale = nn.Parameter(torch.ones(3))

    def forward(self, keys):
        return (self.tower(self.table(keys)) * self.scale).square().mean()


@on_two_cpus
def test_ddp_trains_around_a_frozen_table_and_never_sends_it(rank_device):
    rank, _ = place()
    model = Model()
    keys = torch.arange(4 + 100 * rank)  # A broadcast would fail, or overwrite rank 1's.
    rows = model.table(keys).detach()
    model.table = ek.freeze(model.table)
    model.register_buffer("ordinary", torch.tensor(rank))
    replica = nn.parallel.DistributedDataParallel(model)
    for _ in range(2):
        model.zero_grad()
        replica(keys).backward()
    plain = Model()
    losses = [plain(torch.arange(size)) for size in (4, 104)]
    (sum(losses) / 2).backward()
    assert_close(model.tower[0].weight.grad, plain.tower[0].weight.grad)
    assert torch.equal(model.table(keys), rows) and model.ordinary == 0


def build(seed, split, tables_learn=True):
    from torch.distributed.fsdp import fully_shard

    model = Model(seed)
    model.table(torch.arange(8))
    model.table.requires_grad_(tables_learn)
    if split:
        fully_shard(model, ignored_params={model.scale})
    if split and tables_learn:
        ek.shard(model)
    return model, ek.optim.Adam(model, 0.1), torch.optim.Adam(model.parameters(), 0.1)


def step(model, *optimizers):
    """Every rank has the same batch, so their mean gradient is that of one process."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "an unsharded")
        model(torch.arange(8)).backward()
    norm = ek.clip_grad_norm_(model, 0.01)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return norm


@on_two_cpus
@pytest.mark.parametrize("tables_learn", [True, False], ids=["sharded-table", "fixed-table"])
def test_fully_shard_clips_saves_and_loads_as_one_process(rank_device, tables_learn):
    expected = build(0, False, tables_learn)
    split = build(0, True, tables_learn)
    for _ in range(2):
        norm = step(*split)
        assert type(norm) is torch.Tensor and norm > 0.01
        assert_close(norm, step(*expected), **TOLERANCE)
    resumed = [build(1, is_split, tables_learn) for is_split in (True, False)]
    with shared_folder() as folder:
        ek.save(folder, *split)
        step(*split)
        ek.save_delta(folder, *split)
        for parts in resumed:
            ek.load(folder, *parts)
    step(*expected)
    step(*expected)
    for parts in resumed:
        step(*parts)
        with torch.no_grad():
            assert_close(parts[0](torch.arange(8)), expected[0](torch.arange(8)), **TOLERANCE)


@on_two_cpus
def test_an_inner_ddp_leaves_no_trace_in_a_checkpoint(rank_device):
    wrapped, plain = ek.shard(Model(0)), Model(1)
    wrapped.tower = nn.parallel.DistributedDataParallel(wrapped.tower)
    with shared_folder() as folder:
        ek.save(folder, wrapped)
        assert "tower.module" not in (folder / "embkit.json").read_text()
        ek.load(folder, plain)
        assert_close(plain.tower.state_dict(), Model(0).tower.state_dict())
        nn.init.zeros_(wrapped.tower.module[0].weight)
        ek.load(folder, wrapped)
        assert_close(wrapped.tower.module.state_dict(), Model(0).tower.state_dict())


@on_two_cpus
def test_pickling_a_table_that_is_sharded_over_a_subgroup_names_save(rank_device):
    groups = [distributed.new_group([rank]) for rank in range(2)]
    table = ek.shard(ek.HashEmbedding(2), groups[place()[0]])
    table(torch.arange(3))
    with pytest.warns(UserWarning, match="subgroup.* use embkit.save"):
        copied = pickle.loads(pickle.dumps(table))
    assert copied.local_keys().tolist() == [0, 1, 2]
    with pytest.raises(RuntimeError, match=r"save\(\)"):
        copied(torch.arange(3))


@on_two_cpus
def test_host_data_goes_through_the_tables_own_gpu(rank_device):
    """Under NCCL the current GPU is 0 on every rank, unless the program has set it."""
    own = torch.device("cuda", 3 + place()[0])
    ranks = Ranks().follow(own)
    with (
        mock.patch.object(distributed, "get_backend_config", return_value="cuda:nccl"),
        mock.patch.object(torch.cuda, "device") as make_current,
    ):
        assert ranks.device == own
        assert ranks.all_gather_object(place()[0]) == [0, 1]
    make_current.assert_called_once_with(own)


def test_shards_follow_their_table_to_its_device(gpu):
    table = ek.ShardedEmbedding(3, 2, device=gpu)
    assert table._store.ranks._gpu == gpu
    assert table.cpu()._store.ranks._gpu is None


def keep_rank_0_waiting():
    if place()[0]:
        time.sleep(600)
    distributed.all_reduce(torch.zeros(1))


@pytest.mark.slow
def test_a_rank_that_waits_past_the_timeout_raises():
    with pytest.raises(RuntimeError, match=r"(?s)rank 0 raised.*Timed out waiting 200ms"):
        ek.launch(keep_rank_0_waiting, 2, device="cpu", timeout=0.2)


def test_a_timeout_must_be_a_time():
    with pytest.raises(ValueError, match="timeout"):
        ek.launch(print, 1, timeout=0)
