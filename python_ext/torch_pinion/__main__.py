"""The command line."""

import argparse

from ._demo import command as demo
from ._device import info


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m torch_pinion")
    commands = parser.add_subparsers(dest="command", required=True)
    demo_parser = commands.add_parser(
        "demo", help="train a graph network or a rating model", description=demo.__doc__
    )
    demo.add_arguments(demo_parser)
    commands.add_parser("info", help="show versions, drivers and what affects speed")
    args = parser.parse_args()
    if args.command == "demo":
        demo.main(demo_parser, args)
    else:
        info.main()


if __name__ == "__main__":
    main()
