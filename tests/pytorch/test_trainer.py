"""Hugging Face's `Trainer`, and our subclass of it."""

import contextlib

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import downslope as ds
import downslope.torch as dt
from downslope.torch.huggingface import Trainer

pytestmark = pytest.mark.filterwarnings("ignore")

EXACT = {"rtol": 0, "atol": 0}
TEXTS = [(torch.arange(12) + start) % 20 for start in range(32)]
TINY = {"vocab_size": 20, "n_embd": 64, "n_layer": 1, "n_head": 2, "n_positions": 12}


def trainer_of(kind, folder, arguments=None, **keywords):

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


@pytest.mark.parametrize(
    "arguments", [{"max_grad_norm": 1}, {"gradient_accumulation_steps": 2, "max_grad_norm": 0}]
)
def test_trainer_settings_that_step_in_backward_would_defeat(arguments, tmp_path):
    trainer = trainer_of(None, tmp_path, arguments, optimizer_cls_and_kwargs=(dt.AdamW, {}))
    trainer.create_optimizer().step_in_backward()
    with pytest.raises(ValueError, match=next(iter(arguments))):
        trainer.train()
    assert_close(trainer.model.state_dict(), trainer_of(None, tmp_path).model.state_dict())


def norms_of(trainer):
    return [row["grad_norm"] for row in trainer.state.log_history if "loss" in row]


