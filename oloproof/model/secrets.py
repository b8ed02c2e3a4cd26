# MOVED
from oloproof.privacy import keep_secret, mask_keys
