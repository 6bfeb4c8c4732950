import json

import pytest
from omegaconf import OmegaConf

from lightning_kit import LightningKitWarning
from lightning_kit.core.plain import MAX_TEXT
from lightning_kit.hparams.secrets import MASK, Secrets

SECRET_KEYS = """api_key apiKey APIKEY WANDB_API_KEY x-api-key api_key_2 api_key_prod password
dbpassword db_pass pass db_pwd Pwd passphrase secret client_secret secret_key
aws_secret_access_key private_key token any_token hf_token hub_token slackToken access_token use_auth_token
Authorization auth credentials cookie webhook_url wandb_key""".split()  # noqa: SIM905

ORDINARY = {
    "tokenizer": "gpt2",
    "max_tokens": 512,
    "pad_token_id": 0,
    "eos_token": "</s>",
    "pad_token": "PAD",
    "cls_token": True,
    "num_token": 4,
    "boi_token": "<|boi|>",
    "placeholder_token": "sks",
    "sos_token": "SOS",
    "concept_token": "backpack",
    "language_token": "en",
    "reserved_token": "<|reserved_special_token_0|>",
    "s3_key": "datasets/imagenet/2024/train",
    "model_key": "stable-diffusion-xl-base-1-0",
    "pwd": "/home/someone/project",
    "PWD": "C:/Users/someone/project",
    "mask_token": {"content": "[MASK]"},
    "special_tokens": ["a", "b"],
    "token_type": "bpe",
    "key": "image",
    "monitor_key": "val/loss",
    "key_dim": 64,
    "keys": ["a"],
    "key_prefix": "_",
    "author": "someone",
    "forward_pass": "fused",
    "low_pass": 0.5,
    "bypass": "a",
    "passes": 2,
    "secret_dim": 8,
    "secret_lr": 0.1,
    "password_file": "/run/pw",
    "api_key_env": "MY_KEY",
    "use_auth_token": True,
    "api_key": None,
    "password": "???",
    "secret": "",
    "url": "https://example.com:8080/a@b?rev=2",
    "data": "hf://datasets/a/b@main",
    "git": "ssh://git@h/r",
    "filename": "epoch={epoch}-{val/loss:.2f}",
    "prompt": "Tell a secret: now",
    "device": "cuda:0",
    "revision": "0123456789abcdef0123456789abcdef01234567",
    "name": "sk-learn-baseline-with-a-long-name",
}


def masked(config, *extra):
    return Secrets(extra).mask({"config": config})["config"]


@pytest.mark.parametrize("key", SECRET_KEYS)
def test_secret_keys_are_masked_in_configs_and_on_command_lines(key):
    assert masked({"a": [{key: "hunter2"}]}) == {"a": [{key: MASK}]}
    typed = [
        f"+a.{key}=hun ter2",
        f"--{key}",
        "hunter2",
        f"--{key}=hunter2",
        f"a={{b:1,{key}:hunter2}}",
        "x=1",
    ]
    expected = [f"+a.{key}=***", f"--{key}", MASK, f"--{key}=***", f"a={{b:1,{key}:***}}", "x=1"]
    assert Secrets().mask_arguments(typed) == expected


@pytest.mark.parametrize("key", ["any_key", "any_token"])
@pytest.mark.parametrize(
    "value", ["AIzaSyA_" + "aB3" * 10, "aB3/" + "aB3" * 10, "123e4567-e89b-12d3-a456-426614174abc"]
)
def test_any_key_or_token_with_a_random_value_is_masked(key, value):
    assert masked({key: value}) == {key: MASK}


def test_ordinary_settings_are_never_masked():
    assert masked(ORDINARY) == ORDINARY
    arguments = [f"model.{key}={value}" for key, value in ORDINARY.items()]
    assert Secrets().mask_arguments(arguments) == arguments


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("postgres://me:p@s/s@db:5432/x", "postgres://me:***@db:5432/x"),
        ("redis://:pw@db", "redis://:***@db"),
        ("https://abc@example.com/r.git", "https://***@example.com/r.git"),
        ("https://example.com/?a=1&token=abc&sig=d", "https://example.com/?a=1&token=***&sig=***"),
        ("host=db password='a b' port=1", "host=db password=*** port=1"),
        ('{"api_key": "abc", "n": 1}', '{"api_key": ***, "n": 1}'),
        ("{user: me, password: abc}", "{user: me, password: ***}"),
        ("Uid=u;Pwd=abc;", "Uid=u;Pwd=***;"),
        ("https://hooks.slack.com/services/T0/B0/x", "https://hooks.slack.com/services/***"),
        ("Bearer abc.def", "Bearer ***"),
        ("use hf_" + "aB3" * 11, "use ***"),
    ],
)
def test_secrets_within_a_text_are_masked(text, expected):
    assert masked({"value": text, text: 1}) == {"value": expected, expected: 1}


