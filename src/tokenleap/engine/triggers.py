"""Says where a grammar binds, if it does not bind the whole answer."""

import json
from typing import NamedTuple

_COMMENT = "// triggers: "


class Triggers(NamedTuple):
    """The first five fields are regular expressions, which are searched for in the answer's latest bytes.

    The grammar binds from the start of each `opener` until it has been satisfied, or once from the answer's start if
    there is no opener. It may be satisfied by the head of a call. Then no end token comes before a `closer`, and no
    opener counts before an `end`, which is a closer that is not inside a value. No opener counts inside reasoning.
    """

    opener: str = ""
    closer: str = ""
    end: str = ""
    reasoning_opener: str = ""
    reasoning_closer: str = ""
    lead: str = ""  # The prompt ends with this text, which may begin an opener or open the reasoning.

    def added_to(self, source: str) -> str:
        """They travel as a comment, so that a grammar stays one string which llguidance can compile as it is."""
        return f"{_COMMENT}{json.dumps(self._asdict())}\n{source}"

    @classmethod
    def of(cls, source: str) -> "Triggers | None":
        if not source.startswith(_COMMENT):
            return None
        return cls(**json.loads(source.partition("\n")[0].removeprefix(_COMMENT)))
