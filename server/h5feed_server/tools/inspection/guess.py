"""A guess at a layout, as the recognisers build it up and `proposals` turns it into a config."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from h5feed_server.tools.inspection.tree import GroupNode, TreeNode, matching

Fields = dict[str, dict[str, Any]]


class AddedFields(NamedTuple):
    """Fields that a proposal can do without, by name, and the note that goes with them."""

    fields: Fields
    note: str = ""


@dataclass(eq=False)
class LayoutGuess:
    """One guess at what a file's items, samples and fields are."""

    kind: str
    name: str
    """Tells this layout apart from the others in the same file."""
    items: list[str]
    fields: Fields
    """Each field's config keys, keyed by its path from the item."""
    weight: float
    keys: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    added: list[AddedFields] = field(default_factory=list)
    """Further fields, such as those from outside the items."""
    used: set[str] = field(default_factory=set)
    """The absolute paths of the arrays that `keys` and `added` read."""
    share: float = 1
    """The part of the items that `items_from` keeps."""

    def examples(self, root: GroupNode) -> tuple[list[TreeNode], float]:
        """The items that were surveyed, and about how many the file has."""
        found = [matching(root, pattern) for pattern in self.items]
        return [one for nodes, _ in found for one in nodes], sum(count for _, count in found)
