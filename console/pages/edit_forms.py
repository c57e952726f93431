"""Forms that change something which others can change too.

A form carries the values that its page showed. Saving it is a three-way merge of those, the typed values and
the stored ones, inside the write transaction.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from django import forms
from django.core import signing
from django.core.exceptions import ObjectDoesNotExist
from django.db import models, transaction
from django.utils.html import format_html
from django.utils.safestring import SafeString

from console.pages.base import Form
from sessions.core import locks
from sessions.core.errors import Conflict, NotFound

Values = dict[str, Any]
Edited = TypeVar("Edited", bound=models.Model)
Result = TypeVar("Result")


def _same(one: Any, other: Any) -> bool:
    # Checkboxes come back in the order of the page.
    return set(one) == set(other) if isinstance(one, list) and isinstance(other, list) else one == other


def merge(shown: Any, typed: Any, stored: Any) -> tuple[Any, bool]:
    """`stored` with the change from `shown` to `typed`, and whether that overwrites another change."""
    if _same(typed, shown) or _same(typed, stored):
        return stored, False
    if _same(stored, shown):
        return typed, False
    if all(isinstance(each, list) for each in (shown, typed, stored)):
        kept = [item for item in stored if item in typed or item not in shown]
        return kept + [item for item in typed if item not in shown and item not in stored], False
    if all(isinstance(each, dict) for each in (shown, typed, stored)):
        merged = {key: merge(shown.get(key), typed.get(key), stored.get(key)) for key in stored | typed}
        values = {key: value for key, (value, _) in merged.items() if value is not None}
        return values, any(conflicts for _, conflicts in merged.values())
    return typed, True


class EditForm(Form, Generic[Edited]):
    """A subclass defines `stored`, and the view calls `save`."""

    def __init__(self, data: Any, instance: Edited, **options: Any) -> None:
        super().__init__(data, **options)
        self.instance = instance
        self._shown = self.stored()
        self.initial = self.field_values(self._shown)
        self._is_altered = False
        if data and "shown" in data:
            try:
                self._shown = signing.loads(data["shown"], salt=type(self).__name__)
            except signing.BadSignature:
                self._is_altered = True

    def stored(self) -> Values:
        """The instance's values, as `typed` would give them from a form that was left alone."""
        raise NotImplementedError

    def typed(self) -> Values:
        return self.cleaned_data

    def field_values(self, values: Values) -> Values:
        """The inverse of `typed`."""
        return values

    def reload(self) -> None:
        self.instance.refresh_from_db()

    def must_be_seen(self) -> tuple[str, ...]:
        """Values that make this save unsafe if they have changed, even though it leaves them alone."""
        return ()

    def describe(self, name: str, value: Any) -> str:
        """Someone else's change, to follow "Someone"."""
        field, label = self.fields[name], self[name].label
        if isinstance(value, bool):
            return f"turned “{label}” {'on' if value else 'off'}"
        if value in field.empty_values:
            return f"cleared “{label}”"
        if isinstance(field, forms.ChoiceField) and isinstance(value, str):
            value = dict[str, Any](field.widget.choices).get(value, value)
        text = ", ".join(value) if isinstance(value, list) else str(field.prepare_value(value))
        return f"set “{label}” to “{', '.join(text.splitlines())}”"

    def shown_input(self) -> SafeString:
        signed = signing.dumps(self._shown, salt=type(self).__name__, compress=True)
        return format_html('<input type="hidden" name="shown" value="{}">', signed)

    def clean(self) -> Values | None:
        if self._is_altered:
            raise forms.ValidationError("This page was out of date. Check every value, and save again.")
        return super().clean()

    def changes(self) -> Values:
        """What to write, given what is stored now. After a conflict, saving the form again overwrites."""
        try:
            self.reload()
        except ObjectDoesNotExist:
            raise NotFound("not_found", "Nothing was saved, because someone has deleted this.") from None
        stored, typed, shown = self.stored(), self.typed(), self._shown
        merged, conflicts = dict(stored), []
        for name in (name for name in stored if name in shown):
            merged[name], overwrites = merge(shown[name], typed.get(name, shown[name]), stored[name])
            if overwrites or (name in self.must_be_seen() and not _same(shown[name], stored[name])):
                conflicts.append(self.describe(name, stored[name]))
        if conflicts:
            self.data, self._shown = self.cleaned_data | self.field_values(merged), stored
            raise Conflict(
                "edit_conflict",
                f"Nothing was saved. Since you opened this page, someone {' and '.join(conflicts)}. "
                "Save again to use the values in the form.",
            )
        return {name: value for name, value in merged.items() if value != stored[name]}

    @transaction.atomic
    def save(self, write: Callable[[Values], Result], *needed: locks.Lock) -> Result:
        """`write` gets the changes. It runs in a transaction, and so must not call the node.

        `needed` are the locks that it takes first, so that nothing changes between the merge and the write.
        """
        locks.hold(*needed)
        return write(self.changes())
