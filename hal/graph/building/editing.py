"""Adding nodes to a finished graph, or to any subgraph of it."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.errors import UnsupportedError
from hal.graph.building.builder import Builder, Operand
from hal.graph.building.draft import Names, copy_of, prune
from hal.graph.building.inference import Memo
from hal.graph.nodes import OPSET, nested, origin, subgraphs

_OLDEST_OPSET = 6  # Before it, Cast and Reshape have other forms.


def all_nodes(graph: ir.Graph) -> list[ir.Node]:
    """In the order in which they finish: a node comes after those of its subgraphs."""
    return [
        each
        for node in graph
        for each in (*(inner for body in subgraphs(node) for inner in all_nodes(body)), node)
    ]


def take_over(old: Any, new: ir.Value, uses: Iterable[tuple[ir.Node, int]]) -> None:
    """Give `new` the name of a node's output, its place among the graph's outputs, and `uses`."""
    old.name, new.name = new.name, old.name
    new.type, new.shape = new.type or old.type, old.shape
    for user, index in uses:
        user.replace_input_with(index, new)
    if old.is_graph_output():
        outputs = old.graph.outputs
        for index in [index for index, output in enumerate(outputs) if output is old]:
            outputs[index] = new


class Editor:
    """Names new nodes and puts them in their place.

    `builder` and the `amend` methods are for a lowered graph. `at` and `before` are for any.
    """

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        nodes = [inner for node in graph for inner in nested(node)]
        self.owners = {body: node for node in nodes for body in subgraphs(node)}
        """The node that each subgraph belongs to."""
        values = [value for node in nodes for value in node.outputs]
        for each in (graph, *self.owners):
            values += [*each.inputs, *each.initializers.values()]
        self.fresh = Names([x.name for x in nodes] + [x.name for x in values]).fresh
        """`fresh(wanted)` gives a name that nothing in the graph has."""
        self.opset = graph.opset_imports.get("", OPSET)
        self.changed = False
        """Whether anything has been added."""
        self._memo: Memo = {}

    def builder(self) -> Builder:
        """A Builder whose nodes are in no graph yet: pass them to `name`, then insert them."""
        return Builder(memo=self._memo)

    def at(self, node: Any) -> "Splicer":
        """Adds nodes for this one at the end of its graph. Sort it if earlier nodes read them."""
        return Splicer(self, node.graph, node)

    def before(self, node: Any) -> "Splicer":
        """Adds nodes for this one right in front of it."""
        return Splicer(self, node.graph, node, ahead=True)

    def register(self, constant: ir.Value) -> ir.Value:
        """Make an initializer of a new constant."""
        constant.name = self.fresh("hal/constant")
        self.graph.register_initializer(constant)
        self.changed = True
        return constant

    def name(self, nodes: list[ir.Node]) -> list[ir.Node]:
        """Name new nodes and their results, and register their new constants."""
        for node in nodes:
            self.changed = True
            self.owners.update(dict.fromkeys(subgraphs(node), node))
            node.name = self.fresh(f"hal/{node.op_type}")
            for value in node.outputs:
                value.name = self.fresh(f"{node.name}_output")
            for other in node.inputs:
                if other is not None and other.const_value is not None and other.graph is None:
                    self.register(other)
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
        take_over(old, new, uses)
        return added


class Splicer(Builder):
    """A Builder that writes straight into a graph, in that graph's opset.

    Nothing is inferred or folded, so its results have no type, and a plain number beside one is
    int64 or float32. IsNaN, ReduceSum and Expand are brought down from their newest form.
    """

    def __init__(
        self, editor: Editor, graph: ir.Graph, serves: ir.Node | None = None, ahead: bool = False
    ) -> None:
        """The new nodes count as part of `serves`. With `ahead`, they go right before it."""
        super().__init__()
        self.editor = editor
        self.graph = graph
        self._ahead = ahead
        self.serves: Any = serves

    def ops(self, op_type: str, count: int, /, *inputs: Any, **attrs: Any) -> list[ir.Value]:
        opset = self.editor.opset
        if opset < _OLDEST_OPSET:
            raise UnsupportedError(
                f"it can't be checked in opset {opset}: export it for a newer one"
            )
        if op_type == "IsNaN" and opset < 20:  # Before, it lacks some types or isn't there at all.
            inputs = (x := self.floats(inputs[0]),)
            if opset < 9:
                return [self.Not(self.Or(self.Less(x, 1.0), self.Greater(x, -1.0)))]
        if op_type == "ReduceSum" and len(inputs) > 1 and opset < 13:
            inputs, attrs["axes"] = inputs[:1], np.ravel(inputs[1]).tolist()
        if op_type == "Expand" and opset < 8:
            seed = self.Reshape([1.0], self.Tile([1], self.Shape(inputs[1])))
            return [self.Mul(inputs[0], self.Tile(seed, inputs[1]))]
        return self.add(ir.node(op_type, self._operands(op_type, inputs), attrs, num_outputs=count))

    def again(
        self, node: ir.Node, /, *inputs: Operand, op_type: str = "", **changes: Any
    ) -> list[ir.Value]:
        """With `op_type`, that operator takes the node's attributes, and has one output."""
        count = 1 if op_type else len(node.outputs)
        return self.ops(op_type or node.op_type, count, *inputs, **{**node.attributes, **changes})

    def add(self, node: ir.Node) -> list[ir.Value]:
        if self.serves is not None:
            self.origin = dataclasses.replace(origin(self.serves), op_type=node.op_type)
            tags = self.serves.metadata_props.items()
            node.metadata_props.update(tag for tag in tags if tag[0].startswith("hal."))
        self.editor.name([node])
        if self._ahead:
            self.graph.insert_before(self.serves, node)
        else:
            self.graph.append(node)
        return super().add(node)

    def floats(self, value: ir.Value) -> ir.Value:
        """As float32. A type with `meta["guessed"]` isn't relied on."""
        known = value.dtype == ir.DataType.FLOAT and not value.meta.get("guessed")
        return value if known else self.Cast(value, to=ir.DataType.FLOAT)

    def replace(self, result: ir.Value) -> None:
        """Remove the node that is served, and put this in the place of its first output."""
        old = self.serves.outputs[0]
        take_over(old, result, list(old.uses()))
        self.graph.remove(self.serves, safe=True)
