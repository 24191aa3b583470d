"""The `sharedfeed` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from keras_sharedfeed.queues.remote.server import serve_queues
from keras_sharedfeed.strategies.launch import launch
from keras_sharedfeed.system.support import HAS_POSIX


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="sharedfeed")
    commands = parser.add_subparsers(dest="command", required=True)

    about = "Run a script as a TensorFlow cluster on this machine."
    launcher = commands.add_parser("launch", help=about, description=about)
    launcher.add_argument("--workers", type=int, default=2, help="worker tasks (default: 2)")
    launcher.add_argument("--ps", type=int, default=0, help="parameter servers; any add a chief")
    launcher.add_argument("script")
    launcher.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")

    about = "Run a TensorFlow server for SharedQueues. It is open to the network."
    server = commands.add_parser("queue-server", help=about, description=about)
    server.add_argument("--port", type=int, required=True)

    args = parser.parse_args(arguments)
    if not HAS_POSIX:
        parser.error(f"{args.command} needs Linux, and this is Windows. Use WSL.")
    if args.command == "queue-server":
        if not 0 < args.port < 65536:
            server.error(f"--port must lie between 1 and 65535, not {args.port}")
        return serve_queues(args.port)
    if args.workers < 1 or args.ps < 0:
        launcher.error(
            f"--workers must be 1 or more and --ps 0 or more, not {args.workers} and {args.ps}"
        )
    if not os.path.exists(args.script):
        launcher.error(f"there is no script {args.script}")
    return launch([args.script, *args.arguments], args.workers, args.ps)


if __name__ == "__main__":
    sys.exit(main())
