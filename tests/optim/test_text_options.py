"""Options as config files and `key=value` arguments give them."""

import inspect
import json
import math

import pytest
import torch

import hoststep
from tests.optim.catalogue import INT8, over, snapshot, through_a_file, train, weight
from tests.rules.catalogue import TABLE, matrices


def spellings(value):
    """Python's, JSON's, and a list with each item as text, as YAML reads `[1e-30, 1e-3]`."""
    yield str(value)
    if not isinstance(value, str | torch.dtype):
        yield json.dumps(value).replace("Infinity", "inf")
    if isinstance(value, tuple):
        yield ",".join(map(str, value))
        yield list(map(str, value))


@over("entry", *TABLE)
def test_every_option_as_text_gives_the_group_of_its_value(entry):
    accepted = inspect.signature(entry.kind).parameters
    values = {name: p.default for name, p in accepted.items() if name != "params"}
    values |= {"state_dtype": INT8, "max_grad_norm": 0.5, "ema_decay": 0.9, "seed": -3}
    params = matrices()
    wanted = entry.kind(params, **values).param_groups
    by_group = entry.kind([{"params": params, **values}], **values).param_groups
    for style in range(4):
        text = {n: (every := [*spellings(v)])[style % len(every)] for n, v in values.items()}
        assert entry.kind(params, **text).param_groups == wanted
        assert entry.kind([{"params": params, **text}], **values).param_groups == by_group


def test_a_run_from_text_is_scheduled_saved_and_stepped_as_any_other():
    def run(added, **options):
        first, second = matrices()
        optimizer = hoststep.AdamW([first], **options)
        optimizer.add_param_group({"params": second, **added})
        torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.2], 10)
        torch.optim.lr_scheduler.ExponentialLR(train(optimizer, range(2)), 0.5).step()
        return snapshot(train(optimizer, [2])), through_a_file(optimizer.state_dict())[
            "param_groups"
        ]

    text = run({"eps": " 1e-4 ", "maximize": "TRUE"}, betas="(0.9, 0.95)", state_dtype="int8")
    assert text == run({"eps": 1e-4, "maximize": True}, betas=(0.9, 0.95), state_dtype=INT8)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("lr", t) for t in ("", "fast", "1e-4x", "nan", "-1", "true", "1/3", "0.1,0.2", "1j")),
        *(("betas", t) for t in ("0.9", "0.9 0.95", "0.9,high", "(0.9, 0.95", ["0.9", "x"])),
        *(("amsgrad", t) for t in ("maybe", "None", "2")),
        ("ema_decay", "true"),
        ("seed", "0.5"),
        ("state_dtype", "int9"),
        ("eps", "print('ran')"),
    ],
)
def test_text_that_means_nothing_raises(name, text, capsys):
    with pytest.raises(ValueError, match=f"Invalid {name}="):
        hoststep.AdamW([weight([1.0])], **{name: text})
    with pytest.raises(ValueError, match=f"Invalid {name}=.* in param group 0"):
        hoststep.AdamW([{"params": [weight([1.0])], name: text}])
    assert not capsys.readouterr().out


@hoststep.optimizer()
def Labelled(weight, grad, state, *, lr=0.1, order="2", cap=None, pair=(1.0, 2.0), top=math.inf):
    return weight - lr * (grad if order == "1" else 2 * grad)


def test_a_users_text_stays_text_and_their_numbers_do_not():
    param = weight([1.0], 1)
    optimizer = Labelled([param], order="1", cap="1e-3", pair="3,4", top="-inf")
    optimizer.step()
    assert param.item() == pytest.approx(0.9)
    held = [optimizer.param_groups[0][name] for name in ("order", "cap", "pair", "top")]
    assert held == ["1", 1e-3, (3, 4), -math.inf]
    for text in ("auto", "a,b", "{}"):
        assert Labelled([param], cap=text).param_groups[0]["cap"] == text
    assert Labelled([{"params": [param], "name": "1"}]).param_groups[0]["name"] == "1"
    for name in ("pair", "top"):
        with pytest.raises(ValueError, match=f"Invalid {name}='auto'"):
            Labelled([param], **{name: "auto"})
