"""Adding nodes to a finished graph, or to any subgraph of it."""

from collections.abc import Callable

import onnx_ir as ir

from hal.graph.building.builder import Builder
from hal.graph.building.draft import Names, copy_of, prune
from hal.graph.building.inference import Memo
from hal.graph.nodes import nested, origin, subgraphs


def all_nodes(graph: ir.Graph) -> list[ir.Node]:
    """In the order in which they finish: a node comes after those of its subgraphs."""
    return [
        each
        for node in graph
        for each in (*(inner for body in subgraphs(node) for inner in all_nodes(body)), node)
    ]


class Editor:
    """Names what a Builder makes, and puts it in its place."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        nodes = [inner for node in graph for inner in nested(node)]
        self.owners = {body: node for node in nodes for body in subgraphs(node)}
        """The node that each subgraph belongs to."""
        values = [value for node in nodes for value in node.outputs]
        for each in (graph, *self.owners):
            values += [*each.inputs, *each.initializers.values()]
        self.fresh = Names([x.name for x in nodes] + [x.name for x in values]).fresh
        self._memo: Memo = {}

    def builder(self) -> Builder:
        return Builder(memo=self._memo)

    def name(self, nodes: list[ir.Node]) -> list[ir.Node]:
        """Name new nodes and their results, and make initializers of their new constants."""
        for node in nodes:
            node.name = self.fresh(f"hal/{node.op_type}")
            for value in node.outputs:
                value.name = self.fresh(f"{node.name}_output")
            for other in node.inputs:
                if other is not None and other.const_value is not None and other.graph is None:
                    other.name = self.fresh("hal/constant")
                    self.graph.register_initializer(other)
        return nodes

    def amend_input(
        self, node: ir.Node, index: int, change: Callable[[Builder, ir.Value], ir.Value]
    ) -> None:
        """Have a node read what `change` builds from one of its inputs. Other readers don't."""
        old, b = node.inputs[index], self.builder()
        assert old is not None
        assert node.graph is not None
        b.origin = origin(node)
        new = change(b, old)
        if new is not old:
            new = new if new.producer() else copy_of(b, new)
            node.graph.insert_before(node, self.name(b.nodes))
            node.replace_input_with(index, new)

    def amend_output(self, old: ir.Value, change: Callable[[Builder], ir.Value]) -> list[ir.Node]:
        """Have what `change` builds from a node's output take its place. Gives the new nodes."""
        node, uses, b = old.producer(), list(old.uses()), self.builder()
        assert node is not None
        assert node.graph is not None
        b.origin = origin(node)
        new = change(b)
        added = self.name(prune(b.nodes, [new]))
        node.graph.insert_after(node, added)
        old.name, new.name, new.shape = new.name, old.name, old.shape
        for user, index in uses:
            user.replace_input_with(index, new)
        for index, output in enumerate(node.graph.outputs):
            if output is old:
                node.graph.outputs[index] = new
        return added
