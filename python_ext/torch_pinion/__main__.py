"""The command line."""

import argparse

from ._demo import train
from ._device import info


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m torch_pinion")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="train a graph network", description=train.__doc__)
    train.add_arguments(demo)
    commands.add_parser("info", help="show versions, drivers and what affects speed")
    args = parser.parse_args()
    if args.command == "demo":
        train.main(demo, args)
    else:
        info.main()


if __name__ == "__main__":
    main()
