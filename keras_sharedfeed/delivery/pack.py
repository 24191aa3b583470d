"""`pack`, which has producers measure a source's sequences before it cuts them into rows."""

import numpy as np

from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.checks import optional_number, whole_number
from keras_sharedfeed.delivery.fields import Fields
from keras_sharedfeed.delivery.survey import Question
from keras_sharedfeed.errors import BadType, BadValue, empty_source
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.sources.detect import as_source
from keras_sharedfeed.sources.packed import TOKEN, Packed, token_count
from keras_sharedfeed.sources.source import Indexed


def pack(source: Foreign, length: int, *, separator: int | None = None) -> Packed:
    """Returns an indexed source of rows of `length` tokens, cut from sequences laid end to end.

    ```python
    tokens = sf.cache(sf.read_jsonl("web"), tokenize, path="tokens")
    rows = sf.pack(tokens, 1025, separator=END)
    train = sf.SharedQueueDataset(rows, 32, batch_transform=lambda x: (x[:, :-1], x[:, 1:]))
    ```

    A row is `int32`. A shuffled pass lays the sequences in a new order, and loses no token but
    those of a last short row. The call reads every sequence once, in producers, to learn its
    length. A cache with a `path` keeps those lengths for later runs.

    Args:
        source: Any indexed source whose samples are each a list or an array of token ids.
        length: The tokens in a row.
        separator: A token id that is put after each sequence.
    """
    length, separator = (
        whole_number("length", length, 1),
        optional_number("separator", separator, 0),
    )
    if (separator or 0) > np.iinfo(TOKEN).max:
        raise BadValue(f"A token id must fit in int32. Received: separator={separator}.")
    if not isinstance(indexed := as_source(source), Indexed) or indexed.hooks:
        raise BadType(
            f"pack needs an indexed source whose samples stay the same, but this "
            f"{type(source).__name__} is read as a stream, or has epoch hooks. Pass what it reads "
            "from, or store its items with sf.write_shards."
        )
    if not len(indexed):
        raise empty_source()
    fields = Fields(indexed, np.arange(len(indexed)), Settings(), "pack")
    return Packed(indexed, fields.answers(Question("pack", token_count)), length, separator)
