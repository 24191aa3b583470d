"""Repeated measurements, taken so that a machine's drift touches all entrants alike."""

import argparse
import math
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


def row(what, ours, reference, unit, digits=0):
    ratio = statistics.median(ours) / statistics.median(reference)
    cells = [f"{spread(values, digits)} {unit}" for values in (ours, reference)]
    print(f"| {what} | {' | '.join(cells)} | {ratio:.3f} |", flush=True)


def print_table(description, functions, rounds):
    """Runs those that the command line names. Each takes the rounds, and prints its `row`s."""
    parts = {function.__name__: function for function in functions}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=rounds)
    args = parser.parse_args()
    print("| | measured | reference | ratio |\n| --- | --: | --: | --: |")
    for name in args.only:
        parts[name](args.rounds)


def best_of(tries, rounds):
    """`tries` has each entrant's (settings, heat). The first round picks one for the others."""
    table, heats = {}, {}
    for entrant, ways in tries.items():
        tried = [(settings, [heat()], heat) for settings, heat in ways]
        *table[entrant], heats[entrant] = max(tried, key=lambda one: speed(one[1]))
    entrants = [*reversed(table)]
    later = alternate([heats[entrant] for entrant in entrants], rounds - 1)
    for entrant, results in zip(entrants, later, strict=True):
        table[entrant][1].extend(results)
    return table


def speed(results):
    return median(results, "samples_per_second")


def median(results, key):
    return statistics.median(result.get(key, math.nan) for result in results)


def label(name, tuned):
    return f"{name}, tuned allocator" if tuned else name
