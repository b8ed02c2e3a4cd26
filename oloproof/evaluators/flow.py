# MOVED
from oloproof.evaluators import ConversationCompleted
