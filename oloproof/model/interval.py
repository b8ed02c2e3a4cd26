"""The two ends of a confidence interval."""

import attrs


@attrs.frozen
class Interval:
    lower: float
    upper: float
