"""All the guards that a graph needs, from what a plugin declares about its runtime."""

from collections.abc import Collection

import onnx_ir as ir

from hal.graph.building.editing import all_nodes
from hal.graph.guards.alarms import Alarms, guard_inner_indices
from hal.graph.guards.integers import guard_integers, narrow_inputs
from hal.graph.guards.nan import guard_nan
from hal.model.guards import Guard


def add_guards(
    graph: ir.Graph, hides_nan: Collection[str] = (), *, fp16: bool = False, int32: bool = False
) -> list[Guard]:
    """Add the nodes and outputs that show where the runtime goes wrong, for `Preparation.guard`.

    `hides_nan` has the operators whose kernels turn NaN into a number, as casts to integers do.
    An activation gets its NaN back, and a NaN that reaches any other fails the run. With `fp16`,
    so does an overflow of fp16. With `int32`, wider integer inputs become int32, and an integer
    that is wrong in 32 bits fails the run. Indices inside subgraphs are always checked.

    The new nodes don't go through `hal_check_node`. They are comparisons, logic, arithmetic, Abs,
    Where, Cast and ReduceSum, and with `int32` float32 copies of the integer nodes. The runtime
    must have those, and treat NaN in them as IEEE 754 says, or the guards never fire. Otherwise
    use `Hazards`, and give its `watches` as further results.
    """
    nodes, alarms = all_nodes(graph), Alarms(graph)
    guard_inner_indices(alarms)  # First, as a bad one may be the cause of any other trouble.
    guard_nan(alarms, nodes, hides_nan, fp16)
    if int32:
        guard_integers(alarms, nodes)
        narrow_inputs(alarms)
    return alarms.guards
