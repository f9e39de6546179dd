import random

import pytest
import torch
from typer.testing import CliRunner

import embkit as ek
from embkit._cli import app


def embkit(*arguments, **options):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Users below 10 click, and others do not."""
    folder, rng = tmp_path_factory.mktemp("cli"), random.Random(0)
    users = [rng.randrange(20) for _ in range(3000)]
    lines = [f"{int(user < 10)},{user},{rng.random():.3f},a|{rng.randrange(5)}\n" for user in users]
    (folder / "log.csv").write_text("click,user,price,tags\n" + "".join(lines))
    result = embkit(
        "train",
        folder / "log.csv",
        "--label",
        "click",
        "--list",
        "tags=|",
        "--out",
        folder / "model",
    )
    assert "held-out AUC 1.0000" in result.output and "dense=['price']" in result.output
    return folder


REQUESTS = "tags,price,user\n" + "a,0.5,3\na|1,,15\n" * 5


def test_scoring_needs_no_options_and_no_label(trained):
    printed = embkit("score", trained / "model", "-", input=REQUESTS).stdout.split()
    assert printed[0] == "prediction" and len(printed) == 11
    assert min(map(float, printed[1::2])) > max(map(float, printed[2::2]))


def test_predictions_are_split_into_files_that_are_never_overwritten(trained, tmp_path):
    printed = embkit("score", trained / "model", "-", input=REQUESTS).stdout.split()
    arguments = ("score", trained / "model", "-", "--out", tmp_path / "p.csv", "--rows-per-file", 4)
    embkit(*arguments, input=REQUESTS)
    parts = [path.read_text().split()[1:] for path in sorted(tmp_path.iterdir())]
    assert parts == [printed[1:5], printed[5:9], printed[9:]]
    with pytest.raises(ValueError, match=r"p-00000\.csv exists"):
        embkit(*arguments, input=REQUESTS)


def test_a_failed_score_leaves_the_old_predictions(trained, tmp_path):
    (out := tmp_path / "p.csv").write_text("old")
    with pytest.raises(ValueError, match="line 400012, column 'price'"):
        embkit(
            "score",
            trained / "model",
            "-",
            "--out",
            out,
            input=REQUESTS + "a,0.5,333333\n" * 400_000 + "a,x,3",
        )
    assert list(tmp_path.iterdir()) == [out] and out.read_text() == "old"


def test_scoring_does_not_overwrite_its_input(trained):
    with pytest.raises(ValueError, match="also the input"):
        embkit("score", trained / "model", trained / "log.csv", "--out", trained / "log.csv")


def test_inspect_shows_the_tables_and_the_schema(trained):
    shown = embkit("inspect", trained / "model").output
    assert "'bag.user' 20 16 float32" in " ".join(shown.split()) and "label='click'" in shown


def test_scoring_needs_a_checkpoint_with_a_schema(trained, tmp_path):
    ek.save(tmp_path, torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="has no schema"):
        embkit("score", tmp_path, trained / "log.csv")