def copied(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


class WithAHead(transformers.Trainer):
    """As the trainer of sentence-transformers: its loss has weights, which get their own rate."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.head = nn.Linear(20, 20)

    def groups(self):
        return [{"params": [*self.model.parameters()]}, {"params": [self.head.weight], "lr": 0.03}]

    def compute_loss(self, model, inputs, **_):
        self.head.bias.grad = None
        logits = self.head(model(inputs["input_ids"]).logits)
        return nn.functional.cross_entropy(logits.mT, inputs["labels"])

    def get_optimizer_cls_and_kwargs(self, args, model=None):
        kind, keywords = super().get_optimizer_cls_and_kwargs(args, model)
        return kind, keywords | {"optimizer_dict": self.groups()}


class BuildsItsOwn(WithAHead):
    def create_optimizer(self, model=None):
        self.optimizer = self.optimizer or torch.optim.RMSprop(self.groups(), 1e-3, eps=1e-4)
        return self.optimizer


@pytest.mark.parametrize(
    "bases", [(Trainer, WithAHead), (WithAHead, Trainer), (Trainer, BuildsItsOwn)]
)
def test_another_subclass_keeps_its_groups(bases, tmp_path):
    other = next(base for base in bases if base is not Trainer)
    ours, theirs = (trainer_of(kind, tmp_path) for kind in (type("Both", bases, {}), other))
    start = ours.head.weight.detach().clone()
    assert_close(trained(ours), trained(theirs), rtol=0, atol=1e-4)
    assert_close(ours.head.weight, theirs.head.weight, rtol=0, atol=1e-4)
    assert (ours.head.weight - start).abs().max() > 0.01
    assert type(ours.optimizer.optimizer).__module__ == "downslope.torch"


def test_another_subclass_keeps_its_groups_under_a_given_class(tmp_path):
    kind = type("Both", (Trainer, WithAHead), {})
    trainer = trainer_of(kind, tmp_path, optimizer_cls_and_kwargs=(dt.Lion, {"lr": 1e-3}))
    assert [group["lr"] for group in trainer.create_optimizer().param_groups] == [1e-3, 0.03]


@pytest.mark.parametrize("fails", [False, True])
def test_training_leaves_an_ordinary_model(fails, tmp_path):
    class Fails(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            assert not fails

    keywords = {"step_in_backward": True, "callbacks": [Fails()]}
    trainer = trainer_of(Trainer, tmp_path, {"max_grad_norm": 0}, **keywords)
    with pytest.raises(AssertionError) if fails else contextlib.nullcontext():
        trainer.train()
    before = copied(model := trainer.model)
    model(TEXTS[0][None], labels=TEXTS[0][None]).loss.backward()
    assert_close(model.state_dict(), before, **EXACT)
    assert all(type(p) is nn.Parameter and p.grad is not None for p in model.parameters())


@pytest.mark.parametrize("in_backward", [False, True])
def test_the_arguments_overrule_a_checkpoints_clipping(in_backward, tmp_path):
    trained(trainer_of(Trainer, tmp_path / "clipped", {"max_grad_norm": 0.01}))
    theirs = trainer_of(None, tmp_path, {"max_grad_norm": 0})
    ours = trainer_of(Trainer, tmp_path, {"max_grad_norm": 0}, step_in_backward=in_backward)
    resume = tmp_path / "clipped/checkpoint-6"
    assert_close(trained(ours, resume), trained(theirs, resume), rtol=0, atol=1e-4)
    assert norms_of(ours) == pytest.approx(norms_of(theirs), rel=1e-3)


def test_the_best_model_of_a_schedule_free_run_stays(tmp_path):
    arguments = {"optim": "schedule_free_adamw", "load_best_model_at_end": True}
    arguments |= {"eval_strategy": "steps", "eval_steps": 6}

    class Stops(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 8

    trained(trainer := trainer_of(Trainer, tmp_path, arguments, callbacks=[Stops()]))
    best = type(trainer.model).from_pretrained(tmp_path / "checkpoint-6").state_dict()
    trainer.evaluate()
    assert_close(trainer.model.state_dict(), best, **EXACT)


def test_an_optimizer_of_some_parameters_is_clipped_by_the_norm_of_all(tmp_path):
    def run(kind, library):
        trainer = trainer_of(kind, tmp_path, {"max_grad_norm": 0.1})
        trainer.optimizer = library.SGD(trainer.model.transformer.h.parameters(), 1.0)
        return trained(trainer), norms_of(trainer)

    assert_close(run(Trainer, dt), run(None, torch.optim), rtol=1e-4, atol=1e-5)


def test_an_evaluation_in_bfloat16_gives_the_training_weights_back(tmp_path):
    keywords = {"optimizer_options": {"average": ds.EMA(0.8)}}
    trainer = trainer_of(Trainer, tmp_path, {"bf16_full_eval": True}, **keywords)
    trainer.model.transformer.wpe.requires_grad_(False)
    trainer.model.register_buffer("extra", torch.rand(3))
    trained(trainer)
    before = copied(trainer.model)
    trainer.evaluate()
    assert_close(trainer.model.state_dict(), before, **EXACT)


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_8bit", "sgd"])
def test_a_decay_in_the_options_spares_biases_and_norms(optim, tmp_path):
    arguments, options = {"optim": optim, "weight_decay": 0}, {"weight_decay": 0.3, "lr": 0.5}
    opt = trainer_of(Trainer, tmp_path, arguments, optimizer_options=options).create_optimizer()
    assert [(g["weight_decay"], g["lr"]) for g in opt.param_groups] == [(0.3, 0.5), (0, 0.5)]


@pytest.mark.parametrize(
    ("optim", "kind"),
    [("adafactor", transformers.Adafactor), ("schedule_free_adamw", dt.ScheduleFreeAdamW)],
)
def test_other_values_of_optim_train_as_under_their_trainer(optim, kind, tmp_path):
    arguments = {"optim": optim, "warmup_steps": 3, "save_strategy": "no", "optim_args": "r=0.5"}
    ours, theirs = (trainer_of(trainer, tmp_path, arguments) for trainer in (Trainer, None))
    assert type(ours.create_optimizer()) is kind
    trained(ours), trained(theirs)
    assert ours.evaluate()["eval_loss"] == pytest.approx(theirs.evaluate()["eval_loss"], rel=1e-3)


def test_lion_needs_no_other_package_and_foreign_rules_refuse_our_options(tmp_path):
    opt = trainer_of(Trainer, tmp_path, {"optim": "lion_32bit"}).create_optimizer()
    assert (type(opt), opt.defaults["betas"], opt.defaults["lr"]) == (dt.Lion, (0.9, 0.999), 0.01)
    trainer = trainer_of(Trainer, tmp_path, {"optim": "adafactor"}, optimizer_options={"l1": 1})
    with pytest.raises(ValueError, match=r"optimizer_options .*Adafactor"):
        trainer.create_optimizer()


@pytest.mark.parametrize("name", ["_get_grad_norm", "_save_optimizer_and_scheduler"])
def test_a_renamed_private_method_is_an_error(name, tmp_path, monkeypatch):
    monkeypatch.delattr(transformers.Trainer, name)
    with pytest.raises(RuntimeError, match=f"needs Trainer.{name} here, which transformers"):
        trainer_of(Trainer, tmp_path)


@pytest.mark.parametrize("name", ["SOAP", "MuonAdamW", "Prodigy"])
def test_the_rules_that_take_fewer_steps_train_and_resume(name, tmp_path):
    def make():
        keywords = {"lr": 1.0, "d0": 1e-2} if name == "Prodigy" else {}
        return trainer_of(Trainer, tmp_path, optimizer_cls_and_kwargs=(getattr(dt, name), keywords))

    expected = trained(trainer := make())
    assert trainer.evaluate()["eval_loss"] < 2
    assert_close(trained(make(), tmp_path / "checkpoint-6"), expected, **EXACT)
    if name == "MuonAdamW":
        state, named = trainer.optimizer.state, trainer.model.named_parameters()
        layers = [key.split(".")[-2] for key, p in named if "momentum_buffer" in state[p]]
        assert layers == ["c_attn", "c_proj", "c_fc", "c_proj"]
