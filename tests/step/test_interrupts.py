import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from hoststep._placement.interrupts import Uninterrupted


@pytest.fixture
def install():
    """A process that was started in the background ignores SIGINT."""
    original = signal.getsignal(signal.SIGINT)
    yield lambda handler: signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGINT, original)


def test_ctrl_c_arrives_after_the_block(install):
    install(signal.default_int_handler)
    finished = False
    with pytest.raises(KeyboardInterrupt), Uninterrupted():
        signal.raise_signal(signal.SIGINT)
        finished = True
    assert finished
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_the_users_handler_is_called_after_the_outermost_block(install):
    calls = []
    install(lambda number, frame: calls.append(number))
    with Uninterrupted():
        with Uninterrupted():
            signal.raise_signal(signal.SIGINT)
        assert calls == []
    assert calls == [signal.SIGINT]


def test_an_ignored_signal_stays_ignored(install):
    install(signal.SIG_IGN)
    with Uninterrupted():
        signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN


def test_another_thread_leaves_the_handler_alone(install):
    install(signal.default_int_handler)

    def handler_inside():
        with Uninterrupted():
            return signal.getsignal(signal.SIGINT)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(handler_inside).result() is signal.default_int_handler
