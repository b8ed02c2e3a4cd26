"""Keep API keys and personal data out of what we store, print and write.

Text is masked where it leaves, and nowhere in between:

- On its way into the store or a cache, keys are masked: `Masker().record`, or `mask_keys`.
- On its way to people, so is what `redact:` names: `Masker(patterns)`, or `redacted` for a result.

Code in between may quote, cut and escape text freely, since pieces are recognised too.
"""

from oloproof.privacy.keys import holds_key, keep_secret, mask_keys
from oloproof.privacy.masking import (
    PLACEHOLDER,
    Masker,
    redacted,
    redacted_run,
    with_patterns,
    without_keys,
)

__all__ = [
    "PLACEHOLDER",
    "Masker",
    "holds_key",
    "keep_secret",
    "mask_keys",
    "redacted",
    "redacted_run",
    "with_patterns",
    "without_keys",
]
