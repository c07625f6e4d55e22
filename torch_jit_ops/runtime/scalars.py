"""An op's run-time numbers: plans hold a placeholder, and each call writes the value."""

from typing import Any, NoReturn, final


@final
class RunTimeScalar:
    """Stands for the op's argument `name` while a plan is made. It can only be passed to a kernel.

    `index` is its place among the op's run-time scalars. An `int` arrives as 64 bits, and a `float` as 32
    unless a C++ kernel declares otherwise.
    """

    __slots__ = ("index", "name", "type")

    def __init__(self, name: str, kind: Any, index: int) -> None:
        self.name, self.index = name, index
        self.type: tuple[Any, ...] = ("float",) if kind is float else ("int", 64, 1)

    def __repr__(self) -> str:
        return f"<run-time {self.name}>"

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError(
            f"{self.name} is a run-time scalar, which can only be passed to a kernel; "
            f"to read its value, give jit_op static=[{self.name!r}]"
        )

    __bool__ = __int__ = __float__ = __index__ = __hash__ = __round__ = __format__ = __str__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __neg__ = __pos__ = __abs__ = __invert__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = bit_length = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _refuse
    __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = _refuse
    __rand__ = __ror__ = __rxor__ = __rlshift__ = __rrshift__ = _refuse
