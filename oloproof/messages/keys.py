# MOVED
from oloproof.messages.fields import as_list, fields_of, spelling, take, take_id
from oloproof.messages.unread import ARGUMENT_NAMES, check_rest, holds_call, is_bookkeeping, labels_in
