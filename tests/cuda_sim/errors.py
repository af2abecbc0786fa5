class Fault(AssertionError):
    """What on a GPU would crash, hang or give an undefined result."""


class Unsupported(NotImplementedError):
    """PTX that the interpreter does not know. It never guesses."""
