"""A stored prompt taken apart, so that a reader who has had a part need not be sent it again."""

import re
from dataclasses import dataclass
from hashlib import sha256

from pydantic import BaseModel

from roma_engine.roles.references import NOTICE
from roma_engine.roles.sections import SEPARATOR

SEND_WHOLE = "SEND WHOLE"  # The reply of a reader who lacks what a prompt points to.
SHORTEST_POINTED_TO = 200  # Characters. A pointer to anything shorter would save little.
CUT_SLACK = 300  # A text that was cut this little later than last time is not worth sending again.
INSTRUCTIONS = "instructions"
TOOLS = "tools"
REST = "rest"

# A section's body cannot hold its own closing tag. The task alone has no line ends inside its tags.
_SECTION = re.compile(
    r'\n\n(?:<task>.*?</task>|(?P<opening><(?P<tag>[a-z_]+)(?: of="[^\n]*")?>)\n(?P<body>.*?)\n</(?P=tag)>)', re.DOTALL
)
_TOOLS_START = f"{SEPARATOR}To use a tool, "
_GUIDANCE = re.compile(r'\n\n<feedback of="guidance \d+ [^\n]*">\n.*?\n</feedback>', re.DOTALL)
_DIGEST_LENGTH = 12  # As in the name of the file that holds a cut text.


@dataclass(frozen=True)
class Part:
    kind: str
    """A section's tag, or else INSTRUCTIONS, TOOLS or REST."""
    text: str
    opening: str = ""
    body: str = ""

    @property
    def key(self) -> str:
        """The same for a text and for any cut of it."""
        if notice := NOTICE.search(self.body):
            return notice["digest"]
        return digest(self.body or self.text)

    @property
    def length(self) -> int:
        return len(self.body or self.text)

    def pointing_to(self, request_id: str) -> str:
        if not self.opening:
            return f"[The {self.kind} are as in request {request_id}.]"
        return f"{self.opening}\n[As in request {request_id}.]\n</{self.kind}>"


class Had(BaseModel):
    """A part that a reader has been sent."""

    where: str
    length: int

    def covers(self, part: Part) -> bool:
        slack = CUT_SLACK if NOTICE.search(part.body) else 0
        return part.length <= self.length + slack


def digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:_DIGEST_LENGTH]


def split(prompt: str) -> list[Part]:
    """Joined by blank lines, the parts give the prompt back.

    Sections count only while they follow one another, so nothing inside an item or a tool's output is taken for one.
    """
    match = _SECTION.search(prompt)
    if not match:
        return [Part(REST, prompt)]
    instructions, start_of_tools, tools = prompt[: match.start()].partition(_TOOLS_START)
    parts = [Part(INSTRUCTIONS, instructions)]
    if tools:
        parts.append(Part(TOOLS, start_of_tools.removeprefix(SEPARATOR) + tools))
    end = 0
    while match:
        text = match[0].removeprefix(SEPARATOR)
        parts.append(Part(match["tag"] or "task", text, match["opening"] or "", match["body"] or ""))
        end = match.end()
        match = _SECTION.match(prompt, end)
    if prompt.startswith(SEPARATOR, end):
        parts.append(Part(REST, prompt[end + len(SEPARATOR) :]))
    elif end < len(prompt):
        parts[-1] = Part(REST, parts[-1].text + prompt[end:])
    return parts


def goal_of(prompt: str) -> str:
    return prompt.partition("<task>")[2].partition("</task>")[0]


def set_guidance_apart(prompt: str) -> tuple[str, str]:
    """The prompt without the sections that `steer` put in it, and those sections."""
    return _GUIDANCE.sub("", prompt), "".join(_GUIDANCE.findall(prompt))


def asks_for_whole(reply: str) -> bool:
    return reply.strip(" \n\"'`.").upper() == SEND_WHOLE
