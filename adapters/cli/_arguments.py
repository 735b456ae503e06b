"""Arguments that several commands share."""

import argparse
import re
from decimal import Decimal
from pathlib import Path

# A comma counts only between thousands: "7,5B" may mean 7.5 billion.
_COUNT = re.compile(
    r"(\d{1,3}(?:,\d{3})+|\d+(?:_\d+)*(?:\.\d*)?(?:e[+-]?\d{1,2})?|\.\d+) ?([kmbt]?)", re.IGNORECASE
)
_POWERS = {"": 0, "k": 3, "m": 6, "b": 9, "t": 12}


def positive_count(text: str) -> int:
    if match := _COUNT.fullmatch(text.strip()):
        number = Decimal(match[1].replace(",", "")).scaleb(_POWERS[match[2].lower()])
        if number >= 1 and number == int(number):
            return int(number)
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a positive whole number, such as 64, 7.5e9, 125M or 7B"
    )


def add_checkpoint(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", metavar="PATH", type=Path, help="a checkpoint folder of shardwise or of DeepSpeed"
    )
    parser.add_argument(
        "--tag", help="the sub-folder of a DeepSpeed save folder (default: the one `latest` names)"
    )
