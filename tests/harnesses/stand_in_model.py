"""A model server for Claude Code and Codex. It asks for one shell command, then repeats what that printed."""

import json
import re

from tests.servers import Handler, Server

# Only a shell can turn this into a line that OUTCOME matches.
COMMAND = "echo ran-$((6 * 7))-$ANTHROPIC_API_KEY-$OPENAI_API_KEY | tee -a /workspace/ran"
OUTCOME = re.compile(r"ran-42-\w*-\w*")


class Model(Handler):
    def route_v1(self):
        body = self.body().decode()
        key = self.headers["X-Api-Key"] or (self.headers["Authorization"] or "").removeprefix("Bearer ")
        self.server.keys.add(key)
        answer = {"/v1/messages": _message, "/v1/responses": _response}.get(self.path.partition("?")[0])
        if key != self.server.key or not answer:
            return self.reply(404 if key == self.server.key else 401)
        outcome = OUTCOME.search(body)
        events = answer(json.loads(body), outcome and f"It printed {outcome[0]}")
        stream = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
        return self.reply(200, stream.encode(), Content_Type="text/event-stream")


def _message(request, text):
    if text or not request.get("tools"):
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": text or "A title"}
    else:
        block = {"type": "tool_use", "id": "toolu_1", "name": "Bash", "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps({"command": COMMAND})}
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": request["model"]}
    stop = {"stop_reason": "end_turn" if block["type"] == "text" else "tool_use"}
    return [
        {"type": "message_start", "message": message | {"content": [], "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": usage},
        {"type": "message_stop"},
    ]


def _response(request, text):
    # Codex refuses the call where it has only asked for a title.
    if any(item.get("type") == "function_call_output" for item in request["input"]):
        content = [{"type": "output_text", "text": text or "A title"}]
        item = {"type": "message", "role": "assistant", "content": content}
    else:
        arguments = json.dumps({"cmd": COMMAND})
        item = {"type": "function_call", "call_id": "call_1", "name": "exec_command", "arguments": arguments}
    return [
        {"type": "response.created", "response": {"id": "resp_1"}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": "resp_1"}},
    ]


def model_server(name, key, **options):
    return Server(Model, name, key=key, keys=set(), **options)
