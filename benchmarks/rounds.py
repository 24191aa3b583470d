"""Repeated measurements, taken so that a machine's drift touches all entrants alike."""

import statistics


def alternate(measures, rounds):
    """The results of each of `measures`, which run forwards, then backwards, and so on."""
    results = [[] for _ in measures]
    order = list(zip(measures, results, strict=True))
    for _ in range(rounds):
        for measure, values in order:
            values.append(measure())
        order.reverse()
    return results


def spread(values, digits=0):
    """The median, and the range."""
    median, least, most = (f"{of(values):,.{digits}f}" for of in (statistics.median, min, max))
    return f"{median} ({least} to {most})" if len(values) > 1 else median
