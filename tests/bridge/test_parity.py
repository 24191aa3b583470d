"""Each kind of input that stock Keras takes, fed plainly and wrapped, on every backend.

docs/migrating.md lists the differences that are left.
"""

import collections
import importlib
import warnings

import keras
import numpy as np
import pytest
from marks import all_backends, unwarned
from support import Pair, library

pytestmark = [all_backends, unwarned]

BACKEND, BATCH = keras.backend.backend(), 4
RNG = np.random.default_rng(0)
X = (RNG.integers(4, size=(8, 3)) * (RNG.random((8, 3)) < 0.7)).astype("float32")
X2, Y = X[::-1, :2].copy(), RNG.normal(size=(8, 1)).astype("float32")
COLUMNS = {"b": X[:, 0].astype("int64"), "a": X[:, 1].astype("float64"), "c": X[:, 2]}


def dense(units=1, **options):
    return keras.layers.Dense(units, kernel_initializer=keras.initializers.Constant(0.1), **options)


def one(width=3, units=1, **options):
    return keras.Sequential([keras.Input((width,), **options), dense(units)])


def several(nest=tuple):
    inputs = [keras.Input((3,), name="first"), keras.Input((2,), name="second")]
    return keras.Model(nest(inputs), dense()(keras.layers.concatenate(inputs)))


def two_heads(nest=tuple):
    inputs = keras.Input((3,))
    return keras.Model(inputs, nest([dense(name="first")(inputs), dense(name="second")(inputs)]))


def named(parts):
    return dict(zip(["first", "second"], parts, strict=True))


def subclass(prepare=lambda x: x):
    class Subclass(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = dense()

        def call(self, x):
            return self.dense(prepare(x))

    return Subclass()


def joined(parts):
    return keras.ops.concatenate(list(parts), axis=1)


def own_build():
    class Built(keras.Model):
        def build(self, shape):
            self.kernel = self.add_weight((shape[-1], 1), keras.initializers.Constant(0.1))

        def call(self, x):
            return x @ self.kernel

    return Built()


def own_loss():
    class OwnLoss(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return keras.ops.mean((y - y_pred) ** 2 + 0 * x[:, :1])

    return OwnLoss([keras.Input((3,)), dense()])


def own_step():
    import tensorflow as tf

    class OwnStep(keras.Model):
        """Like a GAN, it has no `call`."""

        def __init__(self):
            super().__init__()
            self.inner, self.built = one(), True

        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self.inner(data[0]) - data[1] + 0 * data[0][:, :1]) ** 2)
            self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
            self.metrics[0].update_state(loss)
            return {"loss": loss}

        def predict_step(self, data):
            return self.inner(keras.utils.unpack_x_y_sample_weight(data)[0])

    return OwnStep()


def text():
    numbers = keras.layers.StringLookup(vocabulary=["a", "b"], output_mode="multi_hot")
    return keras.Sequential([keras.Input((1,), dtype="string"), numbers, dense()])


def slices(*fields):
    return [tuple(field[row : row + BATCH] for field in fields) for row in range(0, 8, BATCH)]


