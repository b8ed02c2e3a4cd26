from workshop import shop  # noqa: F401
