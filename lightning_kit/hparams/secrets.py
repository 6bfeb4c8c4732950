"""Plain data without secrets. `HparamLogger` states the rule and its limits."""

import hashlib
import multiprocessing
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from omegaconf import Container

from lightning_kit.core.arguments import patterns
from lightning_kit.core.nested import leaves, map_leaves
from lightning_kit.core.plain import Converter, is_opaque
from lightning_kit.core.secret_keys import as_words, looks_random, looks_secret
from lightning_kit.errors import MASK, without_passwords

# In each pattern, the first group stays and the rest of the match is the secret.
_IN_TEXT = (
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
# Any resolver but those of OmegaConf, Hydra and the kit, which fetch nothing that the config does not show.
_OTHER_RESOLVER = re.compile(
    r"\$\{\s*+(?!(?:oc\.\w+|env|hydra\w*|now|python_version|lightning_kit\.\w+):)[\w.-]++\s*:"
)
_SIMPLE = re.compile(r"(?i)|[-+\d.,e\[\] ]{1,16}|true|false|null|none")
_PATH_OR_URL = re.compile(r"(?i)/|~|\.|[a-z]:\\|\w+://")
_EMPTY = ("", "???", "none", "null", "true", "false", MASK)
# A shorter secret is too likely to occur in an ordinary setting by chance.
_DISTINCTIVE_LENGTH = 8

Fingerprints = set[tuple[int, str]]  # each secret's length and digest


class Secrets:
    """Remembers each secret that it meets, in order to hide it wherever else it turns up."""

    def __init__(self, extra_keys: str | Iterable[str] | None = ()) -> None:
        extra_keys = patterns("extra_secret_keys", extra_keys) or ()
        self._patterns = [f"*{as_words(pattern)}*".replace("*_*", "*") for pattern in extra_keys]
        self.known: set[str] = set()
        self.withheld: set[str] = set()  # What interpolations fetched from outside the config.
        self.inherited: Fingerprints = set()  # Those of a pickled callback.
        for name, value in os.environ.items():
            if len(value) >= _DISTINCTIVE_LENGTH and self.is_secret(name, name, value):
                self.known.add(value)

    def include(self, other: "Secrets") -> None:
        self._patterns = list({*self._patterns, *other._patterns})
        self.known |= other.known
        self.withheld |= other.withheld
        self.inherited |= other.inherited

    def learn(self, settings: Mapping[Any, Any]) -> None:
        """Meet the secrets first: one may be used above its key, or from outside a sub-config."""
        for name, value in _entries(settings):
            _Masker(self).convert({name: value._get_root() if isinstance(value, Container) else value})

    def mask(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return each of the settings as plain data, with its secrets masked."""
        self.learn(settings)
        masked = {}
        for name, value in settings.items():
            masker = _Masker(self)
            masked.update(masker.convert({name: value}))
            masker.warn_of_cuts()
        return masked

    def mask_sparingly(self, settings: Mapping[Any, Any]) -> Mapping[Any, Any]:
        """Replace only the entries that hold a secret, by masked plain data. The settings are not changed."""
        self.learn(settings)
        replaced = {}
        for name, value in _entries(settings):
            finder = _Finder(self)
            finder.convert({name: value})
            if finder.has_masked:
                (replaced[name],) = _Masker(self).convert({name: value}).values()
        if not replaced:
            return settings
        return replaced[""] if isinstance(settings, Container) else {**settings, **replaced}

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

    def fingerprints(self) -> Fingerprints:
        """Enough for this process and those that it starts to find the secrets again. Nobody else can."""
        distinctive = [each for each in self.known if len(each) >= _DISTINCTIVE_LENGTH]
        return self.inherited | {(len(each), _keyed_digest(each)) for each in distinctive}

    def _recognise(self, text: str) -> None:
        for length in {length for length, _ in self.inherited}:
            pieces = (text[at : at + length] for at in range(len(text) - length + 1))
            self.known.update(each for each in pieces if (length, _keyed_digest(each)) in self.inherited)

    def is_secret(self, path: str, key: str, value: Any) -> bool:
        return self._is_secret_as_nested(path, key, value) or ("." in key and looks_secret(key, value))

    def _is_secret_as_nested(self, path: str, dotted: str, value: Any) -> bool:
        *parents, key = dotted.split(".")
        named = self._patterns and any(fnmatchcase(as_words(path), pattern) for pattern in self._patterns)
        return bool(named) or looks_secret(key, value) or any(looks_secret(each, {}) for each in parents)

    def hide(self, plain: Any) -> Any:
        """Mask and remember each value beneath a secret key. Switches and empty values give nothing away."""
        return map_leaves(plain, object, self._hide_leaf)

    def _hide_leaf(self, _: str, plain: Any) -> Any:
        if str(plain).lower() in _EMPTY:
            return plain
        if not str(plain).startswith("${"):
            self.known.add(str(plain))
        return MASK

    def withhold(self, text: str) -> None:
        """Note what may be a secret. Masking each copy of an ordinary word would hide ordinary settings."""
        self.withheld.add(text)
        if looks_random(text) and not os.path.exists(text):
            self.known.add(text)

    def scrub(self, text: str) -> str:
        """Mask the secrets within a text."""
        self._recognise(text)
        found = [secret for secret in self.known if len(secret) >= _DISTINCTIVE_LENGTH and secret in text]
        for secret in sorted(found, key=len, reverse=True):
            text = text.replace(secret, MASK)
        text = without_passwords(text)
        for pattern in _IN_TEXT:
            text = pattern.sub(rf"\1{MASK}", text)
        for pattern in (_ENVIRONMENT, _ASSIGNMENT):
            for match in reversed(list(pattern.finditer(text))):
                last = match.lastindex or 0
                if last > 1 and self._is_secret_assignment(match[last - 1], match[last].strip("\"'")):
                    text = text[: match.start(last)] + MASK + text[match.end(last) :]
        return text

    def _is_secret_assignment(self, dotted: str, value: str) -> bool:
        return value.lower() not in _EMPTY and self._is_secret_as_nested(dotted, dotted, value)


def _entries(settings: Mapping[Any, Any]) -> Iterable[tuple[Any, Any]]:
    """A config stays whole, since taking it apart would resolve its interpolations."""
    return [("", settings)] if isinstance(settings, Container) else settings.items()


def _keyed_digest(text: str) -> str:
    """With a salt in the same file, a guess could still be checked. This key is random, and is in no file."""
    key = hashlib.sha256(multiprocessing.current_process().authkey).digest()
    return hashlib.blake2b(text.encode(errors="backslashreplace"), key=key, digest_size=8).hexdigest()


class _Masker(Converter):
    def __init__(self, secrets: Secrets) -> None:
        super().__init__()
        self._secrets = secrets
        self.has_masked = False

    def text(self, text: str) -> str:
        scrubbed = self._secrets.scrub(text)
        self.has_masked |= scrubbed != text
        return scrubbed

    def entry(self, path: str, key: str, plain: Any) -> Any:
        if not self._secrets.is_secret(path, key, plain):
            return plain
        hidden = self._secrets.hide(plain)
        self.has_masked |= hidden != plain
        return hidden

    def interpolation(self, written: str, resolved: Any) -> Any:
        """Leave an interpolation as written if it would bring in a secret, or what might be one."""
        secrets = self._secrets
        for name, default in _ENVIRONMENT.findall(written):
            value = os.environ.get(name, default)
            if value and secrets.is_secret(name, name, value):
                secrets.hide(value)
            elif name in os.environ and not (_is_plain(value) or _PATH_OR_URL.match(value)):
                secrets.withhold(value)
        fetched = []
        if _OTHER_RESOLVER.search(written):  # Its result may be only a part of a path or a URL.
            fetched = [leaf for _, leaf in leaves(resolved) if isinstance(leaf, str) and not _is_plain(leaf)]
        for text in fetched:
            secrets.withhold(text)
        hidden = secrets.known | secrets.withheld
        if isinstance(resolved, str):
            is_hidden = any(value in resolved for value in hidden)
        else:
            is_hidden = bool(fetched) or (isinstance(resolved, int) and str(resolved) in hidden)
        self.has_masked |= is_hidden
        return written if is_hidden else resolved


def _is_plain(text: str) -> bool:
    return bool(_SIMPLE.fullmatch(text)) or os.path.exists(text)


class _Finder(_Masker):
    """Looks into objects as well: loggers write their text, and hparams.yaml has their attributes."""

    max_values = max_items = 100_000  # What is not masked goes to the loggers uncut.

    def convert(self, value: Any, path: str = "") -> Any:
        if is_opaque(value):
            with suppress(Exception):  # Other people's objects run code when they are looked at.
                value = getattr(value, "__dict__", None) or str(value)
        return super().convert(value, path)