def test_all_beneath_a_secret_key_is_masked():
    config = {"credentials": {"id": 7, "pair": ["a", "b"], "on": True}, "password": 1234}
    assert masked(config) == {"credentials": {"id": MASK, "pair": [MASK] * 2, "on": True}, "password": MASK}
    assert Secrets().mask_arguments(["credentials.id=7"]) == ["credentials.id=***"]


def test_interpolations_do_not_carry_secrets_to_other_keys():
    job = {"header": "x ${db.password}", "again": "${.header}", "pin": "${db.secret}", "lr": "${lr}"}
    config = OmegaConf.create({"job": job, "db": {"password": "abc", "secret": 1234}, "lr": 0.1})
    assert masked(config.job) == {**job, "lr": 0.1}


def test_the_environment_shows_only_what_is_plainly_harmless(monkeypatch):
    variables = {"MY_TOKEN": "abc", "VAGUE": "hunter2", "DATA": "/data", "LR": "1e-3", "DB": "db://u:pw@h"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    written = {name.lower()[:2]: f"${{oc.env:{name}}}" for name in variables}
    written |= {"via": "${va}!", "unset": "${oc.env:UNSET,resnet}", "default": "${oc.env:NO_TOKEN,xyz}"}
    shown = {"da": "/data", "lr": "1e-3", "db": "db://u:***@h", "unset": "resnet"}
    assert masked(OmegaConf.create(written)) == {**written, **shown, "default": "${oc.env:NO_TOKEN,***}"}


def test_text_from_a_resolver_of_the_users_stays_as_written():
    OmegaConf.register_new_resolver("fetch", lambda value: value, replace=True)
    OmegaConf.register_new_resolver("vault", lambda: "Zq8vN2xK7pLm4RtY", replace=True)
    OmegaConf.register_new_resolver("account", lambda: {"login": "open sesame"}, replace=True)
    written = {"a": "${vault:}", "b": "https://host/${vault:}", "c": "${a}", "d": "${account:}"}
    written |= {"copy": "as Zq8vN2xK7pLm4RtY", "size": "${fetch:3}", "choice": "${oc.select:none,resnet}"}
    assert masked(OmegaConf.create(written)) == {**written, "copy": "as ***", "size": 3, "choice": "resnet"}


def test_copies_of_an_ordinary_word_from_the_environment_still_show(monkeypatch):
    monkeypatch.setenv("BACKBONE", "resnet50")
    written = {"backbone": "${oc.env:BACKBONE}", "name": "resnet50-long"}
    assert masked(OmegaConf.create(written)) == written


def test_a_dotted_key_counts_as_the_nested_keys():
    config = {"auth.user": "me", "db.token": "abc", "api.key": "abc", "net.depth": 3}
    assert masked(config) == {**dict.fromkeys(config, MASK), "net.depth": 3}


def test_a_known_secret_is_masked_wherever_it_was_copied(monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "from-the-shell")
    config = {"a": "x from-the-shell", "b": "x from-the-file", "password": "from-the-file"}
    assert masked(config) == {"a": "x ***", "b": "x ***", "password": MASK}


def test_extra_keys_are_words_dotted_keys_or_globs():
    config = {"patientId": 1, "db": {"host": "h"}, "host": "h", "my_site_code": "c", "outpatient": 2}
    expected = {**config, "patientId": MASK, "db": {"host": MASK}, "my_site_code": MASK}
    assert masked(config, "patient", "db.host", "*ite_c*") == expected
    assert Secrets(["db.host"]).mask_arguments(["db.host=h", "host=h"]) == ["db.host=***", "host=h"]


def test_a_cut_leaves_no_part_of_a_secret():
    with pytest.warns(LightningKitWarning, match="characters"):
        plain = masked({"text": " " * (MAX_TEXT - 12) + "db://u:hunter2@host"})
    assert "hun" not in json.dumps(plain)


@pytest.mark.parametrize("unit", [" ", "_", "a_1", "a=", "://a:", '"a": "', "${env:", ",a: ", "sk-", "?a"])
def test_long_repetitive_texts_and_keys_come_through(unit):
    """Each of these makes a careless pattern backtrack for hours."""
    text = unit * (MAX_TEXT // len(unit) - 1) + "x"
    assert masked({"a_key": text, text: 1}) == {"a_key": text, text: 1}
