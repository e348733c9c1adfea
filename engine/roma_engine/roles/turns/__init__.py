"""The parts of a conversation's turns: the room for them, the tools on offer, their calls, and their messages."""
