"""Matrix products with a two-dimensional right-hand side, and the views that matmul adds."""

from torch.fx import Node

from specfx.ir import ops
from specfx.ir.editing import insert
from specfx.ir.graph import aten, value_of
from specfx.ir.patterns import VIEWS, Call, Name, Pattern, tensor
from specfx.ir.shapes import is_contiguous, same_shape


def _view(source: Pattern, name: str) -> Pattern:
    return Call(VIEWS, source, Name(name))


def _product(rows: Pattern) -> Pattern:
    product = Call(aten.mm.default, rows, _matrix)
    return (product | Call(aten.addmm.default, tensor("bias"), rows, _matrix)).named("product")


_x, _matrix = tensor("x"), tensor("matrix")
_repeated = Call(aten.expand.default, _matrix, Name("copies"))
_LINEAR = (
    _view(_product(_view(_x, "flat")), "unflat")
    | _product(_x)
    # matmul's way with an input whose leading dimensions cannot be flattened
    | Call(aten.bmm.default, _x, _view(_repeated, "batched") | _repeated)
)


def linear(node: Node) -> Node | None:
    for found in _LINEAR.matches(node):
        x, matrix, result = value_of((found["x"], found["matrix"], node))
        bias, product = found.get("bias"), found.get("product", node)
        if (
            result.dtype.is_floating_point
            and matrix.ndim == 2
            and same_shape(x.shape[-1:], matrix.shape[:1])
            and same_shape(result.shape, (*x.shape[:-1], matrix.shape[1]))
            and (bias is None or same_shape(value_of(bias).shape, matrix.shape[1:]))
            and (product is node or len(product.users) == 1)
            and is_contiguous(node)
        ):
            return insert(node, ops.linear, found["x"], _transposed(found["matrix"], node), bias)
    return None


def _transposed(matrix: Node, user: Node) -> Node:
    if matrix.target is aten.t.default:
        return matrix.all_input_nodes[0]
    return insert(user, aten.t.default, matrix)
