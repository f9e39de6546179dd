"""The simulated GPU catches faults that are planted in plain torch, and in the library."""

import gc

import pytest
import torch

import embkit as ek
from embkit._base.streams import SideWork
from embkit._storage import graphs, size
from tests.optim import test_capturable
from tests.simulated import DeviceError

pytestmark = pytest.mark.usefixtures("simulation")
CUDA = torch.device("cuda:0")


def test_tensors_keep_their_device():
    values = torch.arange(4.0, device="cuda", requires_grad=True)
    on_host = (values[1:] * 2).cpu()
    on_host.sum().backward()
    assert values.grad.device == values.new_zeros(1).device == CUDA
    assert on_host.device.type == torch.ones_like(values, device="cpu").device.type == "cpu"
    assert values.grad.tolist() == [0, 2, 2, 2]
    assert torch.empty(3, device="cuda").isnan().all()


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (lambda values: values + torch.ones(4), RuntimeError),
        (lambda values: torch.cat([values, torch.ones(4)]), RuntimeError),
        (lambda values: torch.ones(4)[values.long()], RuntimeError),
        (lambda values: torch.zeros(()).add_(values[0]), RuntimeError),
        (lambda values: values.numpy(), TypeError),
    ],
)
def test_devices_do_not_mix(fault, error):
    with pytest.raises(error, match="cuda"):
        fault(torch.ones(4, device="cuda"))


def test_a_tensor_left_on_the_cpu_is_refused_by_a_kernel():
    table = ek.HashEmbedding(2, device=CUDA)
    index = table._store.index
    index.raw = index.raw._replace(free=index.raw.free.cpu())
    with pytest.raises(ValueError, match=r"_claim_kernel .*cpu tensor"):
        table(torch.arange(3, device=CUDA))


def test_a_pinned_buffer_read_before_its_copy_ends(monkeypatch):
    table = ek.HashMap(0, CUDA)
    table.insert(torch.arange(3, device=CUDA))
    monkeypatch.setattr(size.Reading, "arrived", lambda self: True)
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda self: None)
    with pytest.raises(DeviceError, match="reads pinned memory before"):
        table._index.size_bound()


def test_a_pinned_buffer_refilled_before_its_copy_ends():
    pinned = torch.ones(4).pin_memory()
    pinned.to("cuda", non_blocking=True)
    with pytest.raises(DeviceError, match="writes pinned memory before"):
        pinned.zero_()
    torch.cuda.synchronize()
    pinned.zero_()


STALLS = [
    lambda values: values.sum().item(),
    lambda values: values.tolist(),
    lambda values: values.cpu(),
    lambda values: values[values > 0],
    lambda values: values.unique(),
    lambda values: bool(values[0]),
    lambda values: torch.tensor([1], device="cuda"),
    lambda values: torch.cuda.current_stream().record_event().synchronize(),
]


@pytest.mark.parametrize("stall", STALLS)
def test_a_stall_is_listed_and_is_refused_during_a_capture(simulation, stall):
    values = torch.ones(4, device="cuda")
    assert not simulation.stalls
    stall(values)
    assert simulation.stalls
    with pytest.raises(DeviceError, match="capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        stall(values)


def test_a_stall_planted_in_a_captured_step(monkeypatch):
    monkeypatch.setattr(graphs.Graphs, "gated", lambda self, plan: plan * int(self.step.passed[0]))
    with pytest.raises(DeviceError, match="not permitted during a capture"):
        test_capturable.started(CUDA)


def test_a_capture_runs_nothing_and_freezes_host_values():
    total, factor = torch.zeros(2, device="cuda"), torch.tensor(2.0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        doubled = total.add_(1) * factor
    assert total.tolist() == [0, 0]
    factor.fill_(100)
    graph.replay(), graph.replay()
    assert doubled.tolist() == [4, 4]


def test_a_replay_after_growth_that_nothing_guards(monkeypatch):
    trainer, _ = test_capturable.started(CUDA)
    monkeypatch.setattr(graphs.Graphs, "revoke", lambda self: None)
    gc.collect()  # The interpreter leaves earlier launches' arguments in reference cycles.
    trainer.model.reserve(40_000)
    with pytest.raises(Exception, match=r"DeviceError.*touches freed memory"):
        trainer.graph.replay()


@pytest.mark.parametrize(
    ("owner", "forgotten", "message"),
    [("Stream", "wait_event", "before earlier work"), (None, "record_stream", "freed")],
)
def test_a_side_stream_that_hands_over_carelessly(monkeypatch, owner, forgotten, message):
    def use_a_batch():
        work = SideWork("test", CUDA)
        with work.running():
            values = torch.ones(4, device=CUDA)
        work.hand_over(values)
        values.sum()

    use_a_batch(), use_a_batch()
    owner = getattr(torch.cuda, owner) if owner else torch.Tensor
    monkeypatch.setattr(owner, forgotten, lambda *_: None)
    with pytest.raises(DeviceError, match=message):
        use_a_batch(), use_a_batch()
