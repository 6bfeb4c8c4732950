"""The process that `lightning-kit check` starts. It takes the device, and then the words of `--only`."""

import os
import sys

from lightning_kit.errors import ConfigError
from lightning_kit.selfcheck.cases import choose_device, print_table


def main(device: str, *words: str) -> int:
    with open(os.dup(1), "w", buffering=1, encoding="utf-8") as table:
        os.dup2(2, 1)  # What the libraries and their own processes print stays out of the table.
        try:
            return 0 if print_table(choose_device(device), words, table) else 5
        except ConfigError as error:
            print(f"Error: {error}", file=sys.stderr)
            return 2


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
