"""An S3 server on loopback that keeps its objects while it is down. As a program, it is down while a file exists."""

import io
import logging
import sys
import threading
import time
from pathlib import Path

from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server
from werkzeug.wsgi import get_input_stream


class S3Server:
    def __init__(self, port=0):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.port, self._moto, self._lock = port, DomainDispatcherApplication(create_backend_app), threading.Lock()
        # Given a request's method and target: None, "refuse", or "lose" to execute it and then report a failure.
        self.select_failure_mode = lambda method, target: None
        self.start()

    def start(self):
        self._server = make_server("127.0.0.1", self.port, self._handle_request, threaded=True)
        self.port = self._server.port
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def _handle_request(self, request, start_response):
        request["wsgi.input"] = io.BytesIO(get_input_stream(request).read())
        failure_mode = self.select_failure_mode(request["REQUEST_METHOD"], request["RAW_URI"])
        if failure_mode != "refuse":
            with self._lock:  # S3's requests are atomic, and moto's are not.
                response = list(self._moto(request, (lambda *_: None) if failure_mode else start_response))
            if not failure_mode:
                return response
        start_response("503 Service Unavailable", [("Content-Length", "0")])
        return []


if __name__ == "__main__":
    server, outage_path = S3Server(int(sys.argv[1])), Path(sys.argv[2])
    while True:
        for is_down, change_state in ((True, server.stop), (False, server.start)):
            while outage_path.exists() != is_down:
                time.sleep(0.05)
            change_state()
