"""Copying and counting by row, at sizes that take several chunks and threads."""

import pytest
import torch

from embkit._storage.column import Column
from embkit_kernels import backend_for

NUM_ROWS = 40_000


def with_gaps(rows):
    return rows.int().masked_fill(torch.rand(len(rows), device=rows.device) < 0.3, -1)


@pytest.mark.parametrize("width", [1, 2, 3, 4, 8, 16, 31, 32, 33, 300])
def test_rows_of_any_size_are_copied_and_row_minus_one_is_nobodys(fast_device, width):
    column = Column(width, torch.int16, fast_device)
    column.grow(NUM_ROWS // 2)
    column.grow(NUM_ROWS)
    expected = torch.zeros(NUM_ROWS + 1, width, dtype=torch.int16, device=fast_device)
    for count in (1, 95, 20_001):
        rows = with_gaps(torch.randperm(NUM_ROWS, device=fast_device)[:count])
        values = torch.randint(1, 30_000, (count, width), dtype=torch.int16, device=fast_device)
        column.write(rows, values)
        expected[rows] = values
        expected[-1] = 0
        asked = with_gaps(torch.randint(NUM_ROWS, (count,), device=fast_device))
        assert torch.equal(column.read(asked), expected[asked])
    assert torch.equal(column.head(NUM_ROWS), expected[:-1])


@pytest.mark.parametrize("has_amounts", [False, True])
def test_a_tally_counts_every_repeat(fast_device, has_amounts):
    column = Column(1, torch.int32, fast_device)
    column.grow(NUM_ROWS)
    rows = with_gaps(torch.randint(200, (5000,), device=fast_device) ** 2)
    amounts = torch.randint_like(rows, 1, 9) if has_amounts else torch.ones_like(rows)
    backend_for(fast_device).tally(column.blocks, rows, amounts if has_amounts else None)
    expected = rows.new_zeros(NUM_ROWS).index_add_(0, rows[rows >= 0], amounts[rows >= 0])
    assert torch.equal(column.head(NUM_ROWS).view(-1), expected)
