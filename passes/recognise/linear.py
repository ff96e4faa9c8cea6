"""Matrix products with a two-dimensional right-hand side, and the views that matmul adds."""

from torch.fx import Node

from specfx.ir import ops
from specfx.ir.editing import insert
from specfx.ir.graph import aten, value_of
from specfx.ir.patterns import Bindings, Call, Name, Pattern, rule, tensor, view
from specfx.ir.shapes import have_shapes, is_contiguous, same_shape


def _product(rows: Pattern) -> Pattern:
    product = Call(aten.mm.default, rows, _matrix)
    return (product | Call(aten.addmm.default, tensor("bias"), rows, _matrix)).named("product")


_x, _matrix = tensor("x"), tensor("matrix")
_repeated = Call(aten.expand.default, _matrix, Name("copies"))
_LINEAR = (
    view(_product(view(_x, "flat")), "unflat")
    | _product(_x)
    # matmul's way with an input whose leading dimensions cannot be flattened
    | Call(aten.bmm.default, _x, view(_repeated, "batched") | _repeated)
)


@rule(_LINEAR)
def linear(node: Node, found: Bindings) -> Node | None:
    x, matrix, result = value_of((found["x"], found["matrix"], node))
    product = found.get("product", node)
    if not (
        result.dtype.is_floating_point
        and matrix.ndim == 2
        and same_shape(x.shape[-1:], matrix.shape[:1])
        and same_shape(result.shape, (*x.shape[:-1], matrix.shape[1]))
        and have_shapes(found, bias=matrix.shape[1:])
        and (product is node or len(product.users) == 1)
        and is_contiguous(node)
    ):
        return None
    right = found["matrix"]
    weight = (
        right.args[0] if right.target is aten.t.default else insert(node, aten.t.default, right)
    )
    return insert(node, ops.linear, found["x"], weight, found.get("bias"))
