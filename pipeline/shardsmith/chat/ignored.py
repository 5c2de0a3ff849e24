"""Tell which keys of a message have no effect on its rendering or its mask."""

import functools

from shardsmith.chat import probes
from shardsmith.chat.messages import OWN_KEYS, Conversation, Rejected
from shardsmith.chat.template import Template

_PLACES = {"system": 0, "user": 1, "assistant": 2}


class IgnoredKeys:
    def __init__(self, template: Template) -> None:
        self._template = template
        self.is_ignored = functools.lru_cache(1024)(self._is_ignored)

    def matters(self, key: str) -> bool:
        """Return whether shardsmith or the template may act on a key."""
        return key in OWN_KEYS or self._template.reads(key)

    def _is_ignored(self, role: str, key: str) -> bool:
        if role == "tool" and key in ("name", "tool_call_id"):
            # These only tie a result to its call, which its position does as well.
            return False
        if key == "name" and role in _PLACES and self._template.reads(key):
            return not self._writes_name(role)
        return not self.matters(key)

    def _writes_name(self, role: str) -> bool:
        """Most templates read the name of a tool, and few that of a speaker."""
        messages = [probes.SYSTEM, *probes.turns(2)]
        messages[_PLACES[role]] = messages[_PLACES[role]] | {"name": "Probe50x"}
        try:
            return "Probe50x" in self._template.render(Conversation(messages if role == "system" else messages[1:]))
        except Rejected:
            return False
