"""A text classifier from a Hugging Face dataset, with a tokenizer, length buckets and a collator.

The default data is Bo Pang and Lillian Lee's sentences from film reviews. Any dataset will do that
has the columns `text` and `label`, and the splits `train` and `test`.
It needs `pip install datasets transformers`.
"""

import argparse

import datasets
import keras
from transformers import AutoTokenizer, DataCollatorWithPadding

import keras_sharedfeed as sf

BATCH = 32

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--dataset", default="cornell-movie-review-data/rotten_tomatoes")
parser.add_argument("--tokenizer", default="distilbert/distilbert-base-uncased")
args = parser.parse_args()

rows = datasets.load_dataset(args.dataset)
tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)

steps = {
    "transform": lambda row: {**tokenizer(row["text"], truncation=True), "label": row["label"]},
    "collate": DataCollatorWithPadding(tokenizer, pad_to_multiple_of=16, return_tensors="np"),
    "batch_transform": lambda batch: (batch["input_ids"], batch["labels"]),
}
train = sf.SharedQueueDataset(rows["train"], BATCH, **steps).bucket("text")  # so little is padded
test = sf.SharedQueueDataset(rows["test"], BATCH, **steps)

keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input((None,), dtype="int32"),
        keras.layers.Embedding(len(tokenizer), 32, mask_zero=tokenizer.pad_token_id == 0),
        keras.layers.GlobalAveragePooling1D(),
        keras.layers.Dense(len(rows["train"].unique("label")), "softmax"),
    ]
)
model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(train, epochs=2, callbacks=[sf.FeedMonitor("logs")], verbose=2)
_, accuracy = model.evaluate(test, verbose=0)
print(f"Test accuracy: {accuracy:.1%}")
