# MOVED
from oloproof.messages.vendors import CUT_OFF, VENDOR_STREAMS, CompletionChunks, raise_reported_error, read_vendor_response
