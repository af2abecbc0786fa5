"""Steps whose results can be worked out by hand."""

import torch

import hoststep
from tests.optim.catalogue import BF16, F32, INT8, PUBLIC, assert_near, bits, over, weight
from tests.rules.catalogue import TABLE, Tiger


def test_the_table_has_every_public_optimizer():
    assert set(PUBLIC.values()) == {
        entry.kind for entry in TABLE if entry.kind.__module__ == "hoststep"
    }


@over("narrow", False, True)
def test_a_users_rule(narrow):
    param = weight([1.0], -2, BF16 if narrow else F32)
    options = {"state_dtype": INT8, "max_grad_norm": 1.0} if narrow else {}
    optimizer = Tiger([param], lr=0.1, weight_decay=0.5, **options)
    optimizer.step()
    assert_near(optimizer.master_weights()[0], 1.05)


def test_the_average_of_the_weights():
    param = weight([1.0], 1)
    optimizer = hoststep.Adam([param], lr=0.1, ema_decay=0.5)
    optimizer.step()
    optimizer.step()
    own = bits(param)
    assert_near(param, 0.8)
    assert_near(optimizer.ema_weights()[0], 0.875)
    with optimizer.ema_applied():
        assert_near(param, 0.875)
    assert bits(param) == own


def two_sparse_steps(kind, **options):
    param = weight(torch.ones(3, 1))
    optimizer = kind([param], lr=0.1, **options)
    for row in (0, 1):
        lookups = torch.nn.functional.embedding(torch.tensor([row, row]), param, sparse=True)
        lookups.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return param[:, 0]


def test_sparse_rows():
    assert_near(two_sparse_steps(hoststep.SparseAdam), [0.9, 0.9256, 1], 1e-4)
    assert_near(two_sparse_steps(hoststep.SGD, momentum=0.5), [0.7, 0.8, 1])


def test_a_vector_or_a_scalar_is_one_row():
    params = [weight([1.0, 1.0], [1.0, 7.0]), weight(1.0, 3)]
    hoststep.RowwiseAdagrad(params, lr=0.1).step()
    assert_near(torch.hstack(params), [0.98, 0.86, 0.9])


def test_one_sum_a_row():
    param = weight([[1.0, 1.0]], [[1.0, 7.0]])
    optimizer = hoststep.RowwiseAdagrad([param], lr=0.1)
    optimizer.step()
    assert_near(param, [[0.98, 0.86]])
    assert optimizer.state[param]["sum"].tolist() == [[25.0]]
