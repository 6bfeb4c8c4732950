"""lightly's methods keep a momentum encoder, which is frozen and yet changes, and a memory bank."""

import copy

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

import lightning_kit as kit
from tests.downstream import jobs
from tests.helpers import assert_identical, weights

pytest.importorskip("lightly")

from lightly.data import LightlyDataset
from lightly.embedding import SelfSupervisedEmbedding
from lightly.loss import NTXentLoss
from lightly.models import ResNetGenerator
from lightly.models.modules import MoCoProjectionHead
from lightly.models.utils import deactivate_requires_grad, update_momentum
from lightly.transforms import MoCoV2Transform
from lightly.utils.benchmarking import BenchmarkModule
from torchvision.datasets import FakeData
from torchvision.transforms import ToTensor

IMAGES = torch.rand(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def loader(transform, **options):
    images = LightlyDataset.from_torch_dataset(FakeData(24, (3, 16, 16), 2), transform)
    return DataLoader(images, batch_size=8, **options)


def views():
    return loader(MoCoV2Transform(input_size=16), shuffle=True)


def backbone():
    """Its last convolutions are large enough to be omitted, if they were taken for a frozen base."""
    layers = list(ResNetGenerator("resnet-9", width=0.25).children())
    return nn.Sequential(*layers[:-1], nn.AdaptiveAvgPool2d(1))


class MoCo(BenchmarkModule):
    """It validates by its neighbours in a bank of features, which it builds in a hook."""

    def __init__(self):
        super().__init__(loader(ToTensor()), num_classes=2, knn_k=3)
        self.backbone, self.head = backbone(), MoCoProjectionHead(128, 16, 8)
        self.momentum = copy.deepcopy(nn.Sequential(self.backbone, nn.Flatten(), self.head))
        deactivate_requires_grad(self.momentum)
        self.criterion = NTXentLoss(memory_bank_size=(16, 8))

    def forward(self, x):
        return self.head(self.backbone(x).flatten(1))

    def training_step(self, batch, batch_idx):
        update_momentum(self.backbone, self.momentum[0], m=0.9)
        update_momentum(self.head, self.momentum[2], m=0.9)
        query, key = batch[0]
        return self.criterion(self(query), self.momentum(key))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


class TwoViews(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = backbone()

    def forward(self, *views):
        return [self.backbone(view).flatten(1) for view in views]


def fit(*callbacks):
    pl.seed_everything(0)
    model, trainer = MoCo(), pl.Trainer(max_epochs=2, callbacks=list(callbacks), **jobs.QUIET)
    trainer.fit(model, views(), loader(ToTensor()))
    return model, trainer


@pytest.mark.parametrize("resume", [[], [kit.ExactResume(0)]], ids=["", "ExactResume"])
def test_training_is_undisturbed_and_the_average_predicts_before_and_after_a_save(resume):
    stock, _ = fit(recorder := jobs.Recorder(), *resume)
    ours, trainer = fit(*jobs.callbacks(export_path="net.pt2"), *resume)
    with kit.use_weights(ours, "training"):
        assert_identical(weights(ours), weights(stock))
    assert_identical(ours.criterion.memory_bank.bank, stock.criterion.memory_bank.bank)

    training, training_bank = stock.eval()(IMAGES), stock._train_features
    jobs.give_average(stock, recorder)
    stock.on_validation_epoch_start()
    jobs.assert_averaged(ours._train_features, average=stock._train_features, training=training_bank)
    (predicted,) = trainer.predict(ours, DataLoader(IMAGES, batch_size=4))
    jobs.assert_averaged(predicted, average=stock(IMAGES), training=training)

    loaded = MoCo.load_from_checkpoint(trainer.checkpoint_callback.best_model_path).eval()
    assert_identical(loaded(IMAGES), predicted)
    assert_identical(dict(loaded.momentum.named_parameters()), dict(stock.momentum.named_parameters()))
    torch.testing.assert_close(kit.load_executable("net.pt2")(IMAGES), predicted)


def test_its_embedding_class_embeds_with_the_average():
    def embed(encoder):
        return encoder.embed(loader(ToTensor()))[0]

    def fit_encoder(*callbacks):
        pl.seed_everything(0)
        model = TwoViews()
        encoder = SelfSupervisedEmbedding(model, NTXentLoss(), torch.optim.Adam(model.parameters()), views())
        pl.Trainer(max_epochs=2, callbacks=list(callbacks), **jobs.QUIET).fit(encoder)
        return encoder

    stock = fit_encoder(recorder := jobs.Recorder())
    training = embed(stock)
    jobs.give_average(stock, recorder)
    ours = fit_encoder(*jobs.callbacks())
    jobs.assert_averaged(embed(ours), average=embed(stock), training=training)


def test_the_docs_sample():
    sample = jobs.follow("lightly")
    path = sample["trainer"].checkpoint_callback.best_model_path
    assert_identical(
        torch.load(path)["state_dict"]["backbone.0.weight"], torch.load("backbone.pt")["0.weight"]
    )
