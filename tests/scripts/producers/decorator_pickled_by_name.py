"""Reads with a transform whose decorator pickles it by name, and prints the warning."""

import functools
import warnings

import keras_sharedfeed as sf


class traced:
    def __init__(self, function):
        functools.update_wrapper(self, function)

    def __call__(self, sample):
        return self.__wrapped__(sample)

    def __reduce__(self):
        return self.__qualname__


@traced
def double(sample):
    return 2 * sample


warnings.showwarning = lambda message, *_: print(message)
print(*sf.SharedQueueDataset([1, 2], 2, transform=double))
