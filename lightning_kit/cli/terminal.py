"""What the commands share: options, and text that is safe to print."""

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
trusted_option = click.option("--trusted", is_flag=True, help="Allow pickled objects, which can run code.")


def printable(text: str) -> str:
    """Escape control characters: text from a file must not steer the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
