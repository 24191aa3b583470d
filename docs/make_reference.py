"""Writes docs/reference.md from the docstrings: python docs/make_reference.py"""

import contextlib
import inspect
import io
import os
import re
from pathlib import Path
from unittest import mock

import keras_sharedfeed as sf
from keras_sharedfeed import cli, errors
from keras_sharedfeed.callbacks.diagnosis.report import HotSpot
from keras_sharedfeed.queues.endpoint import QueueStats

PAGE = Path(__file__).with_name("reference.md")
CHAPTERS = {
    "The dataset": ["SharedQueueDataset", "Stats"],
    "Callbacks": [
        *("FeedMonitor", "QueueFillLogger", "DataAgeLogger", "GPUIdleLogger"),
        "BackupAndRestore",
    ],
    "Diagnosis": ["profile", "Diagnosis"],
    "Sources and transforms": [
        *("cache", "interleave", "pack", "read_images", "augment"),
        *("read_csv", "read_parquet", "read_jsonl", "read_tfrecord"),
    ],
    "Preparing data": ["write_shards", "fit_transformer", "FittedTransformer"],
    "Several workers": ["shard", "distribute", "serve"],
    "Queues": ["SharedQueue"],
    "Errors": ["FeedError", "ProducerError", "FeedTimeout", "QueueFinished", "FeedWarning"],
}
COMMANDS = "profile", "launch", "queue-server", "queue"
HEADINGS = {"Args": "argument", "Attributes": "attribute", "Raises": "error", "Terms": "term"}
SECTION = re.compile(rf"^({'|'.join(HEADINGS)}):\n((?:    .*\n?)+)", re.MULTILINE)
OPERATORS = {"__len__": "len(dataset)", "__iter__": "iter(dataset)", "__repr__": "repr(dataset)"}
WIDTH = 100


def page():
    contents = ", ".join(f"[{title}](#{title.lower().replace(' ', '-')})" for title in CHAPTERS)
    parts = [
        "<!-- Written by docs/make_reference.py. Edit the docstrings, and run that. -->",
        "# Reference",
        f"[Terms](#terms), {contents}, [Commands](#commands)",
        "## Terms",
        table(*SECTION.search(sf.__doc__).groups()),
    ]
    appendices = {
        "Diagnosis": [entry("HotSpot", HotSpot, "###")],
        "Queues": [entry("QueueStats", QueueStats, "###")],
        "Errors": [other_errors()],
    }
    for title, names in CHAPTERS.items():
        parts += [f"## {title}", *map(public_name, names), *appendices.get(title, ())]
    parts += ["## Commands", *map(command, COMMANDS)]
    return "\n\n".join(map(str.strip, parts)) + "\n"


def public_name(name):
    value = getattr(sf, name)
    methods = (entry(f"{name}.{key}", one, "####") for key, one in methods_of(value).items())
    return "\n\n".join([entry(f"sf.{name}", value, "###"), *methods])


def methods_of(value):
    """Those that users call. Keras calls the hooks, and the three loggers share `watch`."""
    if not inspect.isclass(value) or value.__name__.endswith("Logger"):
        return {}
    ours = [kind for kind in value.__mro__ if kind.__module__.startswith(sf.__name__)]
    members = {name: getattr(value, name) for kind in ours for name in vars(kind)}
    return {
        name: member
        for name, member in members.items()
        if (inspect.isroutine(member) or isinstance(member, property))
        and member.__doc__
        and (name in OPERATORS or not name.startswith(("_", "on_")))
    }


def entry(name, value, level):
    text, short = inspect.cleandoc(value.__doc__), name.rpartition(".")[2]
    parts = [f"{level} {OPERATORS.get(short, name)}"]
    if inspect.isclass(value) and issubclass(value, Exception):
        parts.append(f"Derives from {' and '.join(f'`{b.__name__}`' for b in value.__bases__)}.")
    elif "Attributes:" not in text and short not in OPERATORS and callable(value):
        check_arguments(name, value, text)
        parts.append(f"```python\n{signature(name if level == '###' else short, value)}\n```")
    return "\n\n".join(
        [*parts, SECTION.sub(lambda found: table(*found.groups()) + "\n", text)]
    ).strip()


def parameters(value):
    listed = inspect.signature(value).parameters.values()
    return [one.replace(annotation=one.empty) for one in listed if one.name != "self"]


def check_arguments(name, value, text):
    described = [key.lstrip("*") for key in rows(dict(SECTION.findall(text)).get("Args", ""))]
    if described != (taken := [one.name for one in parameters(value)]):
        raise ValueError(f"{name} takes {taken}, but its docstring describes {described}.")


def signature(name, value):
    listed = str(inspect.Signature(parameters(value)))[1:-1].replace("'\"'", "QUOTE")
    listed = listed.replace("'", '"').replace("QUOTE", "'\"'")
    if len(name) + len(listed) < WIDTH:
        return f"{name}({listed})"
    lines = re.findall(rf"\S.{{0,{WIDTH - 6}}}(?:,|$)", listed)
    return "\n    ".join([f"{name}(", *lines]) + "\n)"


def rows(section):
    found = re.findall(r"^    (\S+): (.*(?:\n        .*)*)", section, re.MULTILINE)
    return {key: " ".join(text.split()) for key, text in found}


def table(title, section):
    quote = "**" if title == "Terms" else "`"
    lines = (f"| {quote}{key}{quote} | {text} |" for key, text in rows(section).items())
    return "\n".join([f"| {HEADINGS[title]} | |", "| --- | --- |", *lines])


def other_errors():
    kinds = [kind for kind in vars(errors).values() if inspect.isclass(kind)]
    lines = [
        "### Other errors\n",
        "A traceback may show one of these. They are not exported: catch `sf.FeedError`, or the "
        "class beside the name.\n",
        "| error | catch as | |\n| --- | --- | --- |",
    ]
    for kind in kinds:
        if issubclass(kind, sf.FeedError) and kind.__name__ not in sf.__all__:
            built_in = next(base for base in kind.__mro__ if base.__module__ == "builtins")
            lines.append(f"| `{kind.__name__}` | `{built_in.__name__}` | {kind.__doc__} |")
    return "\n".join(lines)


def command(name):
    with (
        contextlib.redirect_stdout(io.StringIO()) as output,
        mock.patch.dict(os.environ, COLUMNS=str(WIDTH)),
        contextlib.suppress(SystemExit),
    ):
        cli.main([name, "--help"])
    return f"### sharedfeed {name}\n\n```text\n{output.getvalue()}```"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
