"""One rank of the real DeepSpeed. It runs a case when a test asks, and returns what it saw."""

import os
import sys
import traceback
from collections import Counter
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist

import hoststep
import hoststep.deepspeed
from tests.spies import watch_launches

STEPS, BATCH, WIDTH, CLIP = 5, 8, 24, 0.5
HYPER = {"lr": 0.01, "weight_decay": 0.1}
CLIENT_FLAGS = {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}


class Lion(torch.optim.Optimizer):
    def __init__(self, params, lr, weight_decay):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(weight.grad.lerp(momentum, 0.9).sign(), alpha=group["lr"])
                momentum.lerp_(weight.grad, 0.001)


CONFIGURED = {
    "AdamW": ({"type": "AdamW", "params": HYPER}, torch.optim.AdamW),
    "Adam": ({"type": "Adam", "params": HYPER | {"adam_w_mode": False}}, torch.optim.Adam),
    "Adagrad": ({"type": "Adagrad", "params": HYPER}, torch.optim.Adagrad),
    "Lion": ({"type": "Lion", "params": HYPER}, Lion),
}
CLIENTS = {
    "AdamW": (hoststep.AdamW, torch.optim.AdamW),
    "Adagrad": (hoststep.Adagrad, torch.optim.Adagrad),
    "Lion": (partial(hoststep.Lion, betas=(0.9, 0.999)), Lion),
    "int8": (partial(hoststep.AdamW, state_dtype=torch.int8), torch.optim.AdamW),
    "DeepSpeedCPUAdam": (hoststep.deepspeed.DeepSpeedCPUAdam, torch.optim.AdamW),
    "DeepSpeedCPUAdagrad": (hoststep.deepspeed.DeepSpeedCPUAdagrad, torch.optim.Adagrad),
    "FusedLion": (hoststep.deepspeed.FusedLion, Lion),
}
KINDS = {name: kind for name, (kind, _) in CLIENTS.items()}
UNIVERSAL = [(2, "torch", None), (2, "int8", "int8"), (3, "int8", "int8")]
REFUSED = {
    "Lamb": hoststep.Lamb,
    "FusedLamb": hoststep.deepspeed.FusedLamb,
    "max_grad_norm": partial(hoststep.AdamW, max_grad_norm=1.0),
    "skip_nonfinite": partial(hoststep.AdamW, skip_nonfinite=True),
    "undo": partial(hoststep.AdamW, undo=True),
    "ema_decay": partial(hoststep.AdamW, ema_decay=0.5),
    "Prodigy": hoststep.Prodigy,
    "AdamWScheduleFree": hoststep.AdamWScheduleFree,
}


