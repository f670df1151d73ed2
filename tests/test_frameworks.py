"""`downslope.torch` under the real training frameworks."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import downslope as ds
import downslope.torch as dt
from downslope.torch.huggingface import Trainer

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


TEXTS = [(torch.arange(12) + start) % 20 for start in range(32)]
TINY = {"vocab_size": 20, "n_embd": 64, "n_layer": 1, "n_head": 2, "n_positions": 12}


def trainer_of(kind, folder, arguments=None, **keywords):
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(**TINY, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    usual = {"max_steps": 12, "save_steps": 6, "logging_steps": 3, "learning_rate": 0.01}
    usual |= {"adam_epsilon": 1e-5, "weight_decay": 0.1, "use_cpu": True, "report_to": []}
    texts = [{"input_ids": text, "labels": text} for text in TEXTS]
    return (kind or transformers.Trainer)(
        transformers.GPT2LMHeadModel(config),
        transformers.TrainingArguments(folder, **usual | (arguments or {})),
        train_dataset=texts,
        eval_dataset=texts[:8],
        **keywords,
    )


def trained(trainer, resume=None):
    trainer.train(resume and str(resume))
    return trainer.model.state_dict()


def test_hugging_faces_trainer_trains_and_resumes(tmp_path):
    def run(library, resume=None):
        given = library.AdamW, {"lr": 0.02, "eps": 1e-5}
        folder, arguments = tmp_path / library.__name__, {"max_steps": 40, "save_steps": 20}
        trained(
            trainer := trainer_of(None, folder, arguments, optimizer_cls_and_kwargs=given), resume
        )
        return trainer.evaluate()["eval_loss"]

    ours = run(dt)
    assert ours < 1
    assert ours == pytest.approx(run(torch.optim), rel=1e-3)
    assert ours == pytest.approx(run(dt, tmp_path / "torch.optim/checkpoint-20"), rel=1e-3)


@pytest.mark.parametrize("optim", ["adamw_torch_fused", "sgd"])
def test_our_trainer_equals_theirs_without_their_norm_pass(optim, tmp_path, monkeypatch):
    arguments = {"optim": optim, "gradient_accumulation_steps": 2, "max_grad_norm": 0.5}
    expected = trained(theirs := trainer_of(None, tmp_path / "theirs", arguments))
    monkeypatch.delattr(torch.nn.utils, "clip_grad_norm_")
    for resume in (None, tmp_path / "theirs/checkpoint-6"):
        ours = trainer_of(Trainer, tmp_path / "ours", arguments)
        assert_close(trained(ours, resume), expected, rtol=0, atol=1e-4)
        norms = [[row["grad_norm"] for row in t.state.log_history[:-1]] for t in (ours, theirs)]
        assert norms[0] == pytest.approx(norms[1], rel=1e-3)


def test_our_trainer_evaluates_and_saves_the_average_and_resumes_from_the_weights(tmp_path):
    def make(**arguments):
        options = {"average": ds.EMA(0.8)}
        return trainer_of(
            Trainer, tmp_path, {"optim": "adamw_8bit", **arguments}, optimizer_options=options
        )

    def loss_of(folder):
        plain = trainer_of(None, tmp_path)
        plain.model.load_state_dict(type(plain.model).from_pretrained(folder).state_dict())
        return pytest.approx(plain.evaluate()["eval_loss"])

    expected = trained(trainer := make())
    assert any("exp_avg_codes" in state for state in trainer.optimizer.state.values())
    trainer.save_model(tmp_path / "final")
    loss = trainer.evaluate()["eval_loss"]
    assert loss == loss_of(tmp_path / "final")
    trainer.model.save_pretrained(tmp_path / "last")
    assert loss != loss_of(tmp_path / "last")
    assert_close(trained(make(), tmp_path / "checkpoint-6"), expected, rtol=0, atol=0)

    worst = {"load_best_model_at_end": True, "greater_is_better": True}
    trained(trainer := make(eval_strategy="steps", eval_steps=6, **worst))
    assert trainer.evaluate()["eval_loss"] == loss_of(tmp_path / "checkpoint-6")


def test_our_trainer_with_a_schedule_free_rule(tmp_path):
    def make():
        return trainer_of(Trainer, tmp_path, optimizer_cls_and_kwargs=(dt.ScheduleFreeAdamW, {}))

    expected = trained(trainer := make())
    assert trainer.optimizer.defaults["lr"] == 0.01
    assert_close(trained(make(), tmp_path / "checkpoint-6"), expected, rtol=0, atol=0)
    trainer.evaluate()
    saved = type(trainer.model).from_pretrained(tmp_path / "checkpoint-12")
    assert_close(saved.state_dict(), trainer.model.state_dict())


def test_our_trainer_steps_in_backward(tmp_path):
    arguments = {"gradient_accumulation_steps": 3, "max_grad_norm": 0}
    early, freed = trainer_of(Trainer, tmp_path, arguments, step_in_backward=True), []
    early.create_optimizer().register_step_pre_hook(
        lambda *_: freed.append(early.model.lm_head.weight.grad is None)
    )
    assert_close(trained(early), trained(trainer_of(Trainer, tmp_path, arguments)), rtol=0, atol=0)
    assert freed == [True, False] * 6  # An epoch has four batches.
    with pytest.raises(ValueError, match="set max_grad_norm=0"):
        trainer_of(Trainer, tmp_path, step_in_backward=True)
    with pytest.raises(ValueError, match="no counterpart of optim='adafactor'"):
        trainer_of(Trainer, tmp_path, {"optim": "adafactor"}).create_optimizer()


@pytest.mark.parametrize(
    "arguments", [{"max_grad_norm": 1}, {"gradient_accumulation_steps": 2, "max_grad_norm": 0}]
)
def test_trainer_settings_that_step_in_backward_would_defeat(arguments, tmp_path):
    trainer = trainer_of(None, tmp_path, arguments, optimizer_cls_and_kwargs=(dt.AdamW, {}))
    trainer.create_optimizer().step_in_backward()
    with pytest.raises(ValueError, match=next(iter(arguments))):
        trainer.train()
    assert_close(trainer.model.state_dict(), trainer_of(None, tmp_path).model.state_dict())
