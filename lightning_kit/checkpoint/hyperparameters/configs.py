"""OmegaConf's configs, built from their pickles. Interpolations stay live, but no resolver may be called.

A registered resolver may be `eval`. OmegaConf's own that only look a value up are the exception.
"""

import re
from collections.abc import Callable
from typing import Any

from omegaconf import OmegaConf, grammar_parser
from omegaconf.errors import OmegaConfBaseException

from lightning_kit.io.unbuilt import Unbuilt, name_of

_UNKNOWN_RESOLVER = "lightning_kit.needs_trusted"  # Reading a value that calls it fails with this name.
_WITHHELD = f"${{{_UNKNOWN_RESOLVER}:}}"
_HARMLESS = {"oc.env", "oc.select"}
_FLAGS = {"allow_objects": True}


class NeedsTrust(Exception):
    """A config cannot be read without running code."""


def resolvers_in(text: str) -> set[str]:
    """Their names as written, by OmegaConf's own grammar: one may itself be an interpolation."""
    if "${" not in text or ":" not in text:
        return set()
    try:
        waiting = [grammar_parser.parse(text)]
    except (OmegaConfBaseException, RecursionError):
        return {text}
    names = set()
    while waiting:
        node = waiting.pop()
        if hasattr(node, "resolverName"):
            names.add(node.resolverName().getText())
        waiting += getattr(node, "children", None) or ()
    return names


def calls_a_resolver(text: str) -> bool:
    return not resolvers_in(text) <= _HARMLESS


def is_config(value: Any) -> bool:
    is_node = isinstance(value, Unbuilt) and name_of(value).startswith("omegaconf.")
    return is_node and isinstance(value.state, dict) and "_content" in value.state


class ConfigBuilder:
    """`build_leaf` builds a plain value, or raises. `for_display`, a resolver's call is mere text."""

    def __init__(self, build_leaf: Callable[[Any], Any], *, for_display: bool) -> None:
        self._build_leaf = build_leaf
        self._for_display = for_display
        self._built: dict[Unbuilt, Any] = {}
        self._has_withheld = False

    def build(self, source: Unbuilt) -> Any:
        """A part of a config was pickled with the whole. Only what the part leads to has to be readable."""
        config = self._config(source)
        if self._has_withheld and not self._for_display and _leads_to_withheld(config, set()):
            raise NeedsTrust("a config that calls a resolver or holds an object")
        return config

    def _config(self, source: Unbuilt) -> Any:
        if source not in self._built:
            self._built[source] = self._in_its_parent(source)
        return self._built[source]

    def _in_its_parent(self, source: Unbuilt) -> Any:
        if not isinstance(source.state["_content"], dict | list | tuple):
            raise TypeError("OmegaConf would read a text as YAML.")
        above = source.state.get("_parent")
        if not is_config(above):
            return OmegaConf.create(self._plain(source), flags=_FLAGS)
        parent = self._config(above)
        for key, child in _children(above):
            if child is source:
                return parent[self._build_leaf(key)]
        return OmegaConf.create(self._plain(source), parent, _FLAGS)  # A copy knows its parent, too.

    def _plain(self, node: Any) -> Any:
        content = node.state.get("_content", node.state.get("_val"))
        if not (is_config(node) and isinstance(content, dict | list | tuple)):
            return self._leaf(content)
        plain = {self._build_leaf(key): self._plain(child) for key, child in _children(node)}
        return plain if isinstance(content, dict) else list(plain.values())

    def _leaf(self, source: Any) -> Any:
        try:
            value = self._build_leaf(source)
        except TypeError as error:
            return f"<{error}>" if self._for_display else self._withheld()
        if OmegaConf.is_config(value) or isinstance(value, dict | list | tuple):
            return self._withheld()  # OmegaConf would make nodes of its texts, which nobody has looked at.
        if not isinstance(value, str):
            return value
        if self._for_display and resolvers_in(value):
            return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
        return self._withheld() if calls_a_resolver(value) else value

    def _withheld(self) -> str:
        self._has_withheld = True
        return _WITHHELD


def _children(config: Any) -> Any:
    content = config.state["_content"]
    return content.items() if isinstance(content, dict) else enumerate(content)


def _leads_to_withheld(config: Any, seen: set[int]) -> bool:
    seen.add(id(config))
    for key in config if OmegaConf.is_dict(config) else range(len(config)):
        try:
            child = config[key]
        except OmegaConfBaseException as error:
            if _UNKNOWN_RESOLVER in str(error):
                return True
        else:
            if OmegaConf.is_config(child) and id(child) not in seen and _leads_to_withheld(child, seen):
                return True
    return False
