"""Plain data without secrets. docs/hparams.md states the rule and its limits."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import xxhash
from omegaconf import Container

from lightning_kit.core.arguments import patterns
from lightning_kit.core.nested import leaves, map_leaves
from lightning_kit.core.plain import Converter
from lightning_kit.core.secret_keys import as_words, looks_secret
from lightning_kit.errors import MASK, SECRETS_IN_URLS

# In each pattern, the first group stays and the rest of the match is the secret.
_IN_TEXT = (
    *SECRETS_IN_URLS,
    re.compile(r"(hooks\.slack\.com/services/|discord\.com/api/webhooks/)\S+"),
    re.compile(r"(\bBearer |(?i:authorization): ?(?:Basic|Token) )[\w.~+/=-]{6,}"),
    re.compile(
        r"()\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|wandb_v1_)(?:[\w-]{0,24}?)[^\W_]{20}[\w-]*"
    ),
    re.compile(r"()\bAKIA[A-Z0-9]{16}\b"),
    re.compile(r"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY-----).+"),
)
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])([\w.-]++)(?:=|["']: ?|:(?!//| ))(?=("[^"]*"|'[^']*'|[^\s&;,}]{1,4096}))"""
    r"""|[{,] *([\w.-]++): +(?=([^,}]{1,4096}))"""
)
_ENVIRONMENT = re.compile(r"""\$\{\s*(?:oc\.)?env:\s*["']?(\w+)["']?\s*(?:,\s*["']?([^}"']*))?""")
_HARMLESS = re.compile(r"(?i)|[-+\d.,e\[\] ]{1,16}|true|false|null|none|(/|~|\.|[a-z]:\\|\w+://).*")
_EMPTY = ("", "???", "none", "null", "true", "false", MASK)
# A shorter secret is too likely to occur in an ordinary setting by chance.
_DISTINCTIVE_LENGTH = 8


class Secrets:
    """Remembers each secret that it meets, in order to hide it wherever else it turns up."""

    def __init__(self, extra_keys: str | Iterable[str] | None = ()) -> None:
        extra_keys = patterns("extra_secret_keys", extra_keys) or ()
        self._patterns = [f"*{as_words(pattern)}*".replace("*_*", "*") for pattern in extra_keys]
        self.known: set[str] = set()
        self.from_environment: set[str] = set()
        for name, value in os.environ.items():
            if len(value) >= _DISTINCTIVE_LENGTH and self.is_secret(name, name, value):
                self.known.add(value)

    def mask(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return each of the settings as plain data, with its secrets masked."""
        for name, value in settings.items():
            # A first walk only learns: a secret may be used above its key, or from outside a sub-config.
            _Masker(self).convert({name: value._get_root() if isinstance(value, Container) else value})
        masked = {}
        for name, value in settings.items():
            masker = _Masker(self)
            masked.update(masker.convert({name: value}))
            masker.warn_of_cuts()
        return masked

    def mask_arguments(self, arguments: Sequence[str]) -> list[str]:
        """Mask `key=value`, `--key=value` and `--key value` on a command line."""
        masked = []
        for previous, argument in zip(["", *arguments], arguments, strict=False):
            key, equals, value = argument.partition("=")
            follows_option = re.fullmatch(r"-[\w.-]+", previous) and not argument.startswith("--")
            if follows_option and self._is_secret_assignment(previous, argument):
                masked.append(self.hide(argument))
            elif equals and self._is_secret_assignment(key, value):
                masked.append(f"{key}={self.hide(value)}")
            else:
                masked.append(argument)
        return [self.scrub(argument) for argument in masked]

    def fingerprints(self) -> set[tuple[int, int]]:
        """Enough to find the known secrets again in a text, and too little to work them out."""
        return {(len(each), _checksum(each)) for each in self.known if len(each) >= _DISTINCTIVE_LENGTH}

    def recognise(self, fingerprints: set[tuple[int, int]], settings: Any) -> None:
        """Get to know the secrets with these fingerprints that stand in the settings."""
        texts = [leaf for _, leaf in leaves(Converter().convert(settings)) if isinstance(leaf, str)]
        for length in {length for length, _ in fingerprints}:
            parts = (text[at : at + length] for text in texts for at in range(len(text) - length + 1))
            self.known.update(part for part in parts if (length, _checksum(part)) in fingerprints)

    def is_secret(self, path: str, key: str, value: Any) -> bool:
        named = self._patterns and any(fnmatchcase(as_words(path), pattern) for pattern in self._patterns)
        return bool(named) or looks_secret(key, value)

    def hide(self, plain: Any) -> Any:
        """Mask and remember each value beneath a secret key. Switches and empty values give nothing away."""
        return map_leaves(plain, object, self._hide_leaf)

    def _hide_leaf(self, _: str, plain: Any) -> Any:
        if str(plain).lower() in _EMPTY:
            return plain
        if not str(plain).startswith("${"):
            self.known.add(str(plain))
        return MASK

    def scrub(self, text: str) -> str:
        """Mask the secrets within a text."""
        found = [secret for secret in self.known if len(secret) >= _DISTINCTIVE_LENGTH and secret in text]
        for secret in sorted(found, key=len, reverse=True):
            text = text.replace(secret, MASK)
        for pattern in _IN_TEXT:
            text = pattern.sub(rf"\1{MASK}", text)
        for pattern in (_ENVIRONMENT, _ASSIGNMENT):
            for match in reversed(list(pattern.finditer(text))):
                last = match.lastindex or 0
                if last > 1 and self._is_secret_assignment(match[last - 1], match[last].strip("\"'")):
                    text = text[: match.start(last)] + MASK + text[match.end(last) :]
        return text

    def _is_secret_assignment(self, dotted: str, value: str) -> bool:
        *parents, key = dotted.split(".")
        if value.lower() in _EMPTY:
            return False
        return self.is_secret(dotted, key, value) or any(looks_secret(parent, {}) for parent in parents)


def _checksum(text: str) -> int:
    return xxhash.xxh32_intdigest(text.encode(errors="backslashreplace"))


class _Masker(Converter):
    def __init__(self, secrets: Secrets) -> None:
        super().__init__()
        self._secrets = secrets

    def text(self, text: str) -> str:
        return self._secrets.scrub(text)

    def entry(self, path: str, key: str, plain: Any) -> Any:
        return self._secrets.hide(plain) if self._secrets.is_secret(path, key, plain) else plain

    def interpolation(self, written: str, resolved: Any) -> Any:
        """Leave an interpolation as written if it would bring in a secret, or what might be one."""
        secrets = self._secrets
        for name, default in _ENVIRONMENT.findall(written):
            value = os.environ.get(name, default)
            if value and secrets.is_secret(name, name, value):
                secrets.hide(value)
            elif name in os.environ and not _HARMLESS.fullmatch(value) and not os.path.exists(value):
                secrets.from_environment.add(value)
        hidden = secrets.known | secrets.from_environment
        if isinstance(resolved, str):
            return written if any(value in resolved for value in hidden) else resolved
        return written if isinstance(resolved, int) and str(resolved) in hidden else resolved
