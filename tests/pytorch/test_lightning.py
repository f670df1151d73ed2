"""`downslope.torch` under Lightning and Fabric."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import downslope as ds
import downslope.torch as dt

pytestmark = pytest.mark.filterwarnings("ignore")

BATCHES = [torch.full((4, 2), float(k)) for k in range(1, 7)]


def network():
    torch.manual_seed(0)
    return nn.Linear(2, 1)


def optimizer(net):
    return dt.AdamW(net.parameters(), 0.1, average=ds.Polyak(), track=True)


def seen_through(opt, net):
    with opt.use_averaged():
        inside = [param.detach().clone() for param in net.parameters()]
        with pytest.raises(RuntimeError, match="inside use_averaged"):
            opt.step()
    return inside, opt.averaged, opt.last_step.grad_norm, list(net.parameters())


@pytest.fixture
def without_a_framework():
    opt = optimizer(net := network())
    for batch in BATCHES:
        opt.zero_grad()
        net(batch).square().mean().backward()
        opt.step()
    assert not torch.equal(opt.averaged[0], net.weight)
    return seen_through(opt, net)


def test_lightning_sees_the_average_and_resumes(without_a_framework, tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def configure_optimizers(self):
            return optimizer(self.net)

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def on_train_end(self):
            self.seen = seen_through(self.optimizers(), self.net)

    def fit(epochs, batches, resume=None):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        trainer = lightning.Trainer(max_epochs=epochs, accelerator="cpu", **quiet)
        trainer.fit(module := Module(), iter(batches), ckpt_path=resume)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return module.seen

    assert_close(fit(1, BATCHES), without_a_framework)
    fit(1, BATCHES[:3])
    assert_close(fit(2, BATCHES[3:], tmp_path / "last.ckpt"), without_a_framework)


def test_fabric_sees_the_average(without_a_framework):
    import lightning

    fabric = lightning.Fabric(accelerator="cpu")
    net, opt = fabric.setup(net := network(), optimizer(net))
    for batch in BATCHES:
        opt.zero_grad()
        fabric.backward(net(batch).square().mean())
        opt.step()
    assert_close(seen_through(opt, net), without_a_framework)


def fit_in_lightning(accumulate, **settings):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.freed = network(), []

        def configure_optimizers(self):
            opt = optimizer(self.net)
            if accumulate:
                opt.step_in_backward(accumulate)
            return opt

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def on_before_optimizer_step(self, _):
            self.freed.append(self.net.weight.grad is None)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer, module = (
        lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet, **settings),
        Module(),
    )
    try:
        trainer.fit(module, torch.utils.data.DataLoader(BATCHES, batch_size=None))
    except ValueError:
        assert_close(module.net.state_dict(), network().state_dict())
        raise
    return module


@pytest.mark.parametrize(("batches", "freed"), [(1, [True] * 12), (4, [True, False] * 2)])
def test_lightning_steps_in_backward(batches, freed):
    early, usual = (fit_in_lightning(k, accumulate_grad_batches=batches) for k in (batches, None))
    assert_close(early.state_dict(), usual.state_dict(), rtol=0, atol=0)
    assert early.freed == freed


@pytest.mark.parametrize("setting", ["gradient_clip_val", "accumulate_grad_batches"])
def test_lightning_settings_that_step_in_backward_would_defeat(setting):
    with pytest.raises(ValueError, match=setting):
        fit_in_lightning(1, **{setting: 2})


@pytest.mark.parametrize("name", ["SOAP", "MuonAdamW", "Prodigy"])
def test_one_optimizer_serves_a_whole_model_in_the_automatic_loop(name):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2))

        def configure_optimizers(self):
            return getattr(dt, name)(self if name == "MuonAdamW" else self.parameters())

        def training_step(self, batch):
            return self.net(batch).square().mean()

    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet).fit(
        module := Module(), iter(BATCHES)
    )
    opt = (plain := Module()).configure_optimizers()
    for batch in BATCHES:
        plain.training_step(batch).backward()
        opt.step(), opt.zero_grad()
    assert_close(module.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert not torch.equal(module.net[0].weight, Module().net[0].weight)
