import math
import os
import sys

import numpy as np
import pytest
import torch
from torch import distributed, tensor

from embkit.metrics import CTRMetrics


def computed(p, y, buckets=1_000_000, **extra):
    metrics = CTRMetrics(buckets)
    metrics.update(p, y, **extra)
    return metrics.compute()


def draw(size, seed=0):
    random = torch.Generator().manual_seed(seed)
    p = (torch.randn(size, generator=random) - 2).sigmoid()
    y, w = (
        (torch.rand(size, generator=random) < p * 1.1).float(),
        torch.rand(size, generator=random),
    )
    return p, y, w, torch.randint(-20, 20, (size,), generator=random) << 58


def test_the_worked_metrics(fast_device):
    p, y = tensor([[0.12, 0.42, 0.45, 0.8], [0, 1, 0, 1]], device=fast_device)
    expected = {"auc": 0.75, "logloss": 0.4541, "mae": 0.3375, "rmse": 0.3851, "actual_ctr": 0.5}
    expected |= {"predicted_ctr": 0.4475, "copc": 1.1173, "bucket_error": 0, "samples": 4}
    assert computed(p, y) == pytest.approx(expected, abs=2e-4)
    assert computed(p, y, buckets=10)["auc"] == 0.875


def test_the_worked_bucket_error(fast_device):
    clicks = torch.arange(1000, device=fast_device) < 550
    assert computed(torch.full((1000,), 0.5, device=fast_device), clicks)[
        "bucket_error"
    ] == pytest.approx(0.1)


@pytest.mark.parametrize("weighted", [False, True])
def test_agrees_with_scikit_learn(fast_device, weighted):
    sklearn = pytest.importorskip("sklearn.metrics")
    p, y, w, users = draw(30_000)
    w, mask, metrics = w if weighted else torch.ones_like(w), torch.rand(len(p)) < 0.9, CTRMetrics()
    columns = (torch.where(mask, p, torch.nan), y, mask, w, users)
    for a, b, m, c, u in zip(
        *(column.to(fast_device).split(7001) for column in columns), strict=True
    ):
        metrics.update(a, b, mask=m, weights=c if weighted else None, users=u)
    p, y, w, users = (column[mask].numpy() for column in (p.double(), y, w.double(), users))
    own = [users == user for user in np.unique(users)]
    aucs = [sklearn.roc_auc_score(y[k], p[k], sample_weight=w[k]) for k in own]
    expected = {
        "auc": sklearn.roc_auc_score(y, p, sample_weight=w),
        "logloss": sklearn.log_loss(y, p, sample_weight=w),
        "mae": sklearn.mean_absolute_error(y, p, sample_weight=w),
        "rmse": sklearn.mean_squared_error(y, p, sample_weight=w) ** 0.5,
        "actual_ctr": np.average(y, weights=w),
        "predicted_ctr": np.average(p, weights=w),
        "user_auc": np.mean(aucs),
        "weighted_user_auc": np.average(aucs, weights=[w[k].sum() for k in own]),
        "samples": len(p),
    }
    found = metrics.compute()
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-5)


# With more buckets, most are empty, and a window needs hundreds or thousands of the others.
@pytest.mark.parametrize("buckets", [2000, 1_000_000])
def test_bucket_error_matches_a_walk_over_every_bucket(buckets):
    p, y, *_ = draw(400_000)
    start, recorded = None, []
    place = (p.double() * buckets).long()
    counts, clicks = place.bincount(minlength=buckets).tolist(), place.bincount(y, buckets).tolist()
    for i in range(buckets):
        if start is None or (i - start) * 100 > buckets:
            start, m, e, k = i, 0, 0, 0
        m, e, k = m + counts[i], e + counts[i] * i / buckets, k + clicks[i]
        if e > 0 and math.sqrt((1 - e / m) / e) < 0.05:
            recorded.append((abs(k / e - 1), m))
            start = None
    errors, weights = zip(*recorded, strict=True)
    assert computed(p, y, buckets)["bucket_error"] == pytest.approx(
        np.average(errors, weights=weights)
    )


def test_ties_within_a_user_and_users_with_one_label():
    p, y = tensor([[0.5, 0.5, 0.9, 0.5, 0.1, 0.2], [0, 1, 1, 1, 1, 0]])
    found = computed(p, y, users=tensor([1, 1, 1, 2, 3, 3]))
    assert (found["user_auc"], found["weighted_user_auc"]) == pytest.approx((0.375, 0.45))


def test_what_is_undefined_is_nan():
    one_class = computed(tensor([0.0, 1.0]), tensor([1, 1]), users=tensor([1, 1]))
    assert all(math.isnan(one_class[name]) for name in ("auc", "bucket_error", "user_auc"))


def test_after_a_reset_only_the_sample_count_is_defined():
    metrics = CTRMetrics()
    metrics.update(tensor([0.5]), tensor([1]))
    metrics.reset()
    assert [name for name, value in metrics.compute().items() if not math.isnan(value)] == [
        "samples"
    ]


@pytest.mark.parametrize(
    ("p", "y", "w"), [(1.5, 1, 1), (math.nan, 1, 1), (0.5, -1, 1), (0.5, 1, -1)]
)
def test_bad_values_raise(fast_device, p, y, w):
    p, y, w = tensor([[p], [y], [w]], device=fast_device)
    with pytest.raises(ValueError, match="a probability outside"):
        computed(p, y, weights=w)


def test_update_reads_no_value_back():
    """A meta tensor has no values, so anything that would stall a GPU raises."""
    p, y, w, users = (column.to("meta") for column in draw(10))
    metrics = CTRMetrics()
    metrics.update(p, y, mask=y, weights=w, users=users)
    assert metrics._totals.is_meta


def gather_on_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=3)
    metrics, (p, y, w, users) = CTRMetrics(), draw(5000)
    if rank < 2:
        metrics.update(p[rank::2], y[rank::2], weights=w[rank::2], users=users[rank::2])
    assert metrics.all_reduce().compute() == pytest.approx(computed(p, y, weights=w, users=users))
    assert metrics.compute()["samples"] == 2500 * (rank < 2)
    distributed.destroy_process_group()


@pytest.mark.slow
def test_ranks_merge_even_if_one_has_nothing(tmp_path):
    torch.multiprocessing.spawn(gather_on_rank, (tmp_path,), nprocs=3)
