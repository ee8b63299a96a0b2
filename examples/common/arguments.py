"""Command-line options that the examples share."""

import argparse
import pathlib
from collections.abc import Sequence

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer; got {text}")
    return int(text)


def parse_plot_path(text: str) -> pathlib.Path:
    path = pathlib.Path(text)
    if not path.parent.is_dir() or path.suffix not in PLOT_SUFFIXES:
        raise argparse.ArgumentTypeError(
            f"expected a .png, .svg or .pdf file in an existing directory, got {text}"
        )
    return path


def make_argument_parser(
    description: str,
    plot_path: str,
    step_count: int,
    step_multiple: int = 1,
    table_names: Sequence[str] = (),
) -> argparse.ArgumentParser:
    """Returns a parser of `--steps`, `--plot` and, given `table_names`, `--table`."""

    def parse_step_count(text: str) -> int:
        if not text.isdecimal() or int(text) == 0 or int(text) % step_multiple:
            kind = f"multiple of {step_multiple}" if step_multiple > 1 else "integer"
            raise argparse.ArgumentTypeError(f"expected a positive {kind}, got {text}")
        return int(text)

    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--steps",
        type=parse_step_count,
        default=step_count,
        help="number of training steps (default %(default)s)",
    )
    parser.add_argument(
        "--plot",
        type=parse_plot_path,
        default=plot_path,
        help="output file (default %(default)s)",
    )
    if table_names:
        parser.add_argument(
            "--table", choices=table_names, help="print only this table; write no plot"
        )
    return parser
