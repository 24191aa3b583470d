"""`sf.BackupAndRestore` with several optimizers, and with variables that the first step makes."""

import functools
import json
import zipfile

import keras
import pytest
from marks import unwarned
from models import assert_same_weights, linear
from support import regression

import keras_sharedfeed as sf

pytestmark = [pytest.mark.backends("tensorflow", "torch"), unwarned]
X, _ = regression(16)


def gradients(loss_of, model):
    if keras.backend.backend() == "torch":
        import torch

        loss = loss_of()
        return torch.autograd.grad(loss, [weight.value for weight in model.trainable_weights])
    import tensorflow as tf

    with tf.GradientTape() as tape:
        loss = loss_of()
    return tape.gradient(loss, model.trainable_weights)


class Gan(keras.Model):
    def __init__(self, keeps, late_layers=False):
        super().__init__()
        keras.utils.set_random_seed(0)
        first = lambda width: [] if late_layers else [keras.Input((width,))]  # noqa: E731
        self.maker = keras.Sequential([*first(2), keras.layers.Dense(4)])
        self.critic = keras.Sequential([*first(4), keras.layers.Dense(1)])
        self.noise, self.built = keras.random.SeedGenerator(1), True
        self.compile()
        pair = keras.optimizers.Adam(0.1), keras.optimizers.SGD(0.1, momentum=0.9)
        if keeps == "attributes":
            self.first, self.second = pair
        elif keeps == "the compiled one":
            self.compile(pair[0])
            self.second = pair[1]
        else:
            self.kept = {"all": list(pair)}
        self.pair = lambda: pair

    def call(self, x):
        return self.critic(self.maker(x[:, :2]))

    def train_step(self, real):
        noise = keras.random.normal((4, 2), seed=self.noise)
        fake = lambda: keras.ops.mean(self.critic(self.maker(noise)))  # noqa: E731
        losses = lambda: fake() - keras.ops.mean(self.critic(real)), lambda: -fake()
        for model, loss, optimizer in zip(
            (self.critic, self.maker), losses, self.pair(), strict=True
        ):
            optimizer.apply(gradients(loss, model), model.trainable_weights)
        return {}


def fit(folder, model, crash_at=None):
    def crash(batch, logs):
        if int(model.pair()[0].iterations) == crash_at:
            raise ConnectionError

    callbacks = [
        sf.BackupAndRestore(folder, 1),
        keras.callbacks.LambdaCallback(on_train_batch_end=crash),
    ]
    model.fit(sf.SharedQueueDataset(X, 4, workers=0), epochs=2, callbacks=callbacks, verbose=0)
    return model


def crash(folder, model):
    with pytest.raises(ConnectionError):
        fit(folder, model, crash_at=6)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """A run that is not interrupted. Where a model keeps its optimizers changes no number."""
    folder = tmp_path_factory.mktemp("whole")
    return functools.cache(lambda late_layers: fit(folder, Gan("attributes", late_layers)))


def as_of_0_1_0(folder):
    with zipfile.ZipFile(folder / "backup.zip") as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    head = json.loads(files["backup.json"])
    del head["optimizers"]
    with zipfile.ZipFile(folder / "backup.zip", "w") as archive:
        for name, data in (files | {"backup.json": json.dumps(head)}).items():
            archive.writestr(name, data)


@pytest.mark.parametrize(
    ("keeps", "late_layers", "is_old"),
    [
        ("attributes", False, False),
        ("attributes", False, True),
        ("a list in a dict", False, False),
        ("a list in a dict", True, False),
        # On torch, Keras builds that one for all variables before the first step.
        pytest.param("the compiled one", False, False, marks=pytest.mark.backends("tensorflow")),
    ],
)
def test_a_gan_resumes_exactly(whole, tmp_path, keeps, late_layers, is_old):
    crash(tmp_path, Gan(keeps, late_layers))
    if is_old:
        as_of_0_1_0(tmp_path)
    resumed = fit(tmp_path, Gan(keeps, late_layers))
    assert_same_weights(resumed, whole(late_layers), tolerance=0)
    assert [int(optimizer.iterations) for optimizer in resumed.pair()] == [8, 8]


def test_a_backup_holds_the_state_of_callbacks_that_fit_gets_as_a_callback_list(tmp_path):
    model, stopper = linear(run_eagerly=True), keras.callbacks.EarlyStopping("loss")
    backup = sf.BackupAndRestore(tmp_path, delete_checkpoint=False)
    callbacks = keras.callbacks.CallbackList([stopper, backup], add_history=True, model=model)
    model.fit(sf.SharedQueueDataset((X, X[:, 0]), 16, workers=0), callbacks=callbacks, verbose=0)
    with zipfile.ZipFile(tmp_path / "backup.zip") as archive:
        (saved,) = json.loads(archive.read("backup.json"))["callbacks"].values()
    assert saved["best"] == model.history.history["loss"][0]


@pytest.mark.backends("torch")
def test_an_optimizer_of_torchs_goes_on_from_its_state(tmp_path):
    import torch

    class WithTorch(Gan):
        def __init__(self):
            super().__init__("attributes")
            self.own = torch.optim.Adam(self.critic.parameters(), 0.1)

        def train_step(self, real):
            self.own.zero_grad()
            self.critic(real).square().mean().backward()
            self.own.step()
            return super().train_step(real)

    expected = fit(tmp_path, WithTorch())
    with pytest.raises(ConnectionError):
        fit(tmp_path, WithTorch(), crash_at=3)
    assert_same_weights(fit(tmp_path, WithTorch()), expected, tolerance=0)
