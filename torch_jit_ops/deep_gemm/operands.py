"""DeepGEMM's FP8 operands, which are pairs of data and scales, and the recipes that describe their blocks."""

from collections.abc import Sequence

from torch import Tensor

from ..planning.problem import BLOCK
from ..registrations.checks import check_shape
from ..registrations.scales import blocks_in

Pair = Sequence[Tensor]
Recipe = Sequence[int] | None


def unpack(name: str, pair: Pair) -> Pair:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise TypeError(f"{name} is a {type(pair).__name__}; expected a pair (FP8 data, scales)")
    if not (isinstance(pair[0], Tensor) and isinstance(pair[1], Tensor)):
        raise TypeError(f"{name} holds {' and '.join(type(x).__name__ for x in pair)}; expected two tensors")
    return pair


def check_blocks(name: str, scale: Tensor, shape: Sequence[int], block: Sequence[int]) -> None:
    """`shape` is the data's, and ends in K."""
    if tuple(block) not in ((1, BLOCK), (BLOCK, BLOCK)):
        raise NotImplementedError(f"the recipe gives {name} blocks of {tuple(block)}; expected (1, 128) or (128, 128)")
    *groups, rows, depth = shape
    check_shape(name, scale, (*groups, rows if block[0] == 1 else blocks_in(rows), blocks_in(depth)))


def check_recipe(a: Pair, b: Pair, recipe: Recipe, recipe_a: Recipe, recipe_b: Recipe) -> None:
    """The ops read the blocks from the scales' shapes, so a recipe only has to agree. `b` is `[..., K, N]`."""
    if recipe is not None and recipe_a is None and recipe_b is None and len(recipe) == 3:
        recipe_a, recipe_b = (recipe[0], recipe[2]), (recipe[1], recipe[2])
    elif recipe is not None or recipe_a is None or recipe_b is None:
        raise ValueError(
            f"recipe is {recipe}, recipe_a {recipe_a} and recipe_b {recipe_b}; "
            "expected three sizes in recipe, or two in each of the others"
        )
    check_blocks("a's scale", a[1], a[0].shape, recipe_a)
    check_blocks("b's scale", b[1].mT, b[0].mT.shape, recipe_b)
