"""The real DeepSpeed engine after install(), against torch.optim in one process."""

import importlib.util
import os
import sys

import pytest

from tests.deepspeed import engine_worker
from tests.deepspeed.engine_worker import CLIENTS, CONFIGURED, REFUSED, STEPS, UNIVERSAL
from tests.ranks import World
from tests.tools import needs_libaio

STAGES = pytest.mark.parametrize("stage", [1, 2, 3])
RULES = {"AdamW": "Adam"}
"""DeepSpeed's AdamW is Adam with a flag, which the losses tell apart."""


class Job:
    """The ranks of one launch. `job[case]` runs the case, and gives what each of them saw."""

    def __init__(self, suite, ranks, folder, **environment):
        if importlib.util.find_spec("deepspeed") is None:
            pytest.skip("needs deepspeed")
        self._world, self._seen = World(ranks), {}
        self._world.run(engine_worker.start, suite, folder, environment, seconds=300)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._world.run(engine_worker.finish, last=True)
        assert not any(self._world.close(120))

    def __getitem__(self, case):
        if case not in self._seen:
            self._seen[case] = self._world.run(engine_worker.run_case, case, seconds=600)
        for seen in self._seen[case]:
            assert "error" not in seen, seen["error"]
        return self._seen[case]


def without_compiler(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero")
    (folder / "empty").mkdir()
    empty = dict.fromkeys(["PATH", "TORCH_EXTENSIONS_DIR", "CC", "CXX"], str(folder / "empty"))
    with Job("cpu", ranks, folder, **empty) as job:
        yield job
    assert not list((folder / "empty").iterdir()), "something was compiled"


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    yield from without_compiler(1, tmp_path_factory)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    yield from without_compiler(2, tmp_path_factory)


@pytest.fixture(params=[pytest.param("one_rank", marks=pytest.mark.exhaustive), "two_ranks"])
def job(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def nvme(tmp_path_factory):
    """DeepSpeed compiles its own I/O op for this, which needs a compiler, ninja and libaio-dev."""
    needs_libaio()
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    with Job("nvme", 1, tmp_path_factory.mktemp("nvme"), PATH=path) as job:
        yield job


def assert_trained(ranks, kernel="", rel=2e-5):
    for seen in ranks:
        assert seen["losses"] == pytest.approx(seen["expected"], rel=rel)
        assert seen["losses"][-1] < 0.98 * seen["losses"][0]
        assert sum(seen["launches"].values()) >= STEPS
        assert all(name.startswith(kernel) for name in seen["launches"])


def assert_refused(ranks, *words):
    for seen in ranks:
        assert all(word in seen["message"] for word in words), seen
        assert not seen["launches"]


@STAGES
@pytest.mark.parametrize("name", CONFIGURED)
def test_an_unchanged_config_runs_on_our_kernels(job, stage, name):
    assert_trained(job[f"configured {stage} {name}"], RULES.get(name, name))


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(("precision", "rel"), [("bf16", 5e-3), ("fp16", 1e-3)])
def test_mixed_precision(job, stage, precision, rel):
    assert_trained(job[f"mixed {stage} {precision}"], rel=rel)


@pytest.mark.parametrize("name", ["AdamW", "Lion"])
def test_with_no_offload_the_fused_ops_are_ours(job, name):
    assert_trained(job[f"fused {name}"], RULES.get(name, name))


@STAGES
@pytest.mark.parametrize("name", CLIENTS)
def test_our_classes_as_the_client_optimizer(job, stage, name):
    assert_trained(job[f"client {stage} {name}"], rel=5e-3 if name == "int8" else 2e-5)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("client", [None, "AdamW", "int8", "DeepSpeedCPUAdam"])
def test_an_engine_resumes_with_the_same_bits(job, stage, client):
    for seen in job[f"resumed {stage} {client}"]:
        assert seen["losses"] == seen["expected"]


@STAGES
@pytest.mark.parametrize(
    ("name", "instead"),
    [
        ("Lamb", "hoststep.AdamW"),
        ("FusedLamb", "hoststep.AdamW"),
        ("max_grad_norm", "gradient_clipping"),
        ("skip_nonfinite", "fp16"),
        ("undo", "save_checkpoint"),
        ("ema_decay", "AveragedModel"),
        ("Prodigy", "hoststep.AdamW"),
        ("AdamWScheduleFree", "hoststep.AdamW"),
    ],
)
def test_what_flat_shards_would_change_is_refused(job, stage, name, instead):
    assert_refused(job[f"refused {stage} {name}"], name, instead)


@pytest.mark.parametrize("name", ["undo", "ema_decay", "AdamWScheduleFree"])
def test_what_stage_0s_fp32_copies_would_change_is_refused(job, name):
    assert_refused(job[f"refused copies {name}"], name, "16-bit weights")


@pytest.mark.parametrize("case", UNIVERSAL, ids=str)
def test_a_universal_checkpoint_resumes(two_ranks, case):
    for seen in two_ranks[f"universal {case}"]:
        assert seen["counts"] == {2 + STEPS}
        assert ("exp_avg_codes" in seen["keys"]) == ("int8" in case)
        assert seen["losses"] == pytest.approx(seen["expected"], rel=2e-5)


def test_lamb_is_refused_only_where_weights_are_flattened(job):
    assert_refused(job["refused bf16 Lamb"], "Lamb")
    assert_trained(job["unflattened Lamb"], "Lamb")


def test_inference_all_reduce_goes_through_shared_memory(two_ranks):
    for rank, seen in enumerate(two_ranks["inference_all_reduce"]):
        assert seen == {"sums": [[3, rank + 1]] * 3, "routed": 3, "largest": 2, "alone": rank + 1}


@pytest.mark.parametrize("name", ["DeepSpeedCPUAdam", "FusedAdam", "stock"])
def test_the_adam_classes_take_fsdp2s_shards(two_ranks, name):
    for seen in two_ranks[f"fsdp2 {name}"]:
        assert seen["losses"] == pytest.approx(seen["expected"], rel=2e-5)


def test_fused_lamb_refuses_fsdp2s_shards(two_ranks):
    assert all("hoststep.Lamb" in seen["message"] for seen in two_ranks["fsdp2 FusedLamb"])


def test_fsdp1s_flat_shards_are_refused_too(two_ranks):
    for name in REFUSED:
        assert_refused(two_ranks[f"fsdp1 {name}"], name, "fully_shard")


@pytest.mark.parametrize(
    "case",
    [*(f"configured {name}" for name in CONFIGURED), "client AdamW", "client DeepSpeedCPUAdam"],
)
@pytest.mark.exhaustive
def test_nvme_offload(nvme, case):
    assert_trained(nvme[case], rel=2e-4)
    assert any(name.startswith(("exp_avg", "sum")) for name in nvme[case][0]["swapped"])


@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
@pytest.mark.exhaustive
def test_narrow_state_on_nvme_is_refused(nvme, dtype):
    assert_refused(nvme[f"refused {dtype}"], dtype, "state_dtype=torch.float32")
