"""Lightning in one process, stopped and resumed at every kind of checkpoint."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import h5feed.torch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


class Witness(lightning.LightningModule):
    def __init__(self, estimate=False):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.estimate, self.trained, self.validated = estimate, [], []

    def training_step(self, batch):
        self.trained += batch["index"].tolist()
        return self.layer(batch["x"]).sum()

    def validation_step(self, batch):
        self.validated += batch["index"].tolist()

    def predict_step(self, batch):
        return batch["index"]

    def configure_optimizers(self):
        if self.estimate:
            assert self.trainer.estimated_stepping_batches == 12
        return torch.optim.SGD(self.parameters(), lr=0)


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saving = {"enable_checkpointing": "callbacks" in options}
    return lightning.Trainer(accelerator="cpu", max_epochs=3, **quiet, **saving, **options)


def fit(dataset, *, validate=False, resume=None, estimate=False, **options):
    """Three epochs of four steps."""
    loader = h5feed.torch.Loader(dataset, 15, shuffle=True)
    validation = h5feed.torch.Loader(dataset, 15, shuffle=True, fixed_epoch=7) if validate else None
    model = Witness(estimate)
    trainer(**options).fit(model, loader, validation, ckpt_path=resume)
    return model


@pytest.fixture(scope="module")
def whole(order):
    return order(0) + order(1) + order(2)


def test_early_iterators_and_the_sanity_check_use_up_nothing(numbered, order, whole):
    model = fit(numbered, validate=True, estimate=True)
    assert model.trained == whole
    assert model.validated == order(7)[:30] + order(7) * 3


def test_predictions_come_in_the_order_of_the_dataset(numbered):
    predictions = trainer().predict(Witness(), h5feed.torch.Loader(numbered, 15))
    assert torch.cat(predictions).tolist() == list(range(50))


def test_an_epoch_that_is_cut_short_is_followed_by_the_next(numbered, order):
    model = fit(numbered, limit_train_batches=2)
    assert model.trained == order(0)[:30] + order(1)[:30] + order(2)[:30]


@pytest.mark.parametrize(
    ("saving", "training"),
    [
        pytest.param({"every_n_train_steps": 1}, {}, id="step"),
        pytest.param({"every_n_train_steps": 1}, {"validate": True}, id="step, validating"),
        pytest.param({}, {}, id="epoch"),
        pytest.param({}, {"validate": True}, id="epoch, validating"),
        pytest.param({"save_on_train_epoch_end": False}, {"validate": True}, id="validation"),
        pytest.param({}, {"validate": True, "val_check_interval": 2}, id="validation mid-epoch"),
    ],
)
@pytest.mark.parametrize("estimate", [False, True])
def test_every_checkpoint_resumes_at_the_next_batch(
    numbered, whole, tmp_path, saving, training, estimate
):
    """`estimated_stepping_batches` has Lightning set its loaders up before it reads the state."""
    training = training | {"estimate": estimate}
    checkpoints = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **saving)
    fit(numbered, callbacks=[checkpoints], **training)
    resumed = {
        int(path.stem.removeprefix("step=")): fit(numbered, resume=path, **training).trained
        for path in tmp_path.iterdir()
    }
    assert len(resumed) >= 3
    assert resumed == {step: whole[step // 4 * 50 + step % 4 * 15 :] for step in resumed}


class PairWitness(Witness):
    def training_step(self, batch):
        return sum(map(super().training_step, batch))


@pytest.mark.parametrize("estimate", [False, True])
@pytest.mark.parametrize("saving", [{"every_n_train_steps": 1}, {}], ids=["step", "epoch"])
def test_several_loaders_each_resume_at_their_next_batch(numbered, tmp_path, saving, estimate):
    def trained(resume=None, **options):
        loaders = [h5feed.torch.Loader(numbered, 15, shuffle=True, seed=seed) for seed in (1, 2)]
        model = PairWitness(estimate)
        trainer(**options).fit(model, loaders, ckpt_path=resume)
        return model.trained

    whole = trained(callbacks=[ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **saving)])
    resumed = {int(path.stem.removeprefix("step=")): trained(path) for path in tmp_path.iterdir()}
    assert len(resumed) >= 3
    assert resumed == {step: whole[step // 4 * 100 + step % 4 * 30 :] for step in resumed}
