"""Collects a document's pages and findings, and scans its text.

A finding names a place and never quotes the content, which only reviewers may see.
"""

import time
from collections import Counter, defaultdict
from itertools import groupby

import msgspec

from sessions.formats.documents import messages
from sessions.formats.documents.messages import Block, FindingKind, Section, Span, Summary, Text
from sessions.formats.inspection.secrets import TooManyCandidates, find_secrets
from sessions.formats.inspection.text import HIDDEN

# A page ends when it has this much.
FULL_PAGE_ITEMS, FULL_PAGE_CHARACTERS = 10_000, 100_000
PLACES_NAMED = 4
MIN_POINTS = 3
# Of 255. Excel's light grey on white differs by 38.
MIN_CONTRAST = 24

Colour = tuple[int, ...]
WHITE, BLACK = (255, 255, 255), (0, 0, 0)


class LimitReached(Exception):
    pass


def blends_in(colour: Colour, background: Colour) -> bool:
    return max(abs(one - other) for one, other in zip(colour, background, strict=True)) < MIN_CONTRAST


def joined(spans: list[Span]) -> Text:
    runs = groupby((span for span in spans if span.text), lambda span: span.mark)
    merged = [Span("".join(span.text for span in run), mark) for mark, run in runs]
    return merged if any(span.mark for span in merged) else messages.plain(merged)


class Report:
    def __init__(self) -> None:
        self.pages: list[bytes] = []
        self.stopped = ""
        self._bytes = 0
        self._sections: list[Section] = []
        self._blocks: list[Block] = []
        self._items = self._characters = 0
        self._places: defaultdict[tuple[FindingKind, str], dict[str, None]] = defaultdict(dict)
        self._more: Counter[tuple[FindingKind, str]] = Counter()
        self._last: dict[tuple[FindingKind, str], str] = {}

    @property
    def place(self) -> str:
        return f"preview page {len(self.pages) + 1}"

    def find(self, kind: FindingKind, what: str, place: str = "") -> None:
        key = (kind, what)
        places = self._places[key]
        if len(places) < PLACES_NAMED:
            places[place[:100]] = None
        elif place[:100] not in places and place != self._last.get(key):
            self._more[key] += 1
            self._last[key] = place

    def scan(self, text: str, place: str, *, only_new: bool = False) -> None:
        """`only_new` is for a part's source, which repeats what its pages show."""
        try:
            for _, kind in find_secrets(text):
                what = f"What looks like {kind}"
                if not only_new or ("secret", what) not in self._places:
                    self.find("secret", what, place)
        except TooManyCandidates:
            self.find("unscanned", "Too many values that look like secrets to check them all", place)

    def check_time(self) -> None:
        if time.process_time() > messages.READING_CPU_SECONDS:
            raise LimitReached("it takes too long to read")

    def start_section(self, title: str, *, hidden: bool = False) -> None:
        self.end_page()
        self.check_time()
        if len(self._sections) < messages.MAX_SECTIONS and len(self.pages) < messages.MAX_PAGES:
            self._sections.append(Section(title[:100], len(self.pages) + 1, hidden))
        self.add(messages.Heading([Span(title, "hidden")] if hidden else title))

    def add(self, block: Block) -> None:
        lines = messages.lines_of(block)
        items = 1 + sum(map(messages.count_items, lines))
        if self._items + items > messages.MAX_PAGE_ITEMS:
            self.end_page()
        self._blocks.append(block)
        self._items += items
        self._characters += sum(len(messages.plain(text)) for line in lines for text in line)
        if self._items >= FULL_PAGE_ITEMS or self._characters >= FULL_PAGE_CHARACTERS:
            self.end_page()

    def end_page(self) -> None:
        if not self._blocks:
            return
        self._scan_page()
        page = msgspec.json.encode(self._blocks) + b"\n"
        self._bytes += len(page)
        if len(page) > messages.MAX_PAGE_BYTES or self._items > messages.MAX_PAGE_ITEMS:
            raise LimitReached("a paragraph or a row is too long")
        if len(self.pages) == messages.MAX_PAGES or (
            self._bytes > messages.MAX_ANSWER_BYTES - messages.MAX_SUMMARY_BYTES
        ):
            raise LimitReached("it has too much text")
        self.pages.append(page)
        self._blocks, self._items, self._characters = [], 0, 0

    def _scan_page(self) -> None:
        lines = [line for block in self._blocks for line in messages.lines_of(block)]
        # A label in one cell names the value in the next.
        text = "\n".join(": ".join(filter(None, map(messages.plain, line))) for line in lines)
        # A mark can split a key in two, or join it to the word before.
        spans = [span.text for line in lines for cell in line if isinstance(cell, list) for span in cell]
        self.scan("\n".join([text, *spans]), self.place)
        if HIDDEN.search(text):
            self.find("hidden_characters", "Control or invisible characters", self.place)

    def summary(self) -> Summary:
        findings = []
        for (kind, what), places in self._places.items():
            named = ", ".join(filter(None, places))
            more = f" and {count:,} more" if (count := self._more[kind, what]) else ""
            findings.append((kind, f"{what}: {named}{more}." if named else f"{what}."))
        sections = [section for section in self._sections if section.page <= len(self.pages)]
        return Summary(sections, findings[: messages.MAX_FINDINGS], self.stopped)
