"""The API reference, rendered on the server from the OpenAPI schema."""

import json
import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from django.conf import settings
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils.html import escape
from django.utils.safestring import SafeString, mark_safe
from django.views.decorators.http import require_safe

from console.api.root import api

Json = dict[str, Any]

MAX_NESTING = 3
_BOUNDS = {
    "minimum": "at least {}",
    "exclusiveMinimum": "over {}",
    "maximum": "at most {}",
    "maxLength": "at most {} characters",
    "maxItems": "at most {} items",
    "maxProperties": "at most {} entries",
}


@dataclass(frozen=True)
class Field:
    name: str
    type: str
    required: bool
    description: SafeString


def _inline_markdown(text: str) -> SafeString:
    with_code = re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text))
    return mark_safe(re.sub(r"\*\*([^*<]+)\*\*", r"<strong>\1</strong>", with_code))


class Reference:
    def __init__(self, schema: Json) -> None:
        self._schema = schema

    def _resolve(self, shape: Json) -> Json:
        """Resolve a $ref, and unwrap a nullable type."""
        options = [option for option in shape.get("anyOf", []) if option.get("type") != "null"]
        if len(options) == 1:
            rest = {key: value for key, value in shape.items() if key != "anyOf"}
            return self._resolve(options[0]) | rest | {"nullable": True}
        if "$ref" in shape:
            return self._schema["components"]["schemas"][shape["$ref"].rpartition("/")[2]] | shape
        return shape

    def _type(self, shape: Json) -> str:
        shape = self._resolve(shape)
        if "enum" in shape:
            name = " | ".join(map(str, shape["enum"]))
        elif "anyOf" in shape:
            name = " | ".join(map(self._type, shape["anyOf"]))
        elif shape.get("type") == "array":
            name = f"list of {self._type(shape.get('items', {}))}"
        else:
            name = shape.get("format") or shape.get("type", "any")
        return f"{name} | null" if shape.get("nullable") else name

    def _field(self, name: str, shape: Json, required: bool) -> Field:
        resolved = self._resolve(shape)
        notes = [text.format(resolved[bound]) for bound, text in _BOUNDS.items() if bound in resolved]
        if resolved.get("default") not in (None, "", [], {}):
            notes.append(f"default `{json.dumps(resolved['default'])}`")
        limits = ", ".join(notes)
        text = f"{resolved.get('description', '')} {limits and f'{limits[0].upper()}{limits[1:]}.'}"
        return Field(name, self._type(shape), required, _inline_markdown(text.strip()))

    def fields(self, shape: Json, prefix: str = "") -> list[Field]:
        shape = self._resolve(shape)
        if shape.get("type") == "array":
            return self.fields(shape.get("items", {}), f"{prefix.removesuffix('.')}[].")
        found = []
        for name, inner in shape.get("properties", {}).items():
            found.append(self._field(prefix + name, inner, name in shape.get("required", ())))
            if prefix.count(".") < MAX_NESTING:
                found += self.fields(inner, f"{prefix}{name}.")
        return found

    def _content(self, title: str, holder: Json) -> list[Json]:
        contents = holder.get("content") or {"": {}}
        return [
            {"title": title, "media_type": media_type, "fields": self.fields(content.get("schema", {}))}
            for media_type, content in contents.items()
        ]

    def _operation(self, path: str, method: str, operation: Json) -> Json:
        parts = []
        for place, title in (("query", "Query"), ("header", "Headers")):
            fields = [
                self._field(one["name"], one["schema"] | one, one.get("required", False))
                for one in operation.get("parameters", [])
                if one["in"] == place
            ]
            if fields:
                parts.append({"title": title, "fields": fields, "is_input": True})
        if "requestBody" in operation:
            parts += [part | {"is_input": True} for part in self._content("Body", operation["requestBody"])]
        for status, reply in operation["responses"].items():
            if status.startswith("2"):
                parts += self._content(f"Reply {status}", reply)
        return {
            "id": operation["operationId"],
            "method": method.upper(),
            "path": path.removeprefix("/api/v1"),
            "summary": operation["summary"].capitalize(),
            "description": _inline_markdown(operation.get("description", "")),
            "parts": parts,
        }

    def groups(self) -> dict[str, list[Json]]:
        groups: dict[str, list[Json]] = {}
        for path, operations in self._schema["paths"].items():
            for method, operation in operations.items():
                tag = operation.get("tags", ["Other"])[0].capitalize()
                groups.setdefault(tag, []).append(self._operation(path, method, operation))
        return groups


@cache
def _contents() -> Json:
    reference = Reference(api.get_openapi_schema())
    return {"groups": reference.groups(), "problem": reference.fields({"$ref": "Problem"})}


@require_safe
def api_reference(request: HttpRequest) -> HttpResponse:
    return render(request, "reference.html", _contents() | {"public_url": settings.PUBLIC_URL})
