"""Checkpoint format 2 and frozen format 1, as they were first written."""

import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import embkit as ek
from tests.release import cases, published
from tests.release.test_stored import EXACT, assert_holds

FIXTURE = Path(__file__).parents[1] / "fixtures/62cb060-published.zip"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    shutil.unpack_archive(FIXTURE, folder := tmp_path_factory.mktemp("published"))
    return folder


@pytest.mark.parametrize("case", published.CASES)
def test_every_version_of_a_checkpoint_opens(stored, case):
    module, optimizers = cases.TABLES[cases.FROZEN[case][0]]()
    for upto, (state, _) in enumerate(torch.load(stored / case / "versions.pt")):
        metadata = ek.load(stored / case / "checkpoint", module, *optimizers, upto=upto)
        assert metadata == {"minute": upto}
        assert_holds(cases.state_of(module, optimizers), state, **EXACT)


@pytest.mark.parametrize("case", published.CASES)
def test_a_frozen_file_answers_as_it_did_and_takes_the_next_delta(stored, case):
    folder = stored / case
    like = cases.TABLES["din"]()[0] if case == "frozen-din" else None
    mapped = ek.load_frozen(folder / "model.frozen", like, verify=True)
    pickled = torch.load(folder / "patched.pt", weights_only=False)
    versions = torch.load(folder / "versions.pt")
    for frozen, number in [
        (mapped, 1),
        (ek.refresh(mapped, folder / "checkpoint"), 2),
        (pickled, 2),
    ]:
        assert_close(cases.forward(frozen, cases.batch(9)), versions[number][1])


@pytest.mark.skipif(torch.__version__ < "2.13", reason="written by torch 2.13")
def test_an_exported_program_with_a_patch_runs(stored):
    program = torch.export.load(stored / "program.pt2").module()
    _, expected = torch.load(stored / "frozen-int8/versions.pt")[2]
    assert_close(program(cases.batch(9).sparse), expected)
