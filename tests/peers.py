"""embkit inside TorchRec's models, Lightning and Accelerate. `make test-peers` runs this."""

import copy
import pickle

import lightning
import pytest
import torch
import torchrec
from accelerate import Accelerator
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torchrec.models.dlrm import DLRM

import embkit as ek
from tests import test_product
from tests.optim.test_dense import parts_for, train_by_hand
from tests.training.helpers import assert_same_state, batch_of, small_model


def table(name, features, dim=4, **options):
    shape = {"num_embeddings": 9, "embedding_dim": dim}
    return torchrec.EmbeddingBagConfig(name=name, feature_names=features, **shape, **options)


def jagged(names, size=6):
    lengths = torch.randint(3, (len(names) * size,))
    values = torch.randint(9, (int(lengths.sum()),))
    return torchrec.KeyedJaggedTensor(names, values, torch.rand(len(values)), lengths)


def test_torchrecs_dlrm_trains_on_the_stand_in():
    mean = torchrec.PoolingType.MEAN
    bags = torchrec.EmbeddingBagCollection(
        [table("s", ["a", "b"]), table("t", ["c"], pooling=mean)]
    )
    models = []
    for each in (ek.from_torchrec(bags), bags):
        torch.manual_seed(0)
        models.append(DLRM(each, 2, [8, 4], [8, 1]))
    optimizers = [
        ek.optim.SGD(models[0], 0.1),
        *(torch.optim.SGD(m.parameters(), 0.1) for m in models),
    ]
    for _ in range(5):
        inputs = (torch.randn(6, 2), jagged(["c", "unused", "b", "a"]))
        found, expected = (model(*inputs) for model in models)
        assert_close(found, expected)
        (found.square() + expected.square()).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    ours = models[0].sparse_arch.embedding_bag_collection
    assert_close(ours.table("s").get(torch.arange(9)), bags.embedding_bags["s"].weight)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_widths_and_features_in_several_tables(is_weighted):
    tables = [table("s", ["a", "b"]), table("t", ["c"], 16), table("u", ["d", "a"]), table("e", [])]
    bags = torchrec.EmbeddingBagCollection(tables, is_weighted)
    features = jagged(list("edcba"))
    ours = ek.from_torchrec(bags)
    for each in (ours, ek.freeze(ours), pickle.loads(pickle.dumps(ours))):
        assert_close(each(features).to_dict(), bags(features).to_dict())
        assert each(features).keys() == ["a@s", "b", "c", "d", "a@u", "e"]


def test_tables_on_the_meta_device_start_empty():
    bags = torchrec.EmbeddingBagCollection([table("s", ["a"])], device=torch.device("meta"))
    ours = ek.from_torchrec(bags)
    ours(torchrec.KeyedJaggedTensor(["a"], torch.tensor([2**60]), lengths=torch.tensor([1])))
    assert ours.table("s").keys().tolist() == [2**60]
    with pytest.raises(TypeError, match="EmbeddingBagCollection"):
        ek.from_torchrec(torch.nn.EmbeddingBag(2, 2))


def loader(seeds):
    batches = [batch_of(16, seed=seed) for seed in seeds]
    return DataLoader(batches, batch_size=None, collate_fn=copy.copy)


class Clicks(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = small_model()

    def training_step(self, batch):
        return binary_cross_entropy_with_logits(self.model(batch), batch.labels)

    def configure_optimizers(self):
        optimizer = ek.optim.combine(*parts_for(self))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def test_lightning_trains_clips_saves_and_resumes(tmp_path):
    options = {"gradient_clip_val": 0.05, "accelerator": "cpu", "default_root_dir": tmp_path}
    first = lightning.Trainer(max_epochs=1, **options)
    first.fit(Clicks(), loader([1, 2]))
    first.save_checkpoint(tmp_path / "first.ckpt")
    resumed = Clicks()
    second = lightning.Trainer(max_epochs=2, **options)
    second.fit(resumed, loader([3, 4]), ckpt_path=tmp_path / "first.ckpt")
    assert_same_state(resumed.model, train_by_hand([1, 2, 3, 4]))


@pytest.mark.parametrize("safe_serialization", [False, True])
def test_accelerate_trains_clips_saves_and_resumes(safe_serialization, tmp_path):
    for seeds in ([1, 2], [3, 4]):
        accelerator = Accelerator(cpu=True)
        model = small_model()
        optimizer = ek.optim.combine(*parts_for(model))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        prepared = accelerator.prepare(model, optimizer, scheduler, loader(seeds))
        model, optimizer, scheduler, batches = prepared
        if seeds[0] > 1:
            accelerator.load_state(tmp_path)
        for batch in batches:
            accelerator.backward(binary_cross_entropy_with_logits(model(batch), batch.labels))
            ek.clip_grad_norm_(model, 0.05)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        accelerator.save_state(tmp_path, safe_serialization=safe_serialization)
    assert_same_state(model, train_by_hand([1, 2, 3, 4]))
    ek.save(tmp_path / "own", model, optimizer)
    ek.load(tmp_path / "own", model, *optimizer.optimizer.optimizers)


def test_the_recipes_run(tmp_path, monkeypatch):
    test_product.test_examples_run(test_product.ROOT / "docs/trainers.md", tmp_path, monkeypatch)
