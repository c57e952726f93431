"""The form in each row of the list of members."""

from django import forms

from console.pages.edit_forms import EditForm, Values
from sessions.models import Member, Role


class RoleForm(EditForm[Member]):
    role = forms.ChoiceField(choices=Role.choices)

    def stored(self) -> Values:
        return {"role": self.instance.role}
