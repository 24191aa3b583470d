"""KerasHub's tasks. It imports only beside some releases of Keras: see .ci/run."""

import os
import time

import keras
import numpy as np
import pytest
from marks import all_backends
from models import assert_same_weights
from support import scalars

import keras_sharedfeed as sf

if not os.getenv("TEST_KERAS_HUB"):
    pytest.skip("needs KerasHub, and TEST_KERAS_HUB=1", allow_module_level=True)
import keras_hub

pytestmark = all_backends
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "bad", "film"]
TEXTS = ["a good film", "a bad film", "good", "bad bad film"] * 4
LABELS = np.array([1, 0, 1, 0] * 4)


def preprocessor():
    tokenizer = keras_hub.models.BertTokenizer(vocabulary=WORDS)
    return keras_hub.models.BertTextClassifierPreprocessor(tokenizer, sequence_length=6)


def classifier(preprocessor):
    keras.utils.set_random_seed(0)
    backbone = keras_hub.models.BertBackbone(len(WORDS), 1, 1, 4, 4, 0, max_sequence_length=6)
    task = keras_hub.models.BertTextClassifier(backbone, 2, preprocessor, dropout=0)
    task.compile(keras.optimizers.SGD(0.5), jit_compile=False)
    return task


def test_a_task_trains_through_its_preprocessor_as_on_stock_input(dataset, tmp_path):
    ours, plain = classifier(preprocessor()), classifier(preprocessor())
    data = dataset((TEXTS, LABELS), 4, shuffle=False)
    both = {"epochs": 2, "class_weight": {0: 2, 1: 1}, "verbose": 0}
    history = ours.fit(data, validation_data=data, callbacks=[sf.FeedMonitor(tmp_path)], **both)
    expected = plain.fit(TEXTS, LABELS, 4, validation_data=(TEXTS, LABELS), shuffle=False, **both)
    assert_same_weights(ours, plain, 1e-5)
    for name, values in expected.history.items():
        assert history.history[name] == pytest.approx(values, 1e-4)
    loss, _ = plain.evaluate(TEXTS, LABELS, 4, verbose=0)
    assert ours.evaluate(data, verbose=0)[0] == pytest.approx(loss, 1e-4)
    predictions = ours.predict(dataset(TEXTS, 4, workers=0), verbose=0)
    np.testing.assert_allclose(predictions, plain.predict(TEXTS, 4, verbose=0), atol=1e-5)
    for run in ("train", "validation"):
        assert {"queue/fill", "idle/input_wait_fraction"} <= set(scalars(tmp_path / "feed" / run))
    mixed = ours.fit(TEXTS, LABELS, 4, validation_data=data, verbose=0).history
    assert mixed["val_loss"] == pytest.approx([ours.evaluate(data, verbose=0)[0]])


def test_a_task_without_a_preprocessor_takes_what_producers_have_tokenized(dataset):
    layer, task = preprocessor(), classifier(None)
    data = dataset(TEXTS, 4, collate=lambda texts: layer(texts), executor="threads", workers=1)
    expected = classifier(layer).predict(TEXTS, 4, verbose=0)
    np.testing.assert_allclose(task.predict(data, verbose=0), expected, atol=1e-5)


def test_a_shard_with_no_rows_passes_the_preprocessor(dataset):
    whole = dataset((TEXTS[:5], LABELS[:5]), 4, workers=0)
    task = classifier(preprocessor())
    assert task.predict(sf.shard(whole, index=1, count=2), verbose=0).shape == (2, 2)


def test_a_slow_preprocessor_is_input_wait_and_is_named(dataset, tmp_path, capsys):
    layer = preprocessor()
    task = classifier(lambda texts: time.sleep(0.6) or layer(texts))  # a step takes 0.1 s
    data = dataset((TEXTS, LABELS), 2, workers=1)
    task.fit(data, callbacks=[sf.FeedMonitor(tmp_path, "epoch")], verbose=0)
    assert "Input-bound in the model's preprocessor" in capsys.readouterr().out
    assert scalars(tmp_path / "feed/train")["idle/input_wait_fraction"][0][1] > 0.5


def test_mistakes_get_our_errors(dataset):
    task, data = classifier(preprocessor()), dataset((TEXTS, LABELS), 4, workers=0)
    for name, value in {"y": LABELS, "batch_size": 2, "validation_split": 0.5}.items():
        with pytest.raises(sf.FeedError, match=f"{name}.* cannot apply"):
            task.fit(data, **{name: value})
    rows = dataset({"text": TEXTS, "label": LABELS}, 4, workers=0)
    with pytest.raises(sf.FeedError, match=r"lambda row: \(row\['text'\], row\['label'\]\)"):
        task.fit(rows)