class Rank:
    def __init__(self, rank, ranks, folder):
        self.rank, self.ranks, self.folder = rank, ranks, folder
        self.width = WIDTH
        self.launches = watch_launches(pytest.MonkeyPatch())

    def kernels_run(self):
        return Counter(name for names in self.launches for name in names)

    def model(self):
        torch.manual_seed(0)
        linear = partial(torch.nn.Linear, self.width)
        return torch.nn.Sequential(linear(self.width), torch.nn.Tanh(), linear(3))

    def groups(self, model):
        return [
            {"params": [model[0].weight, model[2].weight]},
            {"params": [model[0].bias, model[2].bias], "weight_decay": 0.0},
        ]

    def loss(self, model, dtype, rows=slice(None)):
        inputs = torch.randn(BATCH, self.width, generator=torch.Generator().manual_seed(1))[rows]
        return (model(inputs.to(dtype)).float() - 3 * inputs[:, :3]).square().mean()

    def losses(self, kind, model):
        """Without an engine."""
        optimizer, losses = kind(self.groups(model), **HYPER), []
        for _ in range(STEPS):
            optimizer.zero_grad()
            loss = self.loss(model, torch.float32)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
            losses.append(loss.item())
        return losses

    def engine(self, stage, device, config, client=None):
        import deepspeed

        zero = {"stage": stage, "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
        if stage == 3:
            zero["sub_group_size"] = 100
        if device:
            zero["offload_optimizer"] = {"device": device, "nvme_path": str(self.folder / "swap")}
        config = config | {"train_batch_size": BATCH, "gradient_clipping": CLIP}
        model = self.model()
        groups = self.groups(model)
        return deepspeed.initialize(
            model=model,
            model_parameters=None if client else groups,
            optimizer=client and client(groups, **HYPER),
            config=config | {"zero_optimization": zero} | (CLIENT_FLAGS if client else {}),
        )[0]

    def train(self, engine, steps=STEPS):
        losses, dtype = [], next(engine.parameters()).dtype
        for _ in range(steps):
            loss = self.loss(engine, dtype, slice(self.rank, None, self.ranks))
            engine.backward(loss)
            engine.step()
            total = loss.detach().clone()
            dist.all_reduce(total)
            losses.append(total.item() / self.ranks)
        return losses

    def compare(self, engine, oracle):
        self.launches.clear()
        seen = {"losses": self.train(engine), "launches": self.kernels_run()}
        seen["swapped"] = [path.name for path in self.folder.glob("swap/**/*.swp")]
        engine.destroy()
        return seen | {"expected": self.losses(oracle, self.model())}

    def configured(self, stage, device, name, precision=None):
        optimizer, oracle = CONFIGURED[name]
        config = {"optimizer": optimizer}
        if precision:
            config[precision] = {"enabled": True}
            config[precision] |= {"loss_scale": 64} if precision == "fp16" else {}
        return self.compare(self.engine(stage, device, config), oracle)

    def client(self, stage, device, name):
        kind, oracle = CLIENTS[name]
        return self.compare(self.engine(stage, device, {}, kind), oracle)

    def refused(self, stage, device, kind, config=None):
        """Stage 0 takes a step while it starts."""
        return self.refusal(lambda: self.train(self.engine(stage, device, config or {}, kind), 1))

    def refusal(self, step):
        self.launches.clear()
        try:
            step()
        except ValueError as error:
            return {"message": str(error), "launches": self.kernels_run()}
        return {"message": "", "launches": self.kernels_run()}

    def unflattened_lamb(self):
        return self.compare(self.engine(0, None, {}, hoststep.Lamb), hoststep.Lamb)

    def resumed(self, stage, name):
        config = {} if name else {"optimizer": CONFIGURED["AdamW"][0]}
        build = partial(self.engine, stage, "cpu", config, name and CLIENTS[name][0])
        unbroken = build()
        self.train(unbroken, 2)
        unbroken.save_checkpoint(self.folder / f"checkpoint {stage} {name}")
        expected = self.train(unbroken)
        engine = build()
        engine.load_checkpoint(self.folder / f"checkpoint {stage} {name}")
        return {"losses": self.train(engine), "expected": expected}

    def universal(self, stage, saver, loader):
        """Saves with one client optimizer, converts, and resumes with another or DeepSpeed's."""
        from deepspeed.checkpoint import ds_to_universal

        root = self.folder / f"universal {stage} {saver} {loader}".replace(" ", "_")
        unbroken = self.engine(stage, "cpu", {}, {"torch": torch.optim.AdamW, **KINDS}[saver])
        for group in unbroken.basic_optimizer.param_groups:
            group.update(HYPER)  # ZeRO-3 loads the first group's options into all.
        self.train(unbroken, 2)
        unbroken.save_checkpoint(root, "saved", {"universal_checkpoint_info": {}})
        expected = self.train(unbroken)
        if self.rank == 0:
            hoststep.deepspeed.widen_checkpoint(root / "saved", root / "wide")
            source = root / ("wide" if saver == "int8" else "saved")
            folders = "--input_folder", str(source), "--output_folder", str(root / "universal")
            workers = "--num_extract_workers", "1", "--num_merge_workers", "1"
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(sys, "argv", ["ds_to_universal", *folders, *workers])
                ds_to_universal.main(ds_to_universal.parse_arguments())
        dist.barrier()
        config = {} if loader else {"optimizer": CONFIGURED["AdamW"][0]}
        config["checkpoint"] = {"load_universal": True}
        engine = self.engine(stage, "cpu", config, KINDS.get(loader))
        engine.load_checkpoint(root, "universal")
        seen = {"losses": self.train(engine), "expected": expected}
        states = engine.basic_optimizer.state.values()
        return seen | {"counts": {int(s["step"]) for s in states}, "keys": set().union(*states)}

    def inference_all_reduce(self):
        import deepspeed.comm

        from hoststep.distributed._communicator import Communicator

        calls, reduce = [], Communicator.all_reduce
        Communicator.all_reduce = lambda *arguments: calls.append(1) or reduce(*arguments)
        sums = []
        for dtype in (torch.float32, torch.bfloat16, torch.float64):
            tensor = torch.full((6,), self.rank + 1, dtype=dtype)
            deepspeed.comm.inference_all_reduce(tensor[::2])
            sums.append(tensor[:2].tolist())
        routed = len(calls)
        largest, alone = torch.tensor([[self.rank + 1.0]] * 2)
        deepspeed.comm.inference_all_reduce(largest, op=deepspeed.comm.ReduceOp.MAX)
        groups = [dist.new_group([rank]) for rank in range(self.ranks)]
        deepspeed.comm.inference_all_reduce(alone, group=groups[self.rank])
        return {"sums": sums, "routed": routed, "largest": largest.item(), "alone": alone.item()}

    def fsdp2(self, name):
        import deepspeed
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        kind = getattr(hoststep.deepspeed, name, deepspeed.ops.adam.DeepSpeedCPUAdam)
        try:
            mesh = init_device_mesh("cpu", (self.ranks,))
            losses = self.losses(kind, fully_shard(self.model(), mesh=mesh))
        except TypeError as error:
            return {"message": str(error)}
        return {"losses": losses, "expected": self.losses(torch.optim.AdamW, self.model())}

    def fsdp1(self, kind):
        from torch.distributed.fsdp import FullyShardedDataParallel

        model = FullyShardedDataParallel(self.model(), device_id=torch.device("cpu"))
        self.loss(model, torch.float32).backward()
        return self.refusal(kind(model.parameters()).step)

    def cpu_cases(self):
        for stage in (1, 2, 3):
            for name in CONFIGURED:
                yield f"configured {stage} {name}", partial(self.configured, stage, "cpu", name)
            for name in CLIENTS:
                yield f"client {stage} {name}", partial(self.client, stage, "cpu", name)
            for name, kind in REFUSED.items():
                yield f"refused {stage} {name}", partial(self.refused, stage, "cpu", kind)
        for stage in (2, 3):
            for precision in ("bf16", "fp16"):
                case = partial(self.configured, stage, "cpu", "AdamW", precision)
                yield f"mixed {stage} {precision}", case
            for name in (None, "AdamW", "int8", "DeepSpeedCPUAdam"):
                yield f"resumed {stage} {name}", partial(self.resumed, stage, name)
        for name in ("AdamW", "Lion"):
            yield f"fused {name}", partial(self.configured, 2, None, name)
        config = {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
        yield "refused bf16 Lamb", partial(self.refused, 1, None, hoststep.Lamb, config)
        yield "unflattened Lamb", self.unflattened_lamb
        for name in ("undo", "ema_decay", "AdamWScheduleFree"):
            config = {"bf16": {"enabled": True}}
            yield f"refused copies {name}", partial(self.refused, 0, None, REFUSED[name], config)
        if self.ranks > 1:
            for case in UNIVERSAL:
                yield f"universal {case}", partial(self.universal, *case)
            yield "inference_all_reduce", self.inference_all_reduce
            for name in ("DeepSpeedCPUAdam", "FusedAdam", "FusedLamb", "stock"):
                yield f"fsdp2 {name}", partial(self.fsdp2, name)
            for name, kind in REFUSED.items():
                yield f"fsdp1 {name}", partial(self.fsdp1, kind)

    def nvme_cases(self):
        self.width = 600  # DeepSpeed swaps no tensor under 1 MiB.
        for name in CONFIGURED:
            yield f"configured {name}", partial(self.configured, 3, "nvme", name)
        for name in ("AdamW", "DeepSpeedCPUAdam"):
            yield f"client {name}", partial(self.client, 3, "nvme", name)
        for name in ("int8", "bfloat16"):
            kind = partial(hoststep.AdamW, state_dtype=getattr(torch, name))
            yield f"refused {name}", partial(self.refused, 3, "nvme", kind)


_cases = {}


def start(rank, ranks, suite, folder, environment):
    os.environ.update(environment, DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", WORLD_SIZE=str(ranks))
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT="0"
    )
    hoststep.deepspeed.install()
    import cpuinfo
    import deepspeed

    # DeepSpeed calls this for each optimizer, at a second a time.
    cpuinfo.get_cpu_info = cache(cpuinfo.get_cpu_info)
    # It asks for fp16 instructions, which only makes fp16 models faster.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.init_distributed(
        "gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=ranks
    )
    _cases.update(getattr(Rank(rank, ranks, folder), f"{suite}_cases")())


def run_case(rank, ranks, name):
    """An error is a result, so that the ranks live on for the other cases."""
    try:
        return _cases[name]()
    except Exception:
        return {"error": traceback.format_exc()}


def finish(rank, ranks):
    dist.barrier()
    dist.destroy_process_group()
