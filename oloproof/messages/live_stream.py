# MOVED
from oloproof.messages.streams import StreamReader
