"""The review page's server, which only this machine can reach, and only with the token."""

from __future__ import annotations

import secrets
import socket
import threading
from typing import Any

from werkzeug import Request, Response
from werkzeug.exceptions import BadRequest, Forbidden, HTTPException, NotFound
from werkzeug.serving import WSGIRequestHandler, make_server

from oloproof.labelling.samples import Typed
from oloproof.labelling.sitting import Sitting
from oloproof.model.codec import compact_json, digest
from oloproof.model.errors import DatasetError, OloproofError

_LOOPBACK = "127.0.0.1"
_PORTS = range(20_000, 30_000)
_LARGEST_REQUEST = 1_000_000  # bytes
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class _Unlogged(WSGIRequestHandler):
    def log(self, *_: Any) -> None:
        """Each request has the token in it, and is of no interest to the person labelling."""


def _listen(sitting: Sitting) -> socket.socket:
    """A person gets the same port each time in a project, if it is free.

    A browser keeps unsaved labels by port, so only then can it save them after a restart.
    """
    number = int(digest([str(sitting.project.store), sitting.by]), 16)
    try:
        return socket.create_server((_LOOPBACK, _PORTS[number % len(_PORTS)]))
    except OSError:
        return socket.create_server((_LOOPBACK, 0))


class ReviewServer:
    """Listens from the moment it is made, to this machine only, and only with the token."""

    def __init__(self, sitting: Sitting) -> None:
        self._sitting = sitting
        self._token = secrets.token_urlsafe(24)
        self._one_at_a_time = threading.Lock()
        # Werkzeug would exit the process if it could not bind a socket of its own.
        with _listen(sitting) as listener:
            port = listener.getsockname()[1]
            self._server = make_server(
                _LOOPBACK,
                port,
                Request.application(self._respond),
                threaded=True,
                request_handler=_Unlogged,
                fd=listener.fileno(),
            )
        self._hosts = f"{_LOOPBACK}:{port}", f"localhost:{port}"
        self.address = f"http://{_LOOPBACK}:{port}/?token={self._token}"

    def serve(self) -> None:
        """Answer until Ctrl-C, or until another thread calls `stop`."""
        self._server.serve_forever(poll_interval=0.05)

    def stop(self) -> None:
        self._server.shutdown()

    def _respond(self, request: Request) -> Response:
        try:
            self._admit(request)
            response = self._answer(request)
        except HTTPException as error:
            response = Response(error.description, error.code)
        except OloproofError as error:
            status = 400 if isinstance(error, DatasetError) else 500
            response = Response(self._sitting.sample.masker.text(str(error)), status)
        response.headers.update(_HEADERS)
        return response

    def _admit(self, request: Request) -> None:
        """Any web page that the person has open can send requests here, under any name for us."""
        host = request.headers.get("Host")
        own = f"http://{host}"
        if host not in self._hosts or request.headers.get("Origin", own) != own:
            raise Forbidden("This server answers only its own page.")
        token = request.args.get("token", "")
        if not secrets.compare_digest(token.encode(), self._token.encode()):
            raise Forbidden("Open the whole address that oloproof review printed last.")

    def _answer(self, request: Request) -> Response:
        sitting = self._sitting
        request.max_content_length = _LARGEST_REQUEST
        body = request.get_json() if request.method == "POST" else None
        with self._one_at_a_time:
            match request.method, request.path:
                case "GET", "/":
                    return Response(sitting.page(), mimetype="text/html")
                case "GET", "/question":
                    label_id = self._known(request.args.get("id"))
                    return _json(sitting.questions([label_id])[label_id])
                case "GET", "/ending":
                    return _json(sitting.ending())
                case "GET", "/progress":
                    pass
                case "POST", "/label":
                    sitting.save(self._typed(body))
                case "POST", "/more":
                    sitting.grow()
                case _:
                    raise NotFound
            return _json(sitting.state())

    def _known(self, label_id: object) -> str:
        if not isinstance(label_id, str) or label_id not in self._sitting.sample.drawn:
            raise NotFound("That conversation is not in this sample.")
        return label_id

    def _typed(self, body: object) -> Typed:
        match body:
            case {
                "id": label_id,
                "label": str() | None as label,
                "note": str() | None as note,
                "turn": int() | None as turn,
            } if turn is None or 0 < turn < _LARGEST_REQUEST:
                return Typed("the page", self._known(label_id), label, note, turn)
        raise BadRequest('A label has "id", "label", "note" and "turn".')


def _json(data: object) -> Response:
    return Response(compact_json(data), mimetype="application/json")
