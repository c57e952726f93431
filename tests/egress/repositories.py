"""Servers of files and of git repositories, which answer only to the real secret."""

import base64
import os
import posixpath
import subprocess
from email.parser import BytesParser
from urllib.parse import urlsplit

from tests.servers import Handler, Server


def basic(username, password):
    return "Basic " + base64.b64encode(f"{username}:{password}".encode()).decode()


class Guarded(Handler):
    """Serves a request whose Authorization is among the server's `accepted`. None stands for no header."""

    def fall_back(self):
        body = self.body()
        if self.headers["Authorization"] in self.server.accepted:
            self.serve(urlsplit(self.path), body)
        else:
            self.reply(401, WWW_Authenticate='Basic realm="tests"')


class Files(Guarded):
    def serve(self, url, body):
        # apt asks for /debian/./Packages.
        path = posixpath.normpath(url.path) + "/" * (url.path.endswith("/") and url.path != "/")
        if path not in self.server.files:
            return self.reply(404)
        kind = "text/html" if path.endswith("/") else "application/octet-stream"
        return self.reply(200, self.server.files[path], Content_Type=kind)


class Git(Guarded):
    def serve(self, url, body):
        env = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(self.server.root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers["Git-Protocol"] or "",
            "REMOTE_USER": "someone",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": url.path,
            "QUERY_STRING": url.query,
            "CONTENT_TYPE": self.headers["Content-Type"] or "",
            "HTTP_CONTENT_ENCODING": self.headers["Content-Encoding"] or "",
        }
        printed = subprocess.run(["git", "http-backend"], input=body, env=env, capture_output=True).stdout
        head, _, content = printed.partition(b"\r\n\r\n")
        fields = dict(BytesParser().parsebytes(head))
        self.reply(int(fields.pop("Status", "200")[:3]), content, **fields)


def file_server(name, accepted, files=(), **options):
    return Server(Files, name, accepted=accepted, files=dict(files), **options)
