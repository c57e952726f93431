"""The search box of every list of sessions or jobs."""

import re

from django.db.models import Q, QuerySet

from sessions.core.errors import Invalid
from sessions.lifecycle import managing
from sessions.models import Session

# Room for the longest label, with every character escaped.
MAX_SEARCH_LENGTH = 700
MAX_TERMS = 32

# A quote counts only around a whole term or a whole value, so that O'Brien needs no escape.
_TERM = re.compile(r"""([^\s="']+=)?(["'])((?:\\.|(?!\2)[^\\])*)\2(?!\S)|(\S+)""", re.DOTALL)
_ESCAPE = re.compile(r"""\\([\\"'])""")


def label_query(label: tuple[str, str]) -> str:
    """The search that finds just this label."""
    key, value = label
    if re.search(r"""[\s"']""", value):
        value = '"' + re.sub(r'[\\"]', r"\\\g<0>", value) + '"'
    return f"{key}={value}"


def _has_label(sessions: QuerySet[Session], term: str) -> Q:
    try:
        return Q(pk__in=managing.matching(sessions, states=[], labels=[term]).values("pk"))
    except Invalid:
        return Q(pk__in=[])


def _matches(sessions: QuerySet[Session], term: str) -> Q:
    if "=" in term:
        return _has_label(sessions, term) | Q(name__icontains=term)
    return Q(name__icontains=term) | Q(id__istartswith=term) | Q(owner__username__icontains=term)


def search_sessions(sessions: QuerySet[Session], query: str) -> QuerySet[Session]:
    """Each term is a label, as `key=value`, or else part of a name, an id or an owner."""
    query = query[:MAX_SEARCH_LENGTH]
    terms = [word or key + _ESCAPE.sub(r"\1", quoted) for key, _, quoted, word in _TERM.findall(query)]
    wanted = Q(*(_matches(sessions, term) for term in terms[:MAX_TERMS]))
    # A label that is typed as a page shows it, with no quotes.
    if "=" in query:
        wanted |= _has_label(sessions, query.strip())
    return sessions.filter(wanted)
