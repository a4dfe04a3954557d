"""A titled piece of an answer, and its layout in a terminal."""

import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass

TITLE_WIDTH = 10
MIN_WIDTH, MAX_WIDTH = 40, 110
# In a user's name or message these would move the cursor or recolour the terminal.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x9f]")


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    code: bool = False
    lead: str = ""  # says where code goes


def laid_out(sections: Iterable[Section], width: int = MAX_WIDTH) -> str:
    """Titles on the left and wrapped text beside them. Code stands alone and unindented, ready to paste."""
    lines = []
    for section in sections:
        text = CONTROL_CHARACTERS.sub("?", section.text)
        if section.code:
            lines += [f"{section.title.ljust(TITLE_WIDTH)}{section.lead}".rstrip(), "", text, ""]
            continue
        room = max(min(width, MAX_WIDTH), MIN_WIDTH) - TITLE_WIDTH
        wrapped = textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False)
        lines.append(f"{section.title} ".ljust(TITLE_WIDTH) + f"\n{' ' * TITLE_WIDTH}".join(wrapped))
    return "\n".join(lines)
