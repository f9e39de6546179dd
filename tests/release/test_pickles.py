"""What today's pickles name, so that a later move of files breaks none of them."""

import io
import pickle

import pytest
import torch

import embkit as ek
from tests.release import cases


def named_by(value):
    found = set()

    class Watching(pickle.Unpickler):
        def find_class(self, module, name):
            found.add(f"{module}.{name}")
            return super().find_class(module, name)

    Watching(io.BytesIO(pickle.dumps(value))).load()
    return {name for name in found if name.startswith("embkit")}


@pytest.mark.parametrize("case", cases.TABLES)
def test_a_pickle_names_no_file_that_may_move(case):
    module, optimizers = cases.TABLES[case]()
    assert named_by((module, optimizers, ek.freeze(module))) == {"embkit._compat.blank"}


def test_nor_does_one_of_data():
    data = ek.read(io.StringIO(cases.LOG), label="click")
    assert named_by((data, cases.batch(0))) == {"embkit._compat.blank"}


def test_the_safe_loader_opens_a_batch_but_not_a_table(tmp_path):
    torch.save(cases.batch(0), tmp_path / "batch.pt")
    assert torch.equal(torch.load(tmp_path / "batch.pt").sparse.keys, cases.batch(0).sparse.keys)
    torch.save(ek.HashEmbedding(1), tmp_path / "table.pt")
    with pytest.raises(pickle.UnpicklingError):
        torch.load(tmp_path / "table.pt")


def test_a_newer_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("embkit._compat.FORMAT", 99)
        stored = pickle.dumps(ek.HashEmbedding(1))
    with pytest.raises(ValueError, match="has format 99"):
        pickle.loads(stored)
