import json

import pytest

from tests.optim.released.digests import CASES, FILE, digest


@pytest.mark.parametrize("case", CASES, ids=", ".join)
def test_a_rule_of_one_pass_gives_the_bits_that_it_gave(case):
    assert digest(*case) == json.loads(FILE.read_text())[", ".join(case)]
