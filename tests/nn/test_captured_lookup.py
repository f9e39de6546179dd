"""Lookups that do not learn, replayed by a CUDA graph."""

import pytest
import torch

import embkit as ek


def captured(gpu, look_up):
    """A table in which key k holds k, and a graph that looks up keys 1, 2 and 9."""
    table = ek.HashEmbedding(1, capacity=0, device=gpu).eval()
    known = torch.arange(4, device=gpu)
    table.set(known, known.float()[:, None])
    keys = torch.tensor([1, 2, 9], device=gpu)
    look_up(table, keys)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = look_up(table, keys)

    def replay():
        graph.replay()
        return out.view(-1).tolist()

    return table, keys, replay


def test_replays_see_changes_that_leave_the_memory_in_place(gpu):
    table, keys, replay = captured(gpu, ek.HashEmbedding.__call__)
    assert replay() == [1, 2, 0]
    table.erase(keys[:1])
    table.set(keys[2:], torch.full((1, 1), 7.0, device=gpu))
    assert replay() == [0, 2, 7]
    assert table.num_keys() == 4


@pytest.mark.parametrize(
    ("look_up", "change"),
    [
        (ek.HashEmbedding.__call__, lambda table: table.reserve(40_000)),
        (ek.HashEmbedding.__call__, ek.HashEmbedding.half),
        (ek.HashEmbedding.get, ek.HashEmbedding.compact),
    ],
)
def test_replays_read_zeros_and_are_reported_once_the_memory_has_moved(gpu, look_up, change):
    table, keys, replay = captured(gpu, look_up)
    change(table)
    assert replay() == [0, 0, 0]
    with pytest.raises(RuntimeError, match=r"^1 replayed lookup .* Capture again"):
        table.num_keys()
    assert table.get(keys).view(-1).tolist() == [1, 2, 0]
