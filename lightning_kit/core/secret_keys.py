"""Whether a setting is a secret, judged by its key. `HparamLogger` states the rule."""

import re
from typing import Any

# Secret wherever they stand in a key, unless its last word says that the value only describes the secret.
_ANYWHERE = re.compile(
    r"_([a-z]*pass(word|wd|phrase)s?|[a-z]*secrets?|credentials?|authorization|webhook"
    r"|(api|access|private|auth|license|ssh|signing|encryption)_?keys?|(api|access|auth|refresh)_?token)(?=_)"
)
_DESCRIBES = re.compile(r"_(file|path|dir|env|var|name|type|mode|method|len|length|size|dim|bits|weight)_$")
_AT_THE_END = re.compile(
    r"_(auth|bearer|cookies?|creds|jwt|[a-z]+_pwd|(db|user|admin|smtp|ftp|proxy)_pass"
    r"|(wandb|comet|openai|anthropic|aws|azure|hf|hub|huggingface|git|github|gitlab|slack|telegram|discord"
    r"|account|client|app|service|session|subscription|bearer|jwt|bot|deploy)_(key|token))_$"
)
_KEY_TAIL = 200
_NUMBER = re.compile(r"[-+\d.e]{1,12}")
_NO_WORD = re.compile(r"(?=.{20}|.*\d)[^<\[]{6,}")
_RANDOM_RUN = re.compile(r"(?=[A-Za-z]{0,11}\d)[A-Za-z\d]{12}")
_ENCODED = re.compile(r"[\w+/=-]{20,}")


def looks_secret(key: str, value: Any) -> bool:
    """Judge a setting by its key, and by its value where the key could belong to a model as well."""
    words = re.sub(r"(_\d+)+_$", "_", as_words(key[-_KEY_TAIL:]))
    if _DESCRIBES.search(words):
        return False
    if _AT_THE_END.search(words):
        return True
    if not isinstance(value, str) or _NUMBER.fullmatch(value):
        # `secret_lr: 0.1` is a setting. So are `eos_token: 2` and the tables under `mask_token` and `key`.
        return any(found.end() == len(words) - 1 for found in _ANYWHERE.finditer(words))
    is_password = words == "_pwd_" and not re.match(r"/|[A-Za-z]:[/\\]", value)  # A shell's is a folder.
    if _ANYWHERE.search(words) or words in ("_pass_", "_token_") or is_password:
        return True
    if words.endswith("_token_"):  # `sos_token: SOS` is a setting. Capitals are the environment's.
        return key.isupper() or bool(_NO_WORD.fullmatch(value))
    return words.endswith("_key_") and bool(_ENCODED.fullmatch(value)) and looks_random(value)


def looks_random(text: str) -> bool:
    """Unlike "stable-diffusion-xl-base-1-0", it has a long run of letters and digits."""
    return bool(_RANDOM_RUN.search(text))


def as_words(key: str) -> str:
    """Write `hfAPIKey2` as `_hf_api_key_2_`. Glob characters stay."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z\d])|(?<=[A-Z])(?=[A-Z][a-z]|\d)", "_", key)
    return re.sub(r"(?:[^\w*?]|_)+", "_", f"_{spaced}_".lower())
