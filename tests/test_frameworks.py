"""`downslope.torch` under the real training frameworks."""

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


def test_hugging_faces_trainer_trains_and_resumes(tmp_path):
    import transformers

    def run(library, resume=None):
        torch.manual_seed(0)
        dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        config = transformers.GPT2Config(vocab_size=20, n_embd=16, n_layer=1, n_head=2, **dropouts)
        texts = [(torch.arange(12) + start) % 20 for start in range(32)]
        trainer = transformers.Trainer(
            transformers.GPT2LMHeadModel(config),
            transformers.TrainingArguments(
                tmp_path / library.__name__, max_steps=40, save_steps=20, use_cpu=True, report_to=[]
            ),
            train_dataset=[{"input_ids": text, "labels": text} for text in texts],
            optimizer_cls_and_kwargs=(library.AdamW, {"lr": 0.02, "eps": 1e-5}),
        )
        trainer.train(resume)
        return trainer.model(texts[0][None], labels=texts[0][None]).loss.item()

    ours = run(dt)
    assert ours < 1
    assert ours == pytest.approx(run(torch.optim), rel=1e-3)
    assert ours == pytest.approx(run(dt, str(tmp_path / "torch.optim/checkpoint-20")), rel=1e-3)
