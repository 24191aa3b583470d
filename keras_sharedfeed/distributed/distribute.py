"""Lets a model train in a cluster."""

from typing import TypeVar

import keras

from keras_sharedfeed.bridge.attach import attach
from keras_sharedfeed.bridge.choose import distributed
from keras_sharedfeed.errors import BadType, BadValue

Model = TypeVar("Model")


def distribute(model: Model) -> Model:
    """Mends this model's `fit`, `evaluate` and `predict` for the strategy that it was built under.

    ```python
    with strategy.scope():
        model = build_and_compile()
    sf.distribute(model)
    ```

    Other models are left as they are, and so is this one if it has no cluster strategy.

    Args:
        model: Built under `MultiWorkerMirroredStrategy` or `ParameterServerStrategy`. It is
            returned.
    """
    if not isinstance(model, keras.Model):
        raise BadType(f"sf.distribute takes a keras.Model. Received: {type(model).__name__}.")
    if keras.backend.backend() != "tensorflow":
        raise BadValue(
            f"sf.distribute is for TensorFlow's strategies, but the backend is "
            f"{keras.backend.backend()}. Drop the call: keras.distribution needs none."
        )
    attach()
    distributed.add(model)
    return model
