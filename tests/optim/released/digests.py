"""Digests of short runs of the rules that take one pass. Their bits never change.

Run this with the source of release 25340e8 on the path to write digests.json.
"""

import hashlib
import json
from pathlib import Path

import torch

import hoststep
from tests.optim.catalogue import snapshot

FILE = Path(__file__).with_suffix(".json")
RULES = {
    **{name: {} for name in ("Adam", "Adagrad", "Adamax", "ASGD", "Lion", "Lamb", "NAdam")},
    **{name: {} for name in ("RAdam", "Rprop", "SparseAdam", "Adadelta")},
    "AdamW": {"max_grad_norm": 1.0, "ema_decay": 0.9},
    "SGD": {"momentum": 0.9, "nesterov": True, "maximize": True},
    "RMSprop": {"centered": True, "momentum": 0.5},
}
FORMATS = {
    "fp32": (torch.float32, {}),
    "bf16 with int8 state": (torch.bfloat16, {"state_dtype": torch.int8}),
    "stochastic": (torch.float16, {"state_dtype": torch.bfloat16, "rounding": "stochastic"}),
}
CASES = [(rule, "fp32") for rule in RULES]
CASES += [(rule, format) for rule in ("AdamW", "Lion", "Lamb") for format in list(FORMATS)[1:]]


def _values(length, seed, dtype):
    """From integers, so that they are the same on every machine."""
    whole = (torch.arange(length) * 7919 + seed * 104_729) ** 2 % 2039
    return ((whole - 1019) / 512).to(dtype)


def digest(rule, format):
    dtype, options = FORMATS[format]
    params = [_values(length, length, dtype).requires_grad_() for length in (5, 300, 9000)]
    optimizer = getattr(hoststep, rule)(params, **RULES[rule], **options)
    for step in range(7):
        for param in params:
            param.grad = _values(len(param), step, dtype)
        optimizer.step()
    return hashlib.sha1(json.dumps(snapshot(optimizer), sort_keys=True).encode()).hexdigest()


if __name__ == "__main__":
    FILE.write_text(json.dumps({", ".join(case): digest(*case) for case in CASES}, indent=1) + "\n")
