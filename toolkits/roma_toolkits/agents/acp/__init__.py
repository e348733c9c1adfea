"""The client's side of the protocol. Only these modules need the extra `agents`."""
