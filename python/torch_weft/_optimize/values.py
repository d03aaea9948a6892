"""A traced tensor's value. A view is a chain of ops on its storage, and a write goes back through that chain."""

from typing import Any

from .graph import Meta, Node, Uncapturable

_RESHAPES = ("view", "_unsafe_view", "alias", "detach", "unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims")


class Storage:
    __slots__ = ("base", "node", "writes")

    def __init__(self, node: Node) -> None:
        # As it was made, and as it is now.
        self.base = self.node = node
        self.writes = 0


class Value:
    __slots__ = ("_node", "_writes", "call", "meta", "parent", "storage")

    def __init__(self, node: Node, parent: "Value | None" = None) -> None:
        """With a parent it is a view, and the parent is the node's operand `self`."""
        self._node, self.parent = node, parent
        self.meta: Meta = node.meta
        self.storage: Storage = Storage(node) if parent is None else parent.storage
        self._writes = self.storage.writes
        # The call that gave it, and its place among that call's tensors.
        self.call: Any = None

    def read(self) -> Node:
        if self._writes != self.storage.writes:
            self._writes, old = self.storage.writes, self._node
            if self.parent is None:
                self._node = self.storage.node
            else:
                self._node = Node(old.op, old.arguments | {"self": self.parent.read()}, old.meta)
        return self._node

    def write(self, node: Node) -> None:
        if self.parent is None:
            self.storage.node = node
            self.storage.writes += 1
        else:
            self.parent.write(_put_back(self.read(), node))

    def views(self) -> list[Node]:
        """From its storage's first tensor to itself."""
        return [] if self.parent is None else [*self.parent.views(), self._node]


def _put_back(view: Node, new: Node) -> Node:
    """The view's operand, with `new` in the view's place."""
    whole, arguments = view.arguments["self"], view.arguments
    if view.op in _RESHAPES:
        return Node("view", {"self": new, "size": list(whole.sizes)}, whole.meta)
    if view.op in ("t", "transpose.int"):
        return Node(view.op, arguments | {"self": new}, whole.meta)
    if view.op == "permute":
        order = [axis % len(whole.sizes) for axis in arguments["dims"]]
        return Node("permute", {"self": new, "dims": sorted(range(len(order)), key=order.__getitem__)}, whole.meta)
    if view.op in ("slice.Tensor", "select.int", "diagonal"):
        return Node(f"{view.op.partition('.')[0]}_scatter", {"self": whole, "src": new} | arguments, whole.meta)
    raise Uncapturable("it writes to a tensor that has been split or expanded")
