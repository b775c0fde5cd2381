"""What kind of response a text is, and how far apart two such kinds are."""

import re
from dataclasses import dataclass

from . import cues
from .text import Text

# A response declares its frame as it opens. A cue this many characters in counts half.
_HALF_LIFE = 150
_CHARACTERS_PER_SYLLABLE = 3


@dataclass(frozen=True)
class Frame:
    """Evidence, from 0 to 1, for each way in which a text is more than plain continuation."""

    commentary: float
    conversation: float
    clarification: float
    refusal: float
    listing: float
    code: float

    @property
    def reply(self) -> float:
        """Evidence that the text answers a user, in any of the four ways."""
        return max(self.commentary, self.conversation, self.clarification, self.refusal)


def frame(text: Text) -> Frame:
    """Find the frame of a text from its cues, giving most weight to the earliest."""
    prose = cues.SPEECH.sub("_", text.prose.strip().lower())
    half_life = _HALF_LIFE / (_CHARACTERS_PER_SYLLABLE if text.syllabic else 1)

    def evidence(cue: re.Pattern[str]) -> float:
        found = cue.search(prose)
        return 1 / (1 + (found.start() / half_life) ** 2) if found else 0.0

    return Frame(
        commentary=evidence(cues.COMMENTARY),
        conversation=evidence(cues.CONVERSATION),
        clarification=evidence(cues.CLARIFICATION),
        refusal=evidence(cues.REFUSAL),
        listing=evidence(cues.LIST_ITEM),
        code=text.code,
    )


def distance(a: Frame, b: Frame) -> float:
    """How different two frames are, from 0 to 1.

    Moving between continuing, replying, refusing and writing code counts in full. Moving from one
    kind of reply to another, or into a list, counts for less.
    """
    major = max(abs(a.reply - b.reply), abs(a.refusal - b.refusal), abs(a.code - b.code))
    minor = (
        0.5 * abs(a.commentary - b.commentary)
        + 0.4 * abs(a.clarification - b.clarification)
        + 0.4 * abs(a.listing - b.listing)
    )
    return min(1.0, max(major, minor))
