from commands import cli  # noqa: F401
from model_server import server  # noqa: F401
