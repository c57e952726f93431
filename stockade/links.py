"""Whether the symbolic links of a tree stay inside it. The server judges an archive's by the same rule."""

from collections.abc import Generator, Mapping
from dataclasses import dataclass, field

# As many as Linux follows in one path.
MAX_FOLLOWED = 40
# Or links through links could build paths of any length, each of which takes memory.
MAX_DEPTH = 128


@dataclass(slots=True, eq=False)
class _Node:
    parent: "_Node | None" = None
    name: str = ""
    children: dict[str, "_Node"] = field(default_factory=dict)
    target: str = ""


# The deepest node on the way, the names below it that no link has in its path, and how many links led there.
_Place = tuple[_Node, list[str], int]


def destinations(links: Mapping[str, str]) -> dict[str, str | None]:
    """The path that each link leads to in the end. None if it leaves the tree on the way, or loops.

    `links` has each one's path, relative to the tree, and its target. None may be below another.
    Every other name counts as a folder, so a link that dangles cannot leave once its folders are made.
    """
    root, nodes = _Node(), {}
    for path, target in links.items():
        node = root
        for name in path.split("/"):
            node = node.children.get(name) or node.children.setdefault(name, _Node(node, name))
        node.target, nodes[path] = target, node
    places = _resolve_all(list(nodes.values()))
    return {path: _path_of(place) if (place := places[node]) else None for path, node in nodes.items()}


def _resolve_all(links: list[_Node]) -> dict[_Node, _Place | None]:
    """Each target is walked once, however many links lead through it, and without recursion."""
    places: dict[_Node, _Place | None] = {}
    for first in links:
        if first in places:
            continue
        # None until it is known, which is also the answer for a link that leads back to itself.
        places[first], stack, answer = None, [(first, _walk(first))], None
        while stack:
            link, walk = stack[-1]
            try:
                needed = walk.send(answer)
            except StopIteration as end:
                places[link] = answer = end.value
                stack.pop()
                continue
            if needed not in places:
                places[needed] = None
                stack.append((needed, _walk(needed)))
            answer = places[needed]
    return places


def _walk(link: _Node) -> Generator[_Node, _Place | None, _Place | None]:
    """Yields each link that it meets, and is sent where that leads."""
    if not link.parent or not link.target or link.target.startswith("/"):
        return None
    node, below, followed = link.parent, list[str](), 1
    for name in link.target.split("/"):
        if name in ("", "."):
            continue
        if name == "..":
            if below:
                below.pop()
            elif node.parent:
                node = node.parent
            else:
                return None
        elif below or not (child := node.children.get(name)):
            below.append(name)
        elif not child.target:
            node = child
        elif (place := (yield child)) and (followed := followed + place[2]) <= MAX_FOLLOWED:
            node, below = place[0], place[1].copy()
        else:
            return None
    return (node, below, followed) if len(below) <= MAX_DEPTH else None


def _path_of(place: _Place) -> str:
    node, names = place[0], []
    while node.parent:
        names.append(node.name)
        node = node.parent
    return "/".join(names[::-1] + place[1])
