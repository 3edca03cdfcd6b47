"""Reads the lists with which Megatron's flags say something of each layer."""

import ast

MOST_LAYERS = 10_000


def parse_layer_pattern(text: str) -> int | tuple[int, ...]:
    """A period, or Megatron's list expression such as `([0]*3+[1]*58)`. The text is parsed, never evaluated."""

    def expand(node: ast.expr) -> list[int]:
        match node:
            case ast.Constant(value=0 | 1 as entry):
                return [1 if entry else 0]
            case ast.List(elts=parts):
                pattern = [entry for part in parts for entry in expand(part)]
            case ast.BinOp(left, ast.Add(), right):
                pattern = expand(left) + expand(right)
            case ast.BinOp(part, ast.Mult(), ast.Constant(value=int(times))) | ast.BinOp(
                ast.Constant(value=int(times)), ast.Mult(), part
            ):
                once = expand(part)
                pattern = once * min(times, MOST_LAYERS // max(len(once), 1) + 1)
            case _:
                raise SyntaxError
        if len(pattern) > MOST_LAYERS:
            raise ValueError(f"it lists more than {MOST_LAYERS:,} layers")
        return pattern

    try:
        tree = ast.parse(text.strip().strip("'\""), mode="eval").body
        if isinstance(tree, ast.Constant) and isinstance(tree.value, int) and tree.value > 0:
            return tree.value
        if isinstance(tree, ast.List | ast.BinOp):
            return tuple(expand(tree))
    except (SyntaxError, RecursionError, MemoryError):
        pass
    raise ValueError("give a period of 1 or more, or a list of 0 and 1 such as '[0]*3+[1]*9'")
