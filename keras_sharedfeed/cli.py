"""Parses the arguments of the `sharedfeed` command, and runs its subcommands."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from keras_sharedfeed.callbacks.script import profile_script
from keras_sharedfeed.distributed.launch import launch
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.queues import admin
from keras_sharedfeed.system import sockets
from keras_sharedfeed.system.machine import HAS_POSIX
from keras_sharedfeed.system.sockets import checked_addresses


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="sharedfeed")
    commands = parser.add_subparsers(dest="command", required=True)

    about = "Run an unchanged script, and say for each `fit` what its steps wait for."
    profiler = commands.add_parser("profile", help=about, description=about)
    profiler.add_argument(
        "--steps",
        type=int,
        metavar="N",
        help="end the script after N training steps, and write no checkpoint",
    )
    profiler.add_argument("--json", type=Path, metavar="FILE", help="also write the findings there")
    profiler.add_argument("script", help="a Python file")
    profiler.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")

    about = "Run a script as a TensorFlow cluster on this machine."
    launcher = commands.add_parser("launch", help=about, description=about)
    launcher.add_argument("--workers", type=int, default=2, help="worker tasks (default: 2)")
    launcher.add_argument("--ps", type=int, default=0, help="parameter servers; any add a chief")
    launcher.add_argument("script", help="a Python file, which every task runs")
    launcher.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")

    about = "Run a TensorFlow server for SharedQueues."
    server = commands.add_parser("queue-server", help=about, description=about)
    server.add_argument("--port", type=int, required=True, help="to listen on")
    for command in (launcher, server):
        command.add_argument(
            "--host",
            default="127.0.0.1",
            help="the IP address to listen on; with 0.0.0.0, anyone on the network can run code "
            "here (default: 127.0.0.1)",
        )

    about = "Print a SharedQueue's fill, rates and age, or remove it from a server."
    queue = commands.add_parser("queue", help=about, description=about)
    queue.add_argument("name", help="the queue's")
    queue.add_argument(
        "--address",
        action="append",
        default=[],
        help="host:port of its server; several may be joined by commas (default: this machine)",
    )
    queue.add_argument("--delete", action="store_true", help="remove it, with its batches")

    args = parser.parse_args(arguments)
    if args.command == "profile":
        return _profile(profiler, args)
    if args.command == "queue" and (args.address or HAS_POSIX):
        return _queue(queue, args)
    if not HAS_POSIX:
        parser.error(f"{args.command} needs Linux, and this is Windows. Use WSL.")
    try:
        if interface := sockets.interface_of(args.host):
            sockets.require_confinement(interface, "pass --host 0.0.0.0")
    except BadValue as error:
        parser.error(str(error))
    if args.command == "queue-server":
        if not 0 < args.port < 65536:
            server.error(f"--port must lie between 1 and 65535, not {args.port}")
        return admin.serve_queues(args.port, interface)
    if args.workers < 1 or args.ps < 0:
        launcher.error(
            f"--workers must be 1 or more and --ps 0 or more, not {args.workers} and {args.ps}"
        )
    if not os.path.exists(args.script):
        launcher.error(f"there is no script {args.script}")
    return launch([args.script, *args.arguments], args.workers, args.ps, args.host, interface)


def _profile(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    if args.steps is not None and args.steps < 1:
        parser.error(f"--steps must be 1 or more, not {args.steps}")
    if not os.path.exists(args.script):
        parser.error(f"there is no script {args.script}")
    file = args.json and args.json.absolute()  # The script may change the directory.
    if file and (file.is_dir() or not os.access(file.parent, os.W_OK)):
        parser.error(f"--json must name a file in a folder that can be written to, not {args.json}")
    if file and file.suffix == ".py":
        parser.error(f"--json must name the file to write, but {args.json} is a script")
    return profile_script([args.script, *args.arguments], args.steps, file)


def _queue(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    listed = [one.strip() for given in args.address for one in given.split(",")]
    try:
        addresses = checked_addresses(listed) if listed else []
    except BadValue:
        parser.error(f"--address must be host:port, not {','.join(listed)}")
    if args.delete and not addresses:
        parser.error(
            "--delete removes a queue from a server, and needs --address. A queue on this machine "
            "lives in the program that made it, and goes when that closes it or exits."
        )
    return admin.run_command(args.name, addresses, delete=args.delete)


if __name__ == "__main__":
    sys.exit(main())
