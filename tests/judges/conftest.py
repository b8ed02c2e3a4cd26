from model_server import server  # noqa: F401
