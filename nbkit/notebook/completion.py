"""What Tab offers in a magic's line: flags, their choices, and addresses."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from IPython.core.error import TryNext
from IPython.core.interactiveshell import InteractiveShell

from nbkit.api import workspaces
from nbkit.notebook.commands import Argument, Command
from nbkit.record import modes

_EVERY_LINE = "(?#nbkit)"


class Completer:
    def __init__(self, commands: Sequence[Command]) -> None:
        self._commands = {command.name: command for command in commands}
        self._pattern = rf"\s*(?:[^%=]*=\s*)?%%?({'|'.join(self._commands)})\s(.*)"

    def connect(self, shell: InteractiveShell) -> None:
        shell.set_hook("complete_command", lambda _, event: self._complete(event), re_key=_EVERY_LINE)

    def disconnect(self, shell: InteractiveShell) -> None:
        shell.strdispatchers["complete_command"].regexs.pop(re.compile(_EVERY_LINE), None)

    def _complete(self, event: Any) -> list[str]:
        found = re.match(self._pattern, event.text_until_cursor)
        # `shell.complete(word, line)` leaves the cursor at the word's length.
        if len(event.text_until_cursor) == len(event.symbol):
            found = re.match(self._pattern, event.line)
        if found is None:
            raise TryNext
        *before, word = found[2].split(" ")
        offers = [
            offer for offer in _offers(self._commands[found[1]], before, word) if offer.startswith(word)
        ]
        # IPython replaces only what follows the last `#` or `=`.
        return [offer[len(word) - len(event.symbol) :] for offer in offers]


def _offers(command: Command, before: list[str], word: str) -> Iterable[str]:
    flagged = {flag: option for option in command.arguments for flag in option.flags if flag[0] == "-"}
    if word.startswith("-"):
        return [*flagged, "--help"]
    option = flagged.get(before[-1]) if before else None
    if option and "action" not in option.options and option.options.get("nargs") != "?":
        return _values(option, word)
    if "=" in word or " ".join(before).count("(") > " ".join(before).count(")"):
        # Inside a feed's expression, Python's own completions are the right ones.
        raise TryNext
    plain = [option for option in command.arguments if option.flags[0][0] != "-"]
    return _values(plain[0], word) if plain else [*flagged, "--help"]


def _values(option: Argument, word: str) -> Iterable[str]:
    if "choices" in option.options:
        return [str(choice) for choice in option.options["choices"]]
    if option.options.get("metavar") == "WORKSPACE":
        return workspaces.named
    if option.flags[0][0] == "-" and option.options.get("metavar") != "PATH":
        raise TryNext
    with modes.paused():
        workspaces.read_variables()
        addresses = workspaces.recording_of().history().addresses.starting_with(word)
    # One step at a time, as for a file's path: a model has thousands of addresses.
    return dict.fromkeys(word + address[len(word) :].partition(".")[0] for address in addresses)