def py_dataset():
    class Slices(keras.utils.PyDataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return slices(X, Y)[index]

    return Slices()


def generator(*fields):
    return lambda: (batch for batch in slices(*fields))


def tf_data(*fields):
    return library("tensorflow").data.Dataset.from_tensor_slices(fields).batch(BATCH)


def loader(samples, **options):
    return library("torch").utils.data.DataLoader(samples, BATCH, **options)


def torch_stream():
    class Stream(library("torch").utils.data.IterableDataset):
        def __iter__(self):
            return zip(X, Y, strict=True)

    return Stream()


def grain():
    return library("grain").MapDataset.source(list(zip(X, Y, strict=True)))


class OnlyArray:
    shape = X.shape

    def __array__(self, dtype=None, copy=None):
        return X


def bcoo():
    library("jax")
    return importlib.import_module("jax.experimental.sparse").BCOO.fromdense(X)


def ragged_sum(x):
    return joined([library("tensorflow").reduce_sum(x, 1, keepdims=True)] * 2)


def frame(columns=COLUMNS):
    return library("pandas").DataFrame(columns, index=range(20, 12, -1))


def series(values):
    return frame({"values": values})["values"]


def sparse():
    return one(sparse=BACKEND != "torch")


DTYPES = "bool uint8 int8 int16 int32 int64 uint16 uint32 float16 bfloat16 float64".split()  # noqa: SIM905
# name: the source, and the model. A tuple is (x, y) or (x, y, sample_weight).
CASES = {
    **{dtype: (lambda d=dtype: (X.astype(d), Y), one) for dtype in DTYPES},
    "Fortran order": (lambda: (np.asfortranarray(X), Y), one),
    "a vector of targets": (lambda: (X, Y[:, 0]), one),
    "sample weights": (lambda: (X, Y, np.arange(8.0)), one),
    "float64 and compute_loss": (lambda: (X.astype(float), Y.astype(float)), own_loss),
    "float16 and compute_loss": (lambda: (X.astype("e"), Y.astype("e")), own_loss),
    "tf tensors": (lambda: tuple(map(library("tensorflow").constant, (X, Y))), one),
    "JAX arrays": (lambda: tuple(map(library("jax").numpy.asarray, (X, Y))), one),
    "torch tensors": (lambda: tuple(map(library("torch").from_numpy, (X, Y))), one),
    "only __array__": (lambda: (OnlyArray(), Y), one),
    "zarr": (lambda: (library("zarr").array(X, chunks=(3, 3)), Y), one),
    "a frame": (lambda: (frame(), Y), one),
    "a frame, unbuilt": (lambda: (frame(), Y), lambda: keras.Sequential([dense()])),
    "a frame and a subclass": (lambda: (frame(), series(Y[:, 0])), subclass),
    "a frame and its own build": (lambda: (frame(), Y), own_build),
    "a frame and compute_loss": (lambda: (frame(), series(Y[:, 0])), own_loss),
    "a frame of one column": (lambda: (frame({"a": X[:, 0]}), Y), lambda: one(1)),
    "a frame of targets": (lambda: (X, frame()), lambda: one(units=3)),
    "two frames": (lambda: ([frame(), frame({0: X2[:, 0], 1: X2[:, 1]})], Y), several),
    "series": (lambda: (series(X[:, 0]), series(Y[:, 0])), lambda: one(1)),
    "series and a subclass": (lambda: (series(X[:, 0]), series(Y[:, 0])), subclass),
    "polars": (lambda: (library("polars").DataFrame(COLUMNS), Y), one),
    "a polars series": (lambda: (X, library("polars").Series(Y[:, 0])), one),
    "Arrow": (lambda: (library("pyarrow").table(COLUMNS), Y), one),
    "SciPy's CSR": (lambda: (library("scipy").sparse.csr_matrix(X), Y), sparse),
    "SciPy's COO of float64": (
        lambda: (library("scipy").sparse.coo_matrix(X, dtype="d"), Y),
        sparse,
    ),
    "tf sparse": (lambda: (library("tensorflow").sparse.from_dense(X), Y), sparse),
    "JAX sparse": (lambda: (bcoo(), Y), sparse),
    "tf ragged, all of one length": (
        lambda: (library("tensorflow").RaggedTensor.from_tensor(X), Y),
        lambda: subclass(ragged_sum) if BACKEND == "tensorflow" else one(),
    ),
    "a tuple": (lambda: ((X, X2), Y), several),
    "a list": (lambda: ([X, X2], Y), lambda: several(list)),
    "a dict": (lambda: ({"second": X2, "first": X}, Y), lambda: several(named)),
    "a namedtuple": (
        lambda: (Pair(X, X2), Y),
        lambda: subclass(lambda x: joined([x.left, x.right])),
    ),
    "an OrderedDict": (
        lambda: (collections.OrderedDict(z=X, a=X2), Y),
        lambda: subclass(lambda x: joined(keras.tree.flatten(x))),
    ),
    "a deep nest": (
        lambda: ({"z": [X, {"y": X2}], "a": X2}, Y),
        lambda: subclass(lambda x: joined([x["a"], x["z"][0], x["z"][1]["y"]])),
    ),
    "a None field": (lambda: ((X, None), Y), lambda: subclass(lambda x: x[0])),
    "a list of targets": (lambda: (X, [Y, -Y]), lambda: two_heads(list)),
    "a dict of targets, weighted": (lambda: (X, named([Y, -Y]), X[:, 0]), lambda: two_heads(named)),
    "a PyDataset": (py_dataset, one),
    "a generator": (lambda: generator(X, Y), one),
    "a generator of sparse batches": (
        lambda: generator(library("scipy").sparse.csr_matrix(X), Y),
        sparse,
    ),
    "a generator of torch tensors": (
        lambda: generator(*map(library("torch").from_numpy, (X, Y))),
        one,
    ),
    "tf.data": (lambda: tf_data(X, Y), one),
    "tf.data, sparse": (lambda: tf_data(library("tensorflow").sparse.from_dense(X), Y), sparse),
    "tf.data with None": (lambda: tf_data((X, None), Y), lambda: subclass(lambda x: x[0])),
    "a DataLoader": (lambda: loader(list(zip(X, Y, strict=True))), one),
    "a DataLoader of dicts": (
        lambda: loader([(named([a, b]), y) for a, b, y in zip(X, X2, Y, strict=True)]),
        lambda: several(named),
    ),
    "a DataLoader of a stream": (lambda: loader(torch_stream()), one),
    "Grain's MapDataset": (lambda: grain().batch(BATCH), one),
    "Grain's IterDataset": (lambda: grain().to_iter_dataset().batch(BATCH), one),
}
if BACKEND == "torch":  # where stock Keras fails on them
    del CASES["a generator of sparse batches"], CASES["tf.data, sparse"]
if BACKEND == "tensorflow":
    CASES |= {
        "float64 and train_step": (lambda: (X.astype(float), Y.astype(float)), own_step),
        "a frame and train_step": (lambda: (frame(), series(Y[:, 0])), own_step),
        "text": (lambda: (np.array(list("abcabcab"), object), Y), text),
        "tf ragged": (
            lambda: (library("tensorflow").RaggedTensor.from_tensor(X, padding=0), Y),
            lambda: subclass(ragged_sum),
        ),
    }


def outcome(model, arguments):
    """`arguments` makes those of one call, since a generator serves only one."""
    losses = [model.fit(**arguments(), shuffle=False, verbose=0).history for _ in range(2)]
    inputs = {key: value for key, value in arguments().items() if key in ("x", "batch_size")}
    return keras.tree.flatten([losses, model.predict(**inputs, verbose=0), model.get_weights()])


@pytest.mark.parametrize("case", CASES)
def test_wrapped_input_trains_and_predicts_as_plain_input_does(dataset, case):
    source, model = (make() for make in CASES[case])
    model.compile(keras.optimizers.SGD(0.02), ["mse"] * 2 if case == "a list of targets" else "mse")
    is_arrays = isinstance(source, tuple)
    data = dataset(source, BATCH if is_arrays else None, workers=0)
    ours = outcome(model, lambda: {"x": data})

    def plain():
        if is_arrays:
            return dict(zip(["x", "y", "sample_weight"], source, strict=False), batch_size=BATCH)
        return {"x": source() if callable(source) else source}

    model.set_weights([np.full_like(w, 0.1 * (w.ndim > 1)) for w in model.get_weights()])
    with warnings.catch_warnings(action="ignore"):
        theirs = outcome(model, plain)
    assert ours[0] > 0
    for actual, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def with_column(values):
    inputs = keras.Input((1,), name="a")
    return (frame({"a": X[:, 0], "odd": values}), Y), keras.Model({"a": inputs}, dense()(inputs))


MISTAKES = {
    "lists, alike": (lambda: (([X, X], [Y, Y]), several()), BATCH, "as a tuple"),
    "lists, unlike": (lambda: (([X, X2], [Y, Y]), several()), BATCH, "as a tuple"),
    "lists and a subclass": (lambda: (([X, X], [Y, Y]), subclass(joined)), BATCH, "as a tuple"),
    "no batch_size": (lambda: ((X, Y), one()), None, "Pass a batch_size"),
    "no batch_size, no Input": (lambda: ((X, X), subclass()), None, "Pass a batch_size"),
    "times": (lambda: with_column(np.arange(8).astype("M8[s]")), BATCH, "times.*'odd'"),
    "durations": (lambda: with_column(np.arange(8).astype("m8[s]")), BATCH, "times.*'odd'"),
    "text": (lambda: with_column(list("abcdefgh")), BATCH, "text.*'odd'"),
}


@pytest.mark.parametrize("case", MISTAKES)
def test_input_that_a_step_cannot_take_is_refused_with_its_cause(dataset, case):
    make, size, message = MISTAKES[case]
    source, model = make()
    model.compile("sgd", "mse", jit_compile=BACKEND != "torch")
    with pytest.raises(ValueError, match=message):
        model.fit(dataset(source, size, workers=0), verbose=0)


def test_a_batch_size_for_fit_is_to_be_dropped(dataset):
    (model := one()).compile("sgd", "mse")
    with pytest.raises(ValueError, match=r"batch_size=16 cannot apply.*Drop it"):
        model.fit(dataset(generator(X, Y), workers=0), batch_size=16)
