"""The command line."""

import argparse

from . import _launch
from ._check import command as check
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
    check_parser = commands.add_parser(
        "check-operators",
        help="compare a driver's operators with the CPU's",
        description=check.__doc__,
    )
    check.add_arguments(check_parser)
    run_parser = commands.add_parser("run", help="run a program with the device registered")
    _launch.add_arguments(run_parser)
    args = parser.parse_args()
    if args.command == "demo":
        demo.main(demo_parser, args)
    elif args.command == "check-operators":
        check.main(check_parser, args)
    elif args.command == "run":
        _launch.run(run_parser, args)
    else:
        info.main()


if __name__ == "__main__":
    main()
