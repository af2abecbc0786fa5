import pytest

from hoststep._backends.cpu import jit
from hoststep._backends.cpu.targets import targets_for
from tests.platforms.digest import LARGE_FRAME


@pytest.mark.parametrize("target", targets_for("x86_64-pc-windows-msvc"), ids=lambda t: t.name)
def test_a_large_frame_on_windows_touches_each_page_in_turn(target):
    assert "__chkstk" in jit.assembly(LARGE_FRAME, target)
