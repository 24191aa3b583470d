"""The installed Keras and TensorFlow have every private name and behaviour that we rely on."""

import contextlib
import gc
import importlib
import json
import operator
import pathlib
import sys
import tomllib

import keras
import numpy as np
import pytest
import tensorflow as tf
from models import assert_same_weights, edit_keras, linear
from support import ROOT, regression, require, run_script

import keras_sharedfeed as sf
from keras_sharedfeed.bridge import compat, tensors
from keras_sharedfeed.sources import shared_list
from keras_sharedfeed.system.sockets import free_ports

X, Y = regression(8)
JAX_TRAINER = "keras.src.backend.jax.trainer"


@pytest.mark.parametrize("module", compat.NAMES)
def test_every_name_is_there(module):
    if module == JAX_TRAINER:
        require("jax")
    home = importlib.import_module(module)
    for entry in compat.NAMES[module]:
        if not entry.endswith("?") or tensors._jax_stacks():
            assert any(hasattr(home, name) for name in entry.rstrip("?").split("|")), entry


def test_every_member_is_there(tmp_path):
    jobs = {
        job: [f"127.0.0.1:{port}"]
        for job, port in zip(["worker", "ps"], free_ports(2), strict=True)
    }
    script = "bridge/missing_members.py"
    printed = "".join(
        run_script(tmp_path, script, way, forked=True) for way in ("mirrored", json.dumps(jobs))
    )
    missing = dict(map(json.loads, printed.splitlines()))
    assert {kind: missing[kind] for kind in compat.MEMBERS} == {kind: [] for kind in compat.MEMBERS}


def test_every_behaviour_and_workaround_has_a_test():
    assert {f"test_keras_{key}" for key in compat.BEHAVIOURS} <= set(globals())
    assert {f"test_workaround_{key}" for key in compat.WORKAROUNDS} <= set(globals())


# test_keras_hub.py goes through the patches of KerasHub, which needs releases of its own.
@pytest.mark.parametrize("name", [n for n, (m, _) in compat.PATCHES.items() if m != compat.HUB])
def test_all_that_we_patch_is_there(name):
    module, _ = compat.PATCHES[name]
    require(module.partition(".")[0])
    *path, attribute = name.split(".")
    owner = importlib.import_module(module)
    assert hasattr(operator.attrgetter(".".join(path))(owner) if path else owner, attribute)


def test_all_that_we_override_is_there():
    owners = {
        "Model": linear(),
        "SeedGenerator": keras.random.SeedGenerator(0),
        "BatchNormalization": keras.layers.BatchNormalization(),
        "Optimizer": keras.optimizers.SGD(),
        "Metric": keras.metrics.Mean(),
        "Iterator": iter(tf.data.Dataset.range(1)),
        "keras.Variable": keras.Variable(0),
        "ModelCheckpoint": keras.callbacks.ModelCheckpoint("model.keras"),
        "CSVLogger": keras.callbacks.CSVLogger("log.csv"),
        "TensorBoard": keras.callbacks.TensorBoard(),
        "BackupAndRestore": keras.callbacks.BackupAndRestore("backup"),
    }
    for entry in compat.OVERRIDES:
        kind, _, name = entry.rpartition(".")
        assert name in compat.MEMBERS.get(kind, ()) or hasattr(owners[kind], name), entry


def test_a_fit_in_one_process_patches_three_functions_of_keras_and_none_of_tensorflow(tmp_path):
    found = run_script(tmp_path, "bridge/patched_functions.py", forked=True).split()
    assert found == ["EpochIterator.__new__", "get_data_adapter", "train_validation_split"]
    assert set(found) <= set(compat.PATCHES)


def test_the_ddp_method_tells_whether_keras_uses_distributed_data_parallel():
    trainer = (pathlib.Path(keras.__file__).parent / "src/backend/torch/trainer.py").read_text()
    assert (f"def {compat.DDP_METHOD}(" in trainer) == ("DistributedDataParallel" in trainer)


def test_workaround_false_class():
    values = [*map(str, range(shared_list.LONG))]
    shared = shared_list.shared(values)
    assert isinstance(shared, list)
    assert ",".join(shared) == ",".join(values)  # `join` reads the items of a subclass directly.


@pytest.mark.parametrize("newline", ["", "\n", "\r", "\r\n"])
def test_workaround_newline(newline):
    with open(__file__, encoding="utf-8", newline=newline) as file:
        assert [one for one in gc.get_referents(file) if type(one) is str][:2] == ["utf-8", newline]


def test_workaround_trial_trace():
    (model := keras.Sequential([keras.layers.Dense(1)])).compile("sgd", "mse")
    tf.function(model.train_step).get_concrete_function((tf.constant(X), tf.constant(Y)))
    assert model.built and model.optimizer.built
    assert int(model.optimizer.iterations) == 0


class Spy:
    """Stands in for Keras's epoch iterator, with no more than a `Feed` has."""

    num_batches = 1

    def __init__(self, log):
        self.log = log

    def reset(self):
        self.log.append("reset")

    def __iter__(self):
        self.log.append("draw")
        yield 0, 0, iter([(tf.constant(X), tf.constant(Y))])

    @contextlib.contextmanager
    def catch_stop_iteration(self):
        self.log.append("enter")
        yield
        self.log.append("exit")


@pytest.fixture
def spied(monkeypatch):
    """What Keras does with its iterators, and the caller, arguments and keywords of each."""
    log, made = [], []

    def new(cls, *arguments, **keywords):
        caller = sys._getframe(1)
        made.append((caller.f_code.co_name, dict(caller.f_locals), arguments, keywords))
        return Spy(log)

    sf.SharedQueueDataset([0], 1).close()  # or Keras would be left with `object.__new__`
    monkeypatch.setattr(compat.find("EpochIterator"), "__new__", staticmethod(new))
    return log, made


