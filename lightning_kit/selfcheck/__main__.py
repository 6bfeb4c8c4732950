"""The process that `lightning-kit check` starts. It takes the device, and then the words of `--only`."""

import sys

from lightning_kit.errors import ConfigError
from lightning_kit.selfcheck.cases import choose_device, print_table

if __name__ == "__main__":
    device, *words = sys.argv[1:]
    try:
        sys.exit(0 if print_table(choose_device(device), words) else 5)
    except ConfigError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
