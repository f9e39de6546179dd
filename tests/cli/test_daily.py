"""A daily job: `train --resume`, and `score --keep`."""

import csv
import io
import random
import signal

import pytest
import torch
from torch.testing import assert_close

import embkit as ek
from tests.cli.test_cli import embkit
from tests.test_product import python
from tests.training.helpers import assert_same_state

ROLES = "--label click --label buy --sample-weight w --user user --buckets price=4"
ROLES += " --cross user,price --ignore request --dim 4"
OPTIONS = {"sample_weight": "w", "user": "user", "buckets": {"price": 4}, "ignore": ["request"]}


def write_day(path, day):
    rng = random.Random(day)
    lines = ["request,click,buy,w,user,price,age"]
    for number in range(300):
        user = rng.randrange(5 * day, 5 * day + 10)
        labels = f"{int(rng.random() < 0.2 + user % 2 / 2)},{rng.randrange(2)}"
        numbers = f"{rng.random() * day:.3f},{rng.random() * day:.3f}"
        lines.append(f"{number:04},{labels},{rng.randint(1, 3)},{user},{numbers}")
    path.write_text("\n".join(lines))
    return path


@pytest.fixture
def days(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [write_day(tmp_path / f"day{day}.csv", day) for day in (1, 2)]
    embkit(*f"train day1.csv {ROLES} --holdout 0 --lr 0.1 --device cpu --out model".split())
    return paths


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("flags", ["", "--delta", "--out next"])
def test_two_days_equal_one_process(days, flags):
    embkit(*f"train day2.csv --resume model --holdout 0 --epochs 2 --device cpu {flags}".split())

    torch.manual_seed(0)
    first = ek.read(days[0], label=["click", "buy"], cross=[("user", "price")], **OPTIONS)
    shape = {"rank": 32, "pooling": "sqrtn"}
    model = ek.models.DCNv2(first.slots, 4, num_dense=1, num_labels=2, **shape)
    optimizers = [ek.optim.Adagrad(model, 0.1), torch.optim.Adam(model.parameters())]
    ek.fit(model, first, optimizers=optimizers, batch_size=256)
    torch.manual_seed(0)
    ek.fit(model, ek.read(days[1], like=first), optimizers=optimizers, batch_size=256, epochs=2)

    resumed, schema = ek.load_model("next" if "next" in flags else "model")
    assert schema == first.schema
    assert_same_state(resumed, model)


def test_a_resumed_model_keeps_its_scaling_and_takes_a_new_rate(days):
    before, schema = ek.load_model("model")
    command = "train day2.csv --resume model --dense-lr 0 --monitor user_auc/click"
    assert "click: AUC" in embkit(*command.split()).output
    after, later = ek.load_model("model")
    assert later == schema and after.bag.num_keys() > before.bag.num_keys()
    assert_close(list(after.parameters()), list(before.parameters()))


KILLED = """
import os, signal, embkit._cli
os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)  # when all else has been written
embkit._cli.main()
"""


@pytest.mark.slow
def test_a_killed_run_leaves_the_first_day(days):
    before, _ = ek.load_model("model")
    command = ["train", "day2.csv", "--resume", "model", "--holdout", "0", "--device", "cpu"]
    assert python("-c", KILLED, *command).returncode == -signal.SIGKILL
    assert_same_state(ek.load_model("model")[0], before, atol=0, rtol=0)
    assert "added a delta" in embkit(*command, "--delta").output


@pytest.mark.filterwarnings("ignore:the loss was NaN")
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--resume model --dim 16 --label buy", "decides --label, --dim"),
        ("--resume model --delta --out other", "--delta adds to the folder of --resume"),
        ("--label click --delta --out model", "--delta adds to the folder of --resume"),
        ("--label click", "--out must name"),
        ("--resume model --lr -1", "--lr must be"),
        ("--resume model --holdout 1", "--holdout must be"),
        ("--resume model --monitor acu", "monitor must be one of"),
        ("--resume model --holdout 0 --monitor auc", "--monitor needs"),
        ("--label click --buckets price=x --out model", "--buckets must be"),
        ("--resume model --holdout 0 --dense-lr 1e30 --batch-size 8", "nothing was saved"),
        ("--resume model --holdout 0 --dense-lr 1e20 --batch-size 999", "nothing was saved"),
        ("--label click --out day1.csv/model", "within the file"),
        ("--label click --model wide --out model", "--model must be one of"),
    ],
)
def test_a_refused_run_changes_nothing(days, flags, message):
    before = files_in(days[0].parent / "model")
    with pytest.raises(ValueError, match=message):
        embkit("train", "day2.csv", *flags.split())
    assert files_in(days[0].parent / "model") == before


def test_a_folder_without_optimizers_resumes_but_takes_no_delta(days):
    ek.save_model("model", *ek.load_model("model"))
    command = ["train", "day2.csv", "--resume", "model"]
    with pytest.raises(ValueError, match="once without --delta"):
        embkit(*command, "--delta")
    with pytest.warns(UserWarning, match="starts afresh"):
        embkit(*command)


def test_kept_columns_come_back_as_they_were(days):
    ids = ["007", 'a,"b"', "=1+1", "zwölf\nlines", "", "NA", " 1.50"]
    requests = [{"request": each, "user": 6, "price": 0.5, "age": len(each)} for each in ids]
    with open("new.csv", "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, requests[0], quoting=csv.QUOTE_NONNUMERIC)
        writer.writeheader()
        writer.writerows(requests)
    embkit(*["score", "model", "new.csv", "--keep", "request,user", "--out", "p.csv"])
    with open("p.csv", newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["request", "user", "prediction_click", "prediction_buy"]
    assert [row[:2] for row in rows] == [[each, "6"] for each in ids]
    model, schema = ek.load_model("model")
    found = torch.tensor([[float(cell) for cell in row[2:]] for row in rows])
    assert_close(found, ek.predict(model, schema.encode(requests)))
    with pytest.raises(ValueError, match="no column 'id'"):
        embkit("score", "model", "new.csv", "--keep", "id")


def test_a_regression_on_numbers_alone_is_trained_and_scored(tmp_path):
    log = "y,x\n" + "".join(f"{i % 9 - 4},{i % 9 - 3.5}\n" for i in range(400))
    flags = "--label y --task regression --batch-size 8 --out"
    assert "held-out RMSE" in embkit("train", "-", *flags.split(), tmp_path, input=log).output
    scored = embkit("score", tmp_path, "-", input=log)
    values = [float(row["prediction"]) for row in csv.DictReader(io.StringIO(scored.stdout))]
    assert values[:9] == pytest.approx(range(-4, 5), abs=0.6) and "RMSE" in scored.stderr
