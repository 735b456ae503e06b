"""An S3 server on loopback, through which a test can watch requests and make them fail."""

import json
import logging
import threading
from itertools import count

import fsspec

_REFUSAL = b"<Error><Code>AccessDenied</Code><Message>The test refused it</Message></Error>"


def connect(options):
    """In each process that is to reach the server."""
    fsspec.config.conf["s3"] = options


class Server:
    """`on_request(method, path)` may give "refuse", or "lose" to carry it out and then refuse."""

    def __init__(self):
        # Here, so that ranks need not import them.
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._s3, self._buckets = create_backend_app("s3"), count()
        self._http = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.on_request = None
        self.options = {
            "endpoint_url": f"http://127.0.0.1:{self._http.server_port}",
            "key": "test",
            "secret": "test",
            "default_block_size": 5 << 20,  # the least part of an upload
        }
        self.env = {"FSSPEC_S3": json.dumps(self.options)}

    def _answer(self, request, respond):
        path = f"{request['PATH_INFO']}?{request['QUERY_STRING']}".rstrip("?")
        verdict = self.on_request and self.on_request(request["REQUEST_METHOD"], path)
        if not verdict:
            return self._s3(request, respond)
        if verdict == "lose":
            list(self._s3(request, lambda *_: None))
        else:
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        respond("403 Forbidden", [("Content-Length", str(len(_REFUSAL)))])
        return [] if request["REQUEST_METHOD"] == "HEAD" else [_REFUSAL]

    def reset(self):
        self.bucket = f"bucket-{next(self._buckets)}"
        self.url = f"s3://{self.bucket}"
        self.files.mkdir(self.bucket)

    def objects(self):
        self.files.invalidate_cache()
        return sorted(key.partition("/")[2] for key in self.files.find(self.bucket))

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, daemon=True).start()
        connect(self.options)
        self.files = fsspec.filesystem("s3")
        return self

    def __exit__(self, *exception):
        self._http.shutdown()
