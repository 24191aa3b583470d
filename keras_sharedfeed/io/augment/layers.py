"""Turns Keras's image layers into operations that need no framework."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from numpy.random import Generator

from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.checks import check_choice, parameters
from keras_sharedfeed.errors import BadType, BadValue
from keras_sharedfeed.io.augment import colour, geometry
from keras_sharedfeed.io.augment.scene import INTERPOLATIONS, Scene
from keras_sharedfeed.sources.image_layers import NAMES, stock_name

_GEOMETRY: dict[str, Callable[..., None]] = {
    "RandomFlip": geometry.flip,
    "RandomRotation": geometry.rotation,
    "RandomZoom": geometry.zoom,
    "RandomTranslation": geometry.translation,
    "RandomShear": geometry.shear,
    "RandomCrop": geometry.random_crop,
    "CenterCrop": geometry.center_crop,
    "Resizing": geometry.resizing,
}
_COLOUR: dict[str, Callable[..., None]] = {
    "RandomBrightness": colour.brightness,
    "RandomContrast": colour.contrast,
    "RandomSaturation": colour.saturation,
    "RandomHue": colour.hue,
    "RandomGrayscale": colour.grayscale,
    "RandomErasing": colour.erasing,
}
# These layers hold others, under these names.
_JITTERS = "random_brightness", "random_contrast", "random_saturation", "random_hue"
_CHOICES: dict[str, Callable[..., None]] = {
    "random_shear": geometry.shear,
    "random_translation": geometry.translation,
    "random_rotation": geometry.rotation,
    "random_brightness": colour.brightness,
    "random_color_degeneration": colour.color_degeneration,
    "random_contrast": colour.contrast,
    "random_sharpness": colour.sharpness,
    "random_posterization": colour.posterization,
    "solarization": colour.solarization,
    "auto_contrast": colour.auto_contrast,
    "equalization": colour.equalization,
}
_NOT_ABOUT_PIXELS = {"name", "trainable", "dtype", "seed", "data_format", "bounding_box_format"}
_MODES = "horizontal", "vertical", "horizontal_and_vertical"


class Operation(NamedTuple):
    """The work of one layer, and what it asks of a sample."""

    name: str
    apply: Callable[[Scene, Generator], None]
    moves: bool
    box_format: str | None
    value_range: tuple[float, float] | None


def operations(given: Foreign) -> Iterator[Operation]:
    """Yields an operation for each layer of a list, a `Pipeline` or a `Sequential`."""
    name, keras = type(given).__name__, sys.modules.get("keras")
    is_stock = stock_name(given) is not None
    if isinstance(given, list | tuple):
        yield from (operation for layer in given for operation in operations(layer))
    elif not (keras and isinstance(given, keras.Layer)):
        raise BadType(
            "augment takes Keras's image layers, in a list, a Pipeline or a Sequential. Received: "
            f"{given!r:.80}. Call code of your own before or after it, in a transform."
        )
    elif is_stock and name in ("Pipeline", "Sequential"):
        yield from operations([*given.layers])
    elif not (is_stock and name in NAMES):
        raise BadValue(
            f"augment cannot do the work of {'the' if is_stock else 'your'} layer {name}. Put it "
            "at the start of the model, or call it in a batch_transform if it needs the labels. "
            f"These are known: {', '.join(NAMES)}."
        )
    elif name == "RandomColorJitter":
        parts = [*filter(None, (getattr(given, part) for part in _JITTERS))]
        yield from (_operation(given, one.apply) for one in operations(parts))
    elif name == "RandAugment":
        choices = [_bound(getattr(given, part), function) for part, function in _CHOICES.items()]
        yield _operation(given, functools.partial(_some_of, choices, given.num_ops))
    else:
        yield _operation(given, _bound(given, (_GEOMETRY | _COLOUR)[name]))


def _operation(layer: Foreign, apply: Callable[[Scene, Generator], None]) -> Operation:
    name, value_range = type(layer).__name__, getattr(layer, "value_range", None)
    if layer.data_format != "channels_last":
        raise BadValue(
            f"augment takes images with their channels last, but {name} has data_format="
            f'{layer.data_format!r}. Pass "channels_last", and start the model with a Permute.'
        )
    moves = name in _GEOMETRY or name == "RandAugment"
    return Operation(name, apply, moves, layer.bounding_box_format, _plain(value_range))


def _bound(layer: Foreign, function: Callable[..., None]) -> Callable[[Scene, Generator], None]:
    """Binds the layer's config to the function. An option that it lacks must have its default."""
    config, known = layer.get_config(), parameters(function)
    defaults = {key: one.default for key, one in parameters(type(layer).__init__).items()}
    for key in config.keys() - _NOT_ABOUT_PIXELS:
        is_interpolation = key == "interpolation" and config[key] not in INTERPOLATIONS
        if is_interpolation or (key not in known and config[key] != defaults.get(key)):
            raise BadValue(
                f"augment cannot do the work of {type(layer).__name__} with {key}={config[key]!r}. "
                "Drop that option, or put the layer at the start of the model."
                + ' interpolation="area" shrinks without aliasing.'
                * (function is geometry.resizing)
            )
    if function is geometry.flip:
        check_choice("RandomFlip's mode", config["mode"], _MODES)
    if config.get("crop_to_aspect_ratio") and config["pad_to_aspect_ratio"]:
        raise BadValue("Resizing takes crop_to_aspect_ratio or pad_to_aspect_ratio. Drop one.")
    return functools.partial(function, **{key: _plain(config[key]) for key in [*known][2:]})


def _plain(value: Foreign) -> Foreign:
    """Keras wraps a layer's lists in a class of its own, which would take it to the producers."""
    return tuple(value) if isinstance(value, list | tuple) else value


def _some_of(
    choices: Sequence[Callable[[Scene, Generator], None]], count: int, scene: Scene, rng: Generator
) -> None:
    for _ in range(count):
        choices[int(rng.random() * len(choices))](scene, rng)
