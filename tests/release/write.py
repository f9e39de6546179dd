"""Write a release's fixtures. Run it with that release's code, and never again afterwards:

git archive COMMIT | tar -x -C old && cp -r tests/release old/tests
cd old && PYTHONPATH=kernels python -m tests.release.write ../tests/fixtures/COMMIT
"""

import io
import json
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import embkit as ek
from tests.release import cases, interface


def write_table(folder, build, suffix=""):
    """Store a table in every way after 4 steps, with what 3 more steps make of it."""
    module, optimizers = build()
    cases.train(module, optimizers, range(2))
    ek.save(folder / "checkpoint", module, *optimizers, metadata={"day": 1})
    cases.train(module, optimizers, range(2, 4))
    if type(module) is ek.HashEmbedding:
        module.erase(module.keys()[:2])
    ek.save_delta(folder / "checkpoint", module, *optimizers)
    torch.save(cases.state_of(module, optimizers), folder / f"state{suffix}.pt")
    torch.save((module, optimizers), folder / f"pickle{suffix}.pt")
    cases.train(module, optimizers, range(4, 7))
    torch.save(cases.state_of(module, optimizers), folder / f"later{suffix}.pt")


def write_on_ranks(root):
    for name, build in cases.ON_TWO_RANKS.items():
        write_table(root / name, build, f"-{torch.distributed.get_rank()}")


def write_frozen(folder, source, options):
    module, optimizers = cases.TABLES[source]()
    cases.train(module, optimizers, range(4))
    frozen = ek.freeze(module, **options)
    ek.save(folder / "checkpoint", frozen)
    torch.save(frozen.state_dict(), folder / "state.pt")
    torch.save(frozen, folder / "pickle.pt")
    torch.save(cases.forward(frozen, cases.batch(9)), folder / "output.pt")
    return frozen


def write_program(path, frozen, example):
    program = torch.export.export(frozen, (example,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names the files of the machine that wrote it
    torch.export.save(program, path)


def write_export(folder):
    module, optimizers = cases.TABLES["score-decay"]()
    for delta in (False, True):
        cases.train(module, optimizers, [delta, delta + 2])
        module.shrink()
        ek.export_by_score(folder / "export", module, delta=delta)
    ek.save(folder / "checkpoint", module, *optimizers)
    shutil.copytree(folder / "export", folder / "later")
    cases.train(module, optimizers, range(4, 7))
    ek.export_by_score(folder / "later", module, delta=True)
    served = ek.freeze(module)
    ek.load(folder / "later", served)
    shutil.rmtree(folder / "later")
    torch.save(served.state_dict(), folder / "later.pt")


def write_values(root):
    data = ek.read(io.StringIO(cases.LOG), label="click", lists={"genres": "|"})
    metrics = ek.metrics.CTRMetrics(10)
    metrics.update(torch.tensor([0.15, 0.45, 0.35, 0.85]), torch.tensor([0, 0, 1, 1]))
    options = [ek.CVM(pad_value=2.0), ek.CTRRows(share=3), ek.MinCount(2, 64), ek.LRU(3)]
    options += [ek.LFU(4), ek.TTL(5), cases.DECAY, data.schema]
    values = {
        "options": options,
        "data": data,
        "across": data.shuffle_across_ranks(seed=0),
        "metrics": metrics,
        "positions": ek.StaticHashMap(torch.tensor(cases.KEYS)),
        "plan": ek.plan_memory(1000, 4),
        "workload": ek.bench.Workload("mine", dim=3),
        "sample": ek.bench.Sample(cases.batch(0).sparse, torch.arange(3)),
        "callables": {n: getattr(ek, n) for n in ek.__all__ if callable(getattr(ek, n))},
    }
    (root / "values.pickle").write_bytes(pickle.dumps(values))
    torch.save(options, root / "options.pt")
    torch.save(cases.batch(0), root / "batch.pt")
    torch.save([next(data.batches(40)), data.schema.encode(cases.REQUEST)], root / "encoded.pt")
    (root / "schema.json").write_text(json.dumps(data.schema.to_dict()))


def write_command_line_model(folder):
    folder.mkdir()
    (folder / "log.csv").write_text(cases.LOG)
    for command in (
        "train log.csv --label click --list genres=| --dim 1 --epochs 2 --out model",
        "score model log.csv --out predictions.csv",
    ):
        subprocess.run([sys.executable, "-m", "embkit", *command.split()], cwd=folder, check=True)


def main(target):
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        for case, build in cases.TABLES.items():
            write_table(root / case, build)
        ek.launch(write_on_ranks, 2, root, device="cpu")
        frozen = {case: write_frozen(root / case, *how) for case, how in cases.FROZEN.items()}
        write_program(root / "frozen-din/program.pt2", frozen["frozen-din"], cases.batch(9))
        sparse = cases.batch(9).sparse
        write_program(root / "frozen-int8/program.pt2", frozen["frozen-int8"], sparse)
        write_export(root / "export")
        write_values(root)
        write_command_line_model(root / "command-line")
        shutil.make_archive(target, "zip", root)
    public = {"names": interface.names(), "flags": interface.flags()}
    Path(f"{target}.json").write_text(json.dumps(public, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
