"""The connected components of a graph. SciPy's `DisjointSet` takes half a second to import."""

from collections.abc import Iterable


class Components[T]:
    def __init__(self, nodes: Iterable[T]) -> None:
        self.by_node = {node: [node] for node in nodes}

    def are_connected(self, first: T, second: T) -> bool:
        return self.by_node[first] is self.by_node[second]

    def connect_nodes(self, first: T, second: T) -> None:
        if not self.are_connected(first, second):
            smaller, larger = sorted((self.by_node[first], self.by_node[second]), key=len)
            larger += smaller
            self.by_node |= dict.fromkeys(smaller, larger)


def find_components[T](nodes: Iterable[T], edges: Iterable[tuple[T, T]]) -> list[list[T]]:
    components = Components(nodes)
    for edge in edges:
        components.connect_nodes(*edge)
    return list({id(component): component for component in components.by_node.values()}.values())
