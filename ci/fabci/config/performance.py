"""The part of the settings that says when a measurement has become worse."""

from typing import Annotated

from msgspec import Meta, Struct


class Performance(Struct, frozen=True):
    tolerance: Annotated[float, Meta(ge=0, le=100)] = 0.05
    """A change that is smaller than this share of the baseline is no change."""
    confidence: Annotated[float, Meta(ge=0.5, le=0.9999)] = 0.95
    """For all the measurements of one comparison together."""
