"""A TensorBoard server that listens on loopback."""

import io
import json
import logging
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any
from wsgiref.types import WSGIApplication

from tensorboard import program
from tensorboard.plugins.core.core_plugin import CorePluginLoader
from tensorboard.plugins.hparams.hparams_plugin import HParamsPlugin
from tensorboard.plugins.image.images_plugin import ImagesPlugin
from tensorboard.plugins.metrics.metrics_plugin import MetricsPlugin
from tensorboard.plugins.scalar.scalars_plugin import ScalarsPlugin
from tensorboard.plugins.text.text_plugin import TextPlugin
from werkzeug import Request, Response
from werkzeug.utils import redirect

from lottery.errors import InputError
from search.reporting.tensorboard.hparams import POINTS_DIRECTORY, add_default_order

_STYLE = b"<style>body { --lumo-font-size-m: 12px; --lumo-font-size-s: 11px }</style>"
"""HParams' columns are 10 em wide, so at 16 px a laptop shows none of the metrics."""


def start_server(log_directory: Path, title: str, port: int | None) -> str:
    """Serve the logs from a thread and return the URL. The default `port` is the first free one."""
    logging.getLogger("tensorboard").setLevel(logging.ERROR)
    plugins = [CorePluginLoader(), MetricsPlugin, HParamsPlugin, ImagesPlugin, ScalarsPlugin]
    board = program.TensorBoard([*plugins, TextPlugin], server_class=_create_server)
    logdir = str(log_directory.absolute())
    board.configure(logdir=logdir, host="127.0.0.1", port=port, window_title=title)
    try:
        with redirect_stderr(io.StringIO()):
            return str(board.launch())
    except program.TensorBoardServerException as error:
        raise InputError(f"{error.msg}. Give another --port, or leave it out.") from error


def _create_server(app: WSGIApplication, flags: Any) -> Any:
    @Request.application
    def handle_request(request: Request) -> WSGIApplication:
        if request.path == "/" and not request.args:
            # The default smoothing of 0.6 would plot wrong values for a chain's few rounds.
            return redirect("?smoothing=0")
        if request.path == "/":
            page = Response.from_app(app, request.environ | {"HTTP_ACCEPT_ENCODING": ""}, True)
            page.set_data(page.data + _STYLE)
            return page
        if request.path.endswith("/data/runs"):
            # Each HParams row is a run. With over 500 runs TensorBoard selects none, so that
            # every chart is empty and no plot appears. HParams does not read this list.
            response = Response.from_app(app, request.environ | {"HTTP_ACCEPT_ENCODING": ""}, True)
            run_names = json.loads(response.data)
            listed = [name for name in run_names if not name.startswith(f"{POINTS_DIRECTORY}/")]
            return Response(json.dumps(listed), mimetype="application/json")
        if request.path.endswith("/hparams/session_groups") and request.method == "POST":
            add_default_order(query := request.get_json(force=True))
            body = json.dumps(query).encode()
            replaced = {"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))}
            return Response.from_app(app, request.environ | replaced, True)
        return app

    return program.create_port_scanning_werkzeug_server(handle_request, flags)
