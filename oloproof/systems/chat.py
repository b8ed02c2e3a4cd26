# MOVED
from oloproof.integrations.chat import Chat
