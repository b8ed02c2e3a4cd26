from commands import cli  # noqa: F401
from workshop import shop  # noqa: F401
