# MOVED
from oloproof.messages.usage import cost_of, price_of, replies_in, tokens_in, total_tokens, with_listed_prices
