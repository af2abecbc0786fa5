from hoststep._backends.cpu.targets import available_targets
from tests.backends.cpu.workload import finish, start_module
from tests.tools import linux_only


@linux_only
def test_no_target_touches_memory_beside_its_tensors():
    output = finish(start_module("guarded", HOSTSTEP_NUM_THREADS="2"))
    assert {target.name for target in available_targets()} <= set(output.split())
