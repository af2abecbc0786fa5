import copy
import math
from collections import defaultdict

import pytest
import torch

import hoststep
from tests.engines.training import BF16, INT8, assert_equal, build, loss_on, make_model, snapshot

lightning = pytest.importorskip("lightning.pytorch")
Fabric = pytest.importorskip("lightning.fabric").Fabric
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Regression(lightning.LightningModule):
    def __init__(self, library, options):
        super().__init__()
        self.model, self.library, self.options = make_model(), library, options

    def training_step(self, batch, index):
        return loss_on(self.model, 4 * self.current_epoch + index, 0)

    def configure_optimizers(self):
        optimizer = build("AdamW", self.parameters(), self.library, **self.options)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def _trainer(**options):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return lightning.Trainer(accelerator="cpu", **dict.fromkeys(quiet, False) | options)


def _scaled():
    """Lightning makes a scaler only for an accelerator."""
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    return {"plugins": lightning.plugins.MixedPrecision("16-mixed", "cpu", scaler)}


def _fit(precision, library=None, epochs=2, checkpoint=None, **options):
    precision = _scaled() if precision == "scaled" else {"precision": precision}
    trainer = _trainer(
        max_epochs=epochs, accumulate_grad_batches=2, gradient_clip_val=0.5, **precision
    )
    batches = torch.utils.data.DataLoader(range(4))
    trainer.fit(Regression(library, options), batches, ckpt_path=checkpoint)
    return trainer


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "scaled"])
def test_matches_torch_with_schedule_accumulation_and_clipping(precision):
    ours, theirs = (snapshot(_fit(precision, lib).optimizers[0]) for lib in (None, torch.optim))
    assert ours["0.step"] == 4
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-6 if precision == "32-true" else 1e-3)


@pytest.mark.parametrize(
    ("precision", "options"),
    [
        ("32-true", {}),
        ("bf16-true", {"state_dtype": INT8}),
        ("bf16-true", {"state_dtype": BF16, "rounding": "stochastic"}),
    ],
)
def test_resumes_bitwise(tmp_path, precision, options):
    _fit(precision, epochs=1, **options).save_checkpoint(tmp_path / "half.ckpt")
    resumed = _fit(precision, checkpoint=tmp_path / "half.ckpt", **options)
    assert_equal(
        snapshot(resumed.optimizers[0]), snapshot(_fit(precision, **options).optimizers[0])
    )


class Manual(Regression):
    def __init__(self, in_backward):
        super().__init__(None, {})
        self.automatic_optimization, self.in_backward = False, in_backward

    def training_step(self, batch, index):
        optimizer, loss = self.optimizers(), super().training_step(batch, index)
        if self.in_backward:
            with optimizer.step_in_backward():
                self.manual_backward(loss)
        else:
            self.manual_backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        self.lr_schedulers().step()


@pytest.mark.filterwarnings("error:Detected call of `lr_scheduler")
def test_a_step_in_backward_counts_as_a_step(tmp_path):
    def fit(in_backward, **options):
        trainer = _trainer(max_steps=3, max_epochs=1, **options)
        trainer.fit(Manual(in_backward), torch.utils.data.DataLoader(range(5)))
        return trainer

    saver = lightning.callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=2)
    ours = fit(True, callbacks=saver, enable_checkpointing=True)
    assert ours.global_step == 3
    assert [path.name for path in tmp_path.iterdir()] == ["epoch=0-step=2.ckpt"]
    assert_equal(snapshot(ours.optimizers[0]), snapshot(fit(False).optimizers[0]))


class Clips(lightning.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)


def test_a_step_in_backward_is_refused_where_lightning_needs_every_gradient():
    for options, reason in [(_scaled(), "GradScaler"), ({"callbacks": Clips()}, "Clips.on_before")]:
        trainer = _trainer(max_steps=1, **options)
        with pytest.raises(RuntimeError, match=reason):
            trainer.fit(Manual(True), torch.utils.data.DataLoader(range(5)))
        assert not trainer.optimizers[0].state


def test_fabric_tells_its_callbacks_of_a_step_in_backward():
    class Counts(list):
        def on_after_optimizer_step(self, strategy, optimizer):
            self.append(optimizer)

    seen, model = Counts(), make_model()
    fabric, optimizer = (
        Fabric(accelerator="cpu", callbacks=[seen]),
        build("AdamW", model.parameters()),
    )
    model, wrapper = fabric.setup(model, optimizer)
    with wrapper.step_in_backward():
        fabric.backward(loss_on(model, 0, 0))
    assert seen == [optimizer] and snapshot(optimizer)["0.step"] == 1


def _in_lightning(optimizer):
    wrapper = lightning.core.optimizer.LightningOptimizer(optimizer)
    module = Regression(None, {})
    module.trainer = _trainer()
    wrapper._strategy = module.trainer.strategy
    wrapper._strategy.connect(module)
    return wrapper


def _in_fabric(optimizer):
    return Fabric(accelerator="cpu").setup_optimizers(optimizer)


@pytest.mark.parametrize("wrap", [_in_lightning, _in_fabric])
def test_what_is_done_through_a_wrapper_is_done_to_the_optimizer(wrap):
    weight = torch.zeros(1, requires_grad=True)
    optimizer = hoststep.SGD([weight], lr=1, momentum=0.5, ema_decay=0.5, undo=True)
    wrapper = wrap(optimizer)
    weight.grad = -torch.ones(1)
    wrapper.step()
    saved = copy.deepcopy(wrapper.state_dict())
    with wrapper.ema_applied():
        assert weight == 0.5
        for action in (wrapper.step, optimizer.step, wrapper.state_dict):
            with pytest.raises(RuntimeError, match="inside ema_applied"):
                action()
    with optimizer.ema_applied(), pytest.raises(RuntimeError, match="inside ema_applied"):
        wrapper.rollback()
    wrapper.zero_grad()
    with wrapper.step_in_backward():
        with pytest.raises(RuntimeError, match="inside step_in_backward"):
            wrapper.step()
        weight.neg().backward()
    assert weight == 2.5
    wrapper.load_state_dict(saved)
    assert wrapper.state is optimizer.state and optimizer.ema_weights()[0] == 0.5


@pytest.mark.parametrize("wrap", [_in_lightning, _in_fabric])
def test_a_scaler_of_the_users_own_reaches_the_optimizer(wrap):
    weight = torch.zeros(1, requires_grad=True)
    wrapper, scaler = wrap(hoststep.SGD([weight], lr=1, undo=True)), torch.amp.GradScaler("cpu")
    for slope in (1.0, math.inf):
        wrapper.zero_grad()
        scaler.scale(slope * weight).backward()
        scaler.step(wrapper)
        scaler.update()
        assert weight == -1
    assert wrapper.step_skipped


def test_a_resume_leaves_offloaded_state_on_the_host():
    """The meta device stands for the GPU that Lightning would move it to."""
    trained = _fit("32-true", epochs=1, offload=True).optimizers[0]
    optimizer = build("AdamW", make_model().parameters(), offload=True)
    strategy = lightning.strategies.SingleDeviceStrategy("meta")
    strategy.optimizers = [optimizer]
    strategy.load_optimizer_state_dict({"optimizer_states": [trained.state_dict()]})
    assert_equal(optimizer.state_dict()["state"], trained.state_dict()["state"])
    assert type(copy.deepcopy(optimizer).state) is defaultdict
