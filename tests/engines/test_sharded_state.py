"""How the state of a DTensor is laid over the ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import hoststep
from hoststep._placement import shards
from hoststep._state.conform import conformed
from hoststep._state.storage import storage_for
from tests.engines.training import INT8, assert_equal, mesh, spread, whole

LAYOUTS = {
    2: [
        ((5, 3), (2,), [Shard(0)]),
        ((1, 3), (2,), [Shard(0)]),
        ((4, 7), (2,), [Shard(1)]),
        ((3, 4, 5), (2,), [Shard(0)]),
        ((6, 50), (2,), [_StridedShard(0, split_factor=2)]),
    ],
    4: [
        ((5, 3), (2, 2), [Shard(0), Shard(1)]),
        ((5, 3), (2, 2), [Replicate(), Shard(0)]),
        ((8, 3), (2, 2), [_StridedShard(0, split_factor=2), Shard(0)]),
    ],
}


def _conform(param, state):
    optimizer = hoststep.Adafactor([param])
    options = optimizer._options_of(group := optimizer.param_groups[0]).read(group)
    return conformed(param, state, storage_for(param, optimizer._rule, options), options)


def _lines(layouts):
    for shape, mesh_shape, placements in layouts:
        values, over = torch.rand(shape), mesh(*mesh_shape)
        param = spread(values, over, placements).requires_grad_()
        lines = {"row_var": values[..., :1], "col_var": values[..., :1, :]}
        copies = {key: spread(line, over, [Replicate()] * over.ndim) for key, line in lines.items()}
        new = _conform(param, {})
        for given in (lines, copies):
            state = _conform(param, given | {"step": 1})
            for key, line in lines.items():
                assert_equal(whole(state[key]), line)
                assert_equal(whole(new[key]), torch.zeros_like(line))
                assert _conform(param, state)[key] is state[key]
        own = param.to_local().shape
        assert state["row_var"].to_local().shape == (*own[:-1], 1)
        assert state["col_var"].to_local().shape == (*own[:-2], 1, own[-1])
    param = spread(torch.ones(4, 4), mesh(), [Shard(0)]).requires_grad_()
    state = _conform(param, {}) | {"col_var": spread(torch.ones(1, 4), mesh(), [Shard(1)])}
    with pytest.raises(ValueError, match="'col_var' must be whole, or sharded as the weight"):
        _conform(param, state)


@pytest.mark.parametrize("size", LAYOUTS)
def test_state_by_row_or_column_is_sharded_along_what_it_keeps(ranks, size):
    ranks.run(size, _lines, LAYOUTS[size])


def _uneven_strides():
    placements = [_StridedShard(0, split_factor=2)]
    assert [p.tolist() for p in shards.parts(6, placements[0], 2)] == [[0, 1, 3, 4], [2, 5]]
    param = spread(torch.ones(6, 100), mesh(), placements).requires_grad_()
    assert (shards.largest_shard(param), shards.first_index(param)) == (400, 400 * dist.get_rank())
    param.grad = spread(torch.ones(6, 100), mesh(), placements)
    hoststep.Adam([param], lr=0.1, state_dtype=INT8).step()
    torch.testing.assert_close(whole(param), torch.full((6, 100), 0.9))


def test_uneven_strided_shards_step_with_int8_state(ranks):
    ranks.run(2, _uneven_strides)
