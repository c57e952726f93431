"""Reading E2B's JSON."""

from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel

from console.api.parsing import refuse_unstorable
from sessions.core.errors import Invalid

Parsed = TypeVar("Parsed", bound="Schema")


class Schema(BaseModel):
    """An unknown option is refused unless it is empty, since ignoring it could drop a restriction."""

    model_config = ConfigDict(
        alias_generator=to_camel, populate_by_name=True, extra="allow", allow_inf_nan=False
    )

    def refuse_unknown(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if value:
                raise unsupported(f"the option {name[:100]}")
        for _, value in self:
            if isinstance(value, Schema):
                value.refuse_unknown()


def unsupported(what: str) -> Invalid:
    return Invalid(
        "", f"Stockade does not support {what}. Its docs/e2b.md says what to use.", code="unsupported"
    )


def parse(schema: type[Parsed], data: bytes) -> Parsed:
    try:
        parsed = schema.model_validate_json(data or b"{}")
    except ValidationError as failure:
        error: Any = failure.errors()[0]
        raise Invalid(".".join(map(str, error["loc"])) or "body", f"{error['msg']}.") from None
    parsed.refuse_unknown()
    refuse_unstorable(parsed.model_dump(), "")
    return parsed
