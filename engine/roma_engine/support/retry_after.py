"""Reads HTTP's Retry-After header."""

import re
import time
from email.utils import parsedate_to_datetime


def seconds_to_wait(header: str) -> float | None:
    """The wait that a number of seconds or a date asks for, or None if the header is neither."""
    if re.fullmatch(r"\d{1,9}(\.\d+)?", header):  # A longer number is no wait, but probably a Unix time.
        return float(header)
    try:
        moment = parsedate_to_datetime(header)
    except ValueError:
        return None
    return max(moment.timestamp() - time.time(), 0.0)
