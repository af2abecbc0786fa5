"""A kernel's LLVM IR, in a back end's dialect."""

from hoststep._backends.gpu import reductions, stores
from hoststep._backends.gpu.entry import Dialect
from hoststep._backends.gpu.layout import Variant
from hoststep._backends.llvm_text import module

_WRITERS = {"reduce": reductions.reduce, "finish": reductions.finish, "store": stores.store}


def source(dialect: Dialect, variant: Variant) -> str:
    return module(*(_WRITERS[name](dialect, variant) for name in variant.entries))
