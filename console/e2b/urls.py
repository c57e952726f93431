"""At the root, since the SDK drops a prefix from some of its addresses."""

from django.urls import URLPattern, path, re_path

from console.e2b import builds, filesystem, interpreter, processes, sandboxes, templates, transfers
from console.e2b.callers import by_method
from console.e2b.connect import client_stream, server_stream, unary
from console.e2b.schemas import Schema

_PROCESS = {
    "Start": server_stream(processes.Start, processes.start, processes.KEEPALIVE),
    "Connect": server_stream(processes.ProcessRequest, processes.connect, processes.KEEPALIVE),
    "List": unary(Schema, processes.list_all),
    "SendInput": unary(processes.Input, processes.send_input),
    "StreamInput": client_stream(processes.StreamInput, processes.stream_input),
    "CloseStdin": unary(processes.ProcessRequest, processes.close_stdin),
    "SendSignal": unary(processes.Signal, processes.send_signal),
    "Update": unary(processes.Update, processes.update),
}
_FILESYSTEM = {
    "Stat": unary(filesystem.PathRequest, filesystem.describe),
    "MakeDir": unary(filesystem.PathRequest, filesystem.make_directory),
    "ListDir": unary(filesystem.ListRequest, filesystem.list_directory),
    "Move": unary(filesystem.Move, filesystem.move),
    "Remove": unary(filesystem.PathRequest, filesystem.remove),
    "CreateWatcher": unary(filesystem.Watch, filesystem.create_watcher),
    "GetWatcherEvents": unary(filesystem.Watcher, filesystem.watcher_events),
    "RemoveWatcher": unary(filesystem.Watcher, filesystem.remove_watcher),
    "WatchDir": server_stream(filesystem.Watch, filesystem.watch_directory, filesystem.KEEPALIVE),
}


def _unsupported(pattern: str, what: str) -> URLPattern:
    refuse = by_method(**dict.fromkeys(("GET", "POST", "PUT", "PATCH", "DELETE"), sandboxes.refuse))
    return re_path(pattern, refuse, {"what": what})


urlpatterns = [
    path("sandboxes", by_method(POST=sandboxes.create)),
    path("v2/sandboxes", by_method(POST=sandboxes.create, GET=sandboxes.search)),
    path("sandboxes/<session_id>", by_method(GET=sandboxes.show, DELETE=sandboxes.kill)),
    path("sandboxes/<session_id>/connect", by_method(POST=sandboxes.connect)),
    path("v2/sandboxes/<session_id>/connect", by_method(POST=sandboxes.connect)),
    path("sandboxes/<session_id>/pause", by_method(POST=sandboxes.pause)),
    path("sandboxes/<session_id>/timeout", by_method(POST=sandboxes.set_timeout)),
    path("sandboxes/<session_id>/paused-retention", by_method(PUT=sandboxes.set_retention)),
    path("sandboxes/<session_id>/network", by_method(PUT=sandboxes.set_network)),
    path("sandboxes/<session_id>/metrics", by_method(GET=sandboxes.metrics)),
    path("sandboxes/<session_id>/fork", by_method(POST=sandboxes.fork)),
    path("sandboxes/<session_id>/snapshots", by_method(POST=templates.create_snapshot)),
    path("snapshots", by_method(GET=templates.list_snapshots)),
    _unsupported(r"^templates/(?:tags$|[^/]+/tags(?:/|$))", "tags of templates"),
    path("templates/aliases/<name>", by_method(GET=templates.exists)),
    path("templates/<name>", by_method(DELETE=templates.delete)),
    path("templates/<name>/files/<files_hash>", by_method(GET=builds.upload_link, PUT=builds.upload)),
    path("templates/<name>/builds/<build_id>/status", by_method(GET=builds.status)),
    path("v2/templates", by_method(GET=templates.list_templates)),
    path("v2/templates/<name>", by_method(GET=templates.show)),
    path("v2/templates/<name>/builds/<build_id>", by_method(POST=builds.start_build)),
    path("v3/templates", by_method(POST=builds.request_build)),
    path("health", by_method(GET=transfers.health)),
    path("files", transfers.transfer),
    path("execute", by_method(POST=interpreter.execute)),
    path("contexts", by_method(GET=interpreter.list_contexts, POST=interpreter.create_context)),
    path("contexts/<name>", by_method(DELETE=interpreter.remove_context)),
    path("contexts/<name>/restart", by_method(POST=interpreter.restart_context)),
    *(path(f"process.Process/{name}", view) for name, view in _PROCESS.items()),
    *(path(f"filesystem.Filesystem/{name}", view) for name, view in _FILESYSTEM.items()),
    _unsupported(r"^(?:v\d/)?templates(?:/|$)", "listing a template's builds, or this call about templates"),
    _unsupported(r"^(?:volumes|secrets)(?:/|$)", "E2B's volumes or secrets"),
]
