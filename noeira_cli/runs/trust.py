"""The gate that every stored config passes: a checkpoint's, a run's config.yaml, and a sweep's plan and study.

Numbers and switches can neither import code nor reach a server, but text can. So text is let through only under the
keys listed here, in the form listed. Anything else needs the user's consent: `trust=true`, or giving that key.
"""

import functools
import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from noeira_cli.errors import UsageError
from noeira_cli.system.files import CONF

READY_MADE = "<given in Python>"
"""The placeholder in a stored config for an object that was passed to `train`."""

_SECTIONS = ("env", "agent", "network", "replay")
_WORD, _ANY = r"[\w-]+", r"(?s).*"
_KNOWN_TEXT = {
    r"(env|agent|network|replay)\.name|tuned|run_dir|resume": _ANY,  # labels, and paths that the reader clears
    r"name|tags|note|trainer\.best_by": _ANY,
    r"device": r"auto|cpu|cuda(:\d+)?",
    r"trainer\.(checkpoint_every|compile|compile_mode|cuda_graph|eval_workers|kernels|overlap|precision)": _WORD,
    r"env\.physics|network\.(activation|channels|cnn_for_images|convolutions|features)|replay\.strategy": _WORD,
    r"agent\.(actor_q|optimizer|batch_size|bptt_horizon|minibatch_size)": _WORD,
    r"(agent|replay)\.\w+": "auto|cosine",  # in place of a number, and in a schedule
    r"env\.id": r"[\w./-]+",  # Gymnasium imports the module that precedes a colon
    r"env\.kwargs\..+": r"[\w +-]*",  # words, which cannot be a path, an address or module:name
    r"env\.(model|kwargs\.xml_file)|policies\.[\w-]+\.checkpoint|init_from|replay\.preload|dataset": _ANY,  # only read
    r"init_only": _WORD,
    r"policies\.[\w-]+(\.agents)?|env\.info_keys": _ANY,
    r"env\.(body|keyframe|forward|feet|preset|hold|gripper|object)": _ANY,  # names within a model
    r"env\.(action_mode|terrain|spread|(observations|events)\.\w+)": _WORD,
    r"env\.(?!task|id|entry_point)\w+|env\.(rewards|noise|randomize)\.\w+": "cosine|curriculum",
    r"logger\.[\w-]+\.(project|group|mode|experiment)": _ANY,  # places within the user's own account
}
_CODE_OR_SERVER = re.compile(r"env\.(task|id|entry_point|kwargs\.env_id)|[\w.-]+\.(_target_|tracking_uri|entity)")
"""The keys that need consent of their own even as the arguments of a class that has it."""


@functools.cache
def _built_in_classes(group: str) -> set[str]:
    files = CONF.glob(f"{group}/*.yaml")
    return {name for file in files for name in re.findall(r"noeira_cli\.[\w.]+", file.read_text(encoding="utf-8"))}


def _texts(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield every text in a config, with the keys that lead to it."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _texts(item, (*path, str(key)))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item, path)
    elif not isinstance(value, int | float | None):
        yield path, str(value)


def needing_consent(config: Mapping[str, Any], given: Mapping[str, str] = {}) -> dict[str, str]:
    """Return the settings that are not known to be harmless, apart from those that the user has `given`.

    The arguments of a class from outside noeira are not listed: consent to the class covers them.
    """
    texts = dict.fromkeys((_dotted(path), text) for path, text in _texts(config))
    specs = ((key, given.get(key, text)) for key, text in texts if _names_a_class(key))
    own_classes = tuple(key.rpartition(".")[0] + "." for key, spec in specs if not _is_built_in(key, spec))
    return {key: text for key, text in texts if key not in given and not _is_harmless(key, text, own_classes)}


def _dotted(path: tuple[str, ...]) -> str:
    """Join keys. One that is not a word is quoted, so that it can pass for neither a known key nor a given one."""
    return ".".join(part if re.fullmatch(_WORD, part) else repr(part) for part in path)


def _names_a_class(key: str) -> bool:
    return re.fullmatch(r"env\.task|(agent|network|replay|logger\.[\w-]+)\._target_", key) is not None


def _is_built_in(key: str, spec: str) -> bool:
    return spec in _built_in_classes(key.partition(".")[0])


def _is_harmless(key: str, text: str, own_classes: tuple[str, ...]) -> bool:
    key = re.sub(r"^policies\.[\w-]+\.(?=(agent|network)\.)", "", key)  # a policy's own settings are as the run's
    if _names_a_class(key):
        return text == READY_MADE or _is_built_in(key, text)
    known = any(re.fullmatch(keys, key) and re.fullmatch(form, text) for keys, form in _KNOWN_TEXT.items())
    return known or (key.startswith(own_classes) and not _CODE_OR_SERVER.fullmatch(key))


def admit(
    config: Mapping[str, Any], given: Mapping[str, str], what: str, sections: Collection[str] | None = None
) -> None:
    """Raise unless the user has consented to whatever the stored config, or these sections of it, needs consent for.

    `given` holds the user's own `key=value` arguments, `trust` among them. `what` names the config's file.
    """
    for section in _SECTIONS if sections is None else sections:
        if not isinstance(config.get(section), dict):
            raise UsageError(f"The config in {what} has no {section} section, so it cannot be opened.")
    if given.get("trust", "").lower() == "true":
        return
    for key, text in _within(needing_consent(config, given), sections).items():
        alternative = f", or name it yourself with {key}=..." if "'" not in key and "." in key else "."
        shown = text if text.isprintable() else repr(text)
        raise UsageError(
            f"{what} may reach outside noeira, with {key}={shown}. If you trust it, add trust=true{alternative}"
        )


def _within(settings: dict[str, str], sections: Collection[str] | None) -> dict[str, str]:
    if sections is None:
        return settings
    wanted = {*sections, "policies"} if "agent" in sections else sections
    return {key: text for key, text in settings.items() if key.partition(".")[0] in wanted}


def command(
    words: str, key: str, path: Path, config: Mapping[str, Any], sections: Collection[str] | None = None
) -> str:
    """Write a shell command that opens one of the user's own runs, naming the code and servers that it uses."""
    needed = _within(needing_consent(config), sections)
    consent = [f"{name}={text}" for name, text in needed.items()]
    if not all(_CODE_OR_SERVER.fullmatch(name) and "kwargs" not in name for name in needed):
        consent = ["trust=true"]
    return " ".join([words, f"{key}={shlex.quote(str(path))}", *map(shlex.quote, consent)])
