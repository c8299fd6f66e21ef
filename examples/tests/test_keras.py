"""What a Keras model really gets. KERAS_BACKEND picks the backend."""

import os
import subprocess
import sys

import h5py
import keras
import numpy as np
import pytest

import h5feed.keras


class Witness(keras.Model):
    """Notes the samples that it is trained on, in weights, so that compiled steps do so too."""

    def __init__(self):
        super().__init__()
        self.scale = self.add_weight(shape=(), initializer="ones")
        self.notes = self.add_weight(shape=(400,), initializer="zeros", trainable=False)

    def build(self, _):
        pass

    def call(self, x, training=False):
        if training:
            self.notes.assign(keras.ops.concatenate([self.notes, x[:, 0] + 1])[-400:])
        return x * self.scale

    def trained(self):
        return [int(note) - 1 for note in self.notes.numpy() if note]


def witness(**options):
    model = Witness()
    model.compile(keras.optimizers.SGD(0.0), "mae", **options)
    return model


def shuffled(dataset):
    """Four batches an epoch."""
    return h5feed.keras.Loader(dataset, 15, x="x", y="y", shuffle=True)


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_fit_gets_each_epoch_whole_although_it_peeks(numbered, order, steps_per_execution):
    model, loader = witness(steps_per_execution=steps_per_execution), shuffled(numbered)
    model.fit(loader, epochs=2, verbose=0)
    model.fit(loader, verbose=0)
    assert model.trained() == order(0) + order(1) + order(2)
    assert loader.epoch == 3


def test_steps_per_epoch_cuts_a_pass_up_and_skips_nothing(numbered, order):
    model = witness()
    model.fit(shuffled(numbered), epochs=4, steps_per_epoch=2, verbose=0)
    assert model.trained() == order(0) + order(1)


def test_fits_that_stop_short_do_not_repeat_their_samples(numbered, order):
    model, loader = witness(), shuffled(numbered)
    for _ in range(2):
        model.fit(loader, steps_per_epoch=1, verbose=0)
    assert model.trained() == order(0)[:15] + order(1)[:15]


def test_set_epoch_goes_with_initial_epoch(numbered, order):
    model, loader = witness(), shuffled(numbered)
    loader.set_epoch(3)
    model.fit(loader, initial_epoch=3, epochs=5, verbose=0)
    assert model.trained() == order(3) + order(4)


def test_a_callback_that_counts_the_batches_disturbs_nothing(numbered, order):
    model, loader = witness(), shuffled(numbered)
    counting = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: loader.num_batches)
    model.fit(loader, epochs=2, callbacks=[counting], verbose=0)
    assert model.trained() == order(0) + order(1)


def test_validation_evaluate_and_predict_each_start_at_the_first_sample(numbered):
    model, loader = witness(), h5feed.keras.Loader(numbered, 15, x="x", y="y")
    history = model.fit(shuffled(numbered), validation_data=loader, epochs=2, verbose=0).history
    assert history["val_loss"] == pytest.approx([24.5, 24.5])
    assert model.evaluate(loader, steps=1, verbose=0) == pytest.approx(7)
    assert model.predict(loader, verbose=0)[:, 0].tolist() == list(range(50))
    assert witness().predict(loader, verbose=0)[:, 0].tolist() == list(range(50))


def test_a_look_at_one_batch_leaves_the_next_loop_whole(numbered):
    with h5feed.keras.Loader(numbered, 15, x="index") as loader:
        assert loader[0][0].tolist() == list(range(15))
        by_number = [loader[number][0] for number in range(len(loader))]
        assert np.concatenate(by_number).tolist() == list(range(50))
        loader[0]
        assert np.concatenate([x for (x,) in loader]).tolist() == list(range(50))
        with pytest.raises(IndexError):
            loader[4]


def test_inputs_and_targets_may_be_lists_and_dicts(numbered):
    a, b = keras.Input((1,), name="a"), keras.Input((1,), name="b")
    model = keras.Model({"a": a, "b": b}, [a + b, a - b])
    model.compile(loss=["mae", "mae"])
    loader = h5feed.keras.Loader(numbered, 25, x={"a": "y", "b": "x"}, y=["y", "x"])
    assert model.evaluate(loader, verbose=0) == pytest.approx([24.5, 24.5, 0])


def test_valid_as_the_weight_keeps_repeats_out_of_a_metric(numbered):
    model = witness(weighted_metrics=["mae"])
    loader = h5feed.keras.Loader(
        numbered,
        2,
        x="x",
        y="y",
        sample_weight="_valid",
        indices=[4, 5, 6, 7, 8],
        rank=1,
        world_size=2,
    )
    assert model.evaluate(loader, verbose=0, return_dict=True)["mae"] == pytest.approx(6.5)


def test_class_weight_counts(numbered):
    loader = h5feed.keras.Loader(numbered, 2, x="x", y="y", indices=[1, 2])
    history = witness().fit(loader, class_weight={2: 0, 4: 10}, verbose=0).history
    assert history["loss"] == pytest.approx([10])


def test_what_keras_cannot_take_is_refused_by_name(numbered, tmp_path):
    with pytest.raises(ValueError, match="needs y"):
        h5feed.keras.Loader(numbered, x="x", sample_weight="y")
    with pytest.raises((ValueError, h5feed.ConfigError), match="nope"):
        h5feed.keras.Loader(numbered, x="nope")[0]
    with h5py.File(tmp_path / "ragged.h5", "w") as file:
        file.create_dataset("rows", (3,), h5py.vlen_dtype("f4"))
    with (
        h5feed.open(tmp_path / "ragged.h5", workers=1) as ragged,
        pytest.raises(ValueError, match=r"'rows' varies.*pad_value"),
    ):
        h5feed.keras.Loader(ragged, x="rows")[0]


@pytest.mark.parametrize(("name", "value"), [("workers", 2), ("use_multiprocessing", True)])
def test_workers_of_keras_are_refused(numbered, name, value):
    with h5feed.keras.Loader(numbered, 15, x="x") as loader:
        setattr(loader, name, value)
        with pytest.raises(ValueError, match="reorder or repeat"):
            witness().predict(loader, verbose=0)


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="it needs a JAX distribution")
def test_a_second_split_by_keras_is_refused(numbered, monkeypatch):
    monkeypatch.setattr(keras.distribution.DataParallel, "num_data_shards", 2)
    with keras.distribution.DataParallel().scope(), pytest.raises(ValueError, match="auto_shard"):
        witness().fit(shuffled(numbered), verbose=0)
    with keras.distribution.DataParallel(auto_shard_dataset=False).scope():
        assert len(shuffled(numbered)[0]) == 2


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="the run on JAX starts the other")
def test_all_this_holds_on_the_torch_backend_too():
    command = [sys.executable, "-m", "pytest", "-q", __file__]
    subprocess.run(command, env=os.environ | {"KERAS_BACKEND": "torch"}, check=True)
