"""Divides a layer's experts between the CPU and the link, so that both finish together."""

import math
from typing import NamedTuple

# With fewer tokens for each expert, many would be copied and not used.
MIN_TOKENS_AN_EXPERT = 4
# Shares are multiples of this, so that a little noise in the rates seldom changes one.
_STEP = 1 / 16
# A smaller part gains less than one busy expert in it can lose.
_LEAST_PART = 1 / 8
# The link goes on copying, and the CPU idles, while the tokens cross both ways and the GPU runs the
# rest of the layer. That takes about as long as this many copies of the tokens.
_IDLE_COPIES = 8


class Rates(NamedTuple):
    """Seconds for each byte of experts, while the link and the CPU are both at work."""

    copy: float
    # The CPU takes `read`, and `multiply` for each of the expert's tokens.
    read: float
    multiply: float
    # For each byte of tokens instead, which the CPU reads and writes however few its experts.
    token: float


def streamed_share(rates: Rates, nbytes: int, token_bytes: int, tokens_an_expert: float) -> float:
    """The part of a layer's `nbytes` of experts that the GPU should run."""
    on_cpu = nbytes * (rates.read + rates.multiply * tokens_an_expert)
    idle = token_bytes * (_IDLE_COPIES * rates.copy + rates.token)
    share = (on_cpu + idle) / (on_cpu + nbytes * rates.copy)
    if not _LEAST_PART <= share <= 1 - _LEAST_PART:
        return float(share > _LEAST_PART)
    # The link keeps its pace whatever the routing, so it gets what is in doubt.
    return math.ceil(share / _STEP) * _STEP
