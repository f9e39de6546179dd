"""A published checkpoint with two deltas, and frozen files of its first. To write a fixture:

git archive COMMIT | tar -x -C old
cd old && PYTHONPATH=kernels python -m tests.release.published ../tests/fixtures/COMMIT-published
"""

import copy
import shutil
import sys
import tempfile
from pathlib import Path

import torch

import embkit as ek
from tests.release import cases
from tests.release.write import write_program

CASES = ["frozen-float32", "frozen-int8", "frozen-din"]


def write(folder, source, options):
    """`versions.pt` has each version's state, and what a fresh freeze of it answers."""
    module, optimizers = cases.TABLES[source]()
    versions = []
    for number in range(3):
        cases.train(module, optimizers, [2 * number, 2 * number + 1])
        bag = getattr(module, "bag", module)
        table = bag.table("item") if hasattr(bag, "slots") else bag
        table.erase(table.keys()[number : number + 2])
        save = ek.save_delta if number else ek.save
        save(folder / "checkpoint", module, *optimizers, metadata={"minute": number})
        frozen = ek.freeze(module, **options)
        state = copy.deepcopy(cases.state_of(module, optimizers))
        versions.append((state, cases.forward(frozen, cases.batch(9)).detach()))
        if number == 1:
            ek.save_frozen(folder / "model.frozen", frozen)
    torch.save(versions, folder / "versions.pt")
    like = module if hasattr(module, "bag") else None
    patched = ek.refresh(ek.load_frozen(folder / "model.frozen", like), folder / "checkpoint")
    torch.save(patched, folder / "patched.pt")
    return patched


def main(target):
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        patched = {case: write(root / case, *cases.FROZEN[case]) for case in CASES}
        write_program(root / "program.pt2", patched["frozen-int8"], cases.batch(9).sparse)
        shutil.make_archive(target, "zip", root)


if __name__ == "__main__":
    main(sys.argv[1])