def test_keras_caller(spied):
    model, (_, made) = linear(), spied
    for call in (model.fit, model.evaluate, model.predict):
        call(X, verbose=0)
    assert [name for name, *_ in made] == ["fit", "evaluate", "predict"]
    for _, scope, arguments, keywords in made:
        assert scope["self"] is model
        assert scope["x"] is keywords["x"] is X
        assert not arguments
    assert {"epochs", "initial_epoch", "validation_batch_size", "callbacks"} <= set(made[0][1])


def test_keras_order(spied):
    linear().fit(X, Y, validation_data=(X[:4], Y[:4]), epochs=2, verbose=0)
    (*_, first), (name, scope, _, second) = spied[1]
    assert (len(first["x"]), len(second["x"]), name) == (8, 4, "fit")
    assert any(isinstance(value, Spy) for value in scope.values())


@pytest.mark.parametrize("method", ["fit", "evaluate"])
def test_keras_probe(spied, method):
    with tf.distribute.OneDeviceStrategy("CPU:0").scope():  # under which TensorFlow probes too
        model = linear()
    getattr(model, method)(X, Y, verbose=0)
    assert spied[0] == ["draw", "reset", "enter", "draw", "exit"]


def test_keras_loop(spied):
    ours, plain, steps = linear(), linear(), []
    ours.fit(
        X,
        Y,
        callbacks=[
            keras.callbacks.LambdaCallback(
                on_train_batch_end=lambda batch, logs: steps.append(batch)
            )
        ],
        verbose=0,
    )
    plain.train_on_batch(X, Y)
    assert steps == [0]
    assert ours.history.params["steps"] == Spy.num_batches
    assert_same_weights(ours, plain)


def test_keras_scope(spied):
    model, (log, _) = linear(), spied

    def swap(batch, logs):
        model.train_function = lambda batches: log.append("step") or {}

    model.fit(
        X, Y, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_begin=swap)], verbose=0
    )
    assert log[-4:] == ["enter", "draw", "step", "exit"]


def test_keras_compile():
    model = linear()
    model.make_train_function(), model.make_test_function(), model.make_predict_function()
    model.compile("sgd", "mse")
    assert model.train_function is model.test_function is model.predict_function is None


def test_keras_resume(spied):
    model, seen = linear(), []
    model.evaluate(X, Y, verbose=0)
    callback = keras.callbacks.LambdaCallback(
        on_train_begin=lambda logs: setattr(model, "_initial_epoch", 2),
        on_epoch_begin=lambda epoch, logs: seen.append((epoch, float(model.metrics[0].result()))),
    )
    model.fit(X, Y, epochs=3, callbacks=[callback], verbose=0)
    assert seen == [(2, 0)]


def test_keras_loss():
    model = linear()
    stock = model.compute_loss
    vars(model)["compute_loss"] = lambda *args, **kwargs: 0 * stock(*args, **kwargs) + 7
    assert model.train_on_batch(X, Y) == 7


def test_keras_pyfunc():
    double = lambda value: value + value  # noqa: E731
    compat.find("_py_funcs")._funcs["test/double"] = double
    call = tf.function(lambda: tf.raw_ops.PyFunc(input=[21], token="test/double", Tout=[tf.int32]))
    assert np.ravel(call()).tolist() == [42]


@pytest.mark.parametrize("same_input", [False, True])
@pytest.mark.parametrize(
    "edit",
    [
        ("class_weight=class_weight,", ""),
        ("x=val_x,", "x=val_x, class_weight=None,"),
    ],
    ids=["no class_weight in training", "class_weight in validation"],
)
def test_training_is_told_from_validation_whatever_keywords_keras_passes(
    dataset, monkeypatch, edit, same_input
):
    edit_keras(monkeypatch, "fit", *edit)
    train = dataset((X, Y), 2, workers=0)
    validation = train if same_input else dataset((X, Y), 2, workers=0)
    linear().fit(train, validation_data=validation, epochs=3, verbose=0)
    assert (train.get_state()["pass"], validation.get_state()["pass"]) == (3, 3 * same_input)


def test_a_name_that_is_gone_is_an_error_that_names_the_tested_versions(dataset, monkeypatch):
    model = linear()
    monkeypatch.delattr(keras.layers.Layer, "_flatten_layers")
    with pytest.raises(sf.FeedError, match=r"_flatten_layers is gone.*Keras 3\.12 to"):
        model.predict(dataset(X, 2, workers=0))


@pytest.mark.parametrize(("module", "version"), [(keras, "3.99.0"), (tf, "2.15.1")])
def test_an_untested_version_gets_one_warning(dataset, monkeypatch, module, version):
    monkeypatch.setattr(module, "__version__", version)
    compat.warn_if_untested.cache_clear()
    data = dataset((X, Y), 8, workers=0)
    with pytest.warns(UserWarning, match=f"{version}.*tested with") as warned:
        linear().fit(data, validation_data=data, verbose=0)
        linear().evaluate(data, verbose=0)
    assert sum("tested with" in str(warning.message) for warning in warned) == 1


def test_the_oldest_tested_versions_are_those_that_pip_allows_and_ci_runs():
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    for name, ((major, minor), _) in compat.TESTED.items():
        assert any(line.startswith(f"{name}>={major}.{minor}") for line in required)
        assert f"{name}=={major}.{minor}." in (ROOT / ".ci/run").read_text()
