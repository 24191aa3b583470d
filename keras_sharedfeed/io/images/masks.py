"""Pairs each image with its mask, by the names of their files."""

import itertools
import os
from collections import defaultdict
from collections.abc import Sequence

from keras_sharedfeed.errors import BadValue

_TRIED = 200  # So many masks are tried with each prefix and suffix that all of them share.


def paired(images: Sequence[str], masks: Sequence[str]) -> list[int]:
    """Returns the place among `masks` of each image's mask. A mask may have no image."""
    own, theirs = ([os.path.splitext(os.path.basename(p))[0] for p in s] for s in (images, masks))
    start, end = _affixes({*own}, theirs)
    theirs = [stem[start : len(stem) - end] for stem in theirs]
    if len({*own}) < len({*images}):  # The frames of several videos are told apart by folder.
        own, theirs = _with_folders(images, own), _with_folders(masks, theirs)
    places = defaultdict(list)
    for place, name in enumerate(theirs):
        places[name].append(place)
    for image, name in zip(images, own, strict=True):
        if len(found := [masks[place] for place in places[name]]) != 1:
            what = f"both {found[0]} and {found[1]}" if found else f"none, in names like {masks[0]}"
            raise BadValue(
                "An image needs one mask with its name, apart from a prefix or a suffix that all "
                f"masks share, but {image} has {what}. Rename a file, or pass globs or lists that "
                "leave it out."
            )
    return [places[name][0] for name in own]


def check_paired_in_order(one: Sequence[str], other: Sequence[str]) -> None:
    """Raises if two readers of a tuple hold images and masks whose names pair in another order."""
    for images, masks in ((one, other), (other, one)) if {*one}.isdisjoint(other) else ():
        try:
            places = paired(images, masks)
        except BadValue:  # Their names have nothing to do with each other.
            continue
        if (wrong := next((n for n, place in enumerate(places) if n != place), None)) is not None:
            raise BadValue(
                f"A tuple takes its readers' files in order, so {images[wrong]} would get "
                f"{masks[wrong]} and not {masks[places[wrong]]}. Pass read_images(images, "
                "masks=...), or lists of files in matching order."
            )


def _affixes(images: set[str], masks: list[str]) -> tuple[int, int]:
    """Returns the lengths of the masks' prefix and suffix, without which most match an image."""
    most = [len(os.path.commonprefix([stem[::step] for stem in masks])) for step in (1, -1)]  # noqa: RUF071
    tried = masks[:: 1 + len(masks) // _TRIED]

    def matches(lengths: tuple[int, int]) -> int:
        cuts = [(stem, lengths[0], len(stem) - lengths[1]) for stem in tried]
        return sum(
            s[a:b] in images and not (_in_number(s, a) or _in_number(s, b)) for s, a, b in cuts
        )

    return max(itertools.product(range(most[0] + 1), range(most[1] + 1)), key=matches)


def _in_number(stem: str, cut: int) -> bool:
    return 0 < cut < len(stem) and stem[cut - 1 : cut + 1].isdigit()


def _with_folders(paths: Sequence[str], stems: list[str]) -> list[str]:
    """Returns the names with their folders, less those that all share, such as images/."""
    folders = [os.path.dirname(path).replace(os.sep, "/").split("/") for path in paths]
    shared = {n for n, names in enumerate(zip(*folders, strict=False)) if len({*names}) == 1}
    kept = ([name for n, name in enumerate(parts) if n not in shared] for parts in folders)
    return ["/".join([*parts, stem]) for parts, stem in zip(kept, stems, strict=True)]
