"""Entry point of ``python -m bench``.

Each command is a module that defines ``add_arguments(parser)`` and ``run_benchmark(options)``. The
module's docstring is the command's help text.
"""

import sys
from argparse import ArgumentParser

from bench import accuracy, cpu, explain, features, fit, gpu, intervals, parity, scale

COMMANDS = {
    "fit": fit,
    "parity": parity,
    "features": features,
    "cpu": cpu,
    "gpu": gpu,
    "explain": explain,
    "accuracy": accuracy,
    "intervals": intervals,
    "scale": scale,
}


def main(arguments: list[str]) -> None:
    parser = ArgumentParser(prog="python -m bench", description="The default command is fit.")
    subparsers = parser.add_subparsers(dest="command")
    for name, module in COMMANDS.items():
        module.add_arguments(subparsers.add_parser(name, help=module.__doc__))
    if not arguments or arguments[0] not in (*COMMANDS, "-h", "--help"):
        arguments = ["fit", *arguments]
    options = parser.parse_args(arguments)
    COMMANDS[options.command].run_benchmark(options)


if __name__ == "__main__":
    main(sys.argv[1:])
