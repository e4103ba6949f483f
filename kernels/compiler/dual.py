"""Forward-mode derivatives, worked out while a kernel is recorded."""

from collections.abc import Hashable, Iterable

from spotfuse.kernels.compiler.recording import Lanes, Number, constant, settled


class Dual:
    """A value with its partial derivatives, for just the inputs that it depends on."""

    def __init__(self, value: Lanes, partials: dict[Hashable, Number] | None = None) -> None:
        self.value = value
        self.partials = partials or {}

    @classmethod
    def input(cls, name: Hashable, value: Lanes) -> "Dual":
        return cls(value, {name: 1.0})

    @classmethod
    def chain(cls, value: Lanes, *slopes: tuple["Dual", Number]) -> "Dual":
        """A function's value, given its slope in each of its arguments."""
        partials: dict[Hashable, Number] = {}
        for argument, slope in slopes:
            for name, partial in argument.partials.items():
                partials[name] = partials.get(name, 0) + partial * slope
        return cls(value, partials)

    @classmethod
    def sum(cls, terms: Iterable["Dual"]) -> "Dual":
        total, *rest = terms
        for term in rest:
            total = total + term
        return total

    def settled(self) -> "Dual":
        partials = {name: settled(partial) for name, partial in self.partials.items()}
        return Dual(constant(settled(self.value)), partials)

    def __add__(self, other: "Dual | Number") -> "Dual":
        if isinstance(other, Dual):
            return Dual.chain(self.value + other.value, (self, 1), (other, 1))
        return Dual(self.value + other, self.partials)

    def __mul__(self, other: "Dual | Number") -> "Dual":
        if isinstance(other, Dual):
            return Dual.chain(self.value * other.value, (self, other.value), (other, self.value))
        return Dual.chain(self.value * other, (self, other))

    def __sub__(self, other: "Dual | Number") -> "Dual":
        return self + -other

    def __neg__(self) -> "Dual":
        return self * -1.0
