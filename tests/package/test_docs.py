"""Every code block of the manual runs, every link leads somewhere, and every example works."""

import re
import textwrap
from pathlib import Path

import pytest

from support import run_python

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))


@pytest.mark.parametrize("page", [*filter(code_of, PAGES)], ids=lambda page: page.name)
def test_code_blocks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = f"{code_of(page)}\nprint('finished')"
    assert run_python(code, imports="", MPLBACKEND="agg").endswith("finished")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("compare", r"AdamW +0\.\d+ +0\.5\d+ +300 .*1\.00×\nSOAP +0\.\d+ +0\.5"),
        ("control", r"conditions hold.*\n6,003 variables, \d\d iterations, effort 0\.732"),
        ("digits", r"(?s)ISA: .*threads: (.*9[6-9]\.\d% +\d+ µs){6}"),
        ("jax_model", r"held-out accuracy 9[6-9]\.\d%"),
        ("lasso_path", r"alpha 0\.0\d+ keeps [7-9] of 10 features"),
        ("pixels", r"9,215 of 9,216 pixels were fitted.\n9[4-6]% are within"),
        ("portfolio", r"8\.00% .* 50\.0% +50\.0%"),
        ("svm", r"support vector 23: "),
        ("valley", r"minimum, condition number 2508"),
    ],
)
def test_examples(name, expected, tmp_path):
    arguments = [str(ROOT / "examples" / f"{name}.py"), str(tmp_path / "picture.png")]
    code = f"sys.argv = {arguments}; runpy.run_path(sys.argv[0], run_name='__main__')"
    assert re.search(expected, run_python(code, imports="import runpy, sys", MPLBACKEND="agg"))


def test_the_finetuning_example(tmp_path):
    """On a tiny model with a tokenizer of single characters, so that nothing is downloaded."""
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    letters = tokenizers.models.BPE({chr(code): code for code in range(128)}, [], unk_token="?")
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(letters))
    config = transformers.GPT2Config(vocab_size=128, n_positions=64, n_embd=64, n_layer=1, n_head=2)
    for part in (fast, transformers.GPT2LMHeadModel(config)):
        part.save_pretrained(tmp_path)
    arguments = [str(ROOT / "examples/finetune.py"), "--model", str(tmp_path), "--in-backward"]
    code = f"sys.argv = {arguments}; runpy.run_path(sys.argv[0], run_name='__main__')"
    losses = re.search(r"(\S+) before, (\S+) after", run_python(code, imports="import runpy, sys"))
    assert float(losses[2]) < float(losses[1]) - 0.2


@pytest.mark.parametrize(
    ("module", "package", "code"),
    [
        ("torch", "torch", "import downslope.torch"),
        ("sklearn", "scikit-learn", "ds.linear"),
        ("transformers", "transformers accelerate", "import downslope.torch.huggingface"),
        ("mpi4py", "mpi4py", "ds.distributed"),
        ("matplotlib", "matplotlib", "ds.minimize(np.square, 1).history.plot()"),
    ],
)
def test_a_missing_extra_is_named(module, package, code):
    done = run_python(f"import sys; sys.modules['{module}'] = None; {code}", check=False)
    assert done.stderr.endswith(f"pip install {package}\n")


PUBLIC_MODULES = ["", "schedules", "sets", "stop", "losses", "init", "diagnostics", "line_search"]


@pytest.mark.parametrize(
    "module", [*PUBLIC_MODULES, "linear", "optimize", "torch", "torch.huggingface", "distributed"]
)
def test_the_examples_in_docstrings(module):
    code = f"""
        module = __import__("importlib").import_module(f"downslope.{module}".rstrip("."))
        names = {{"np": np, "ds": ds}}
        if {module!r}.startswith("torch"):
            names |= {{"torch": __import__("torch"), "dt": ds.torch}}
        runner, finder = doctest.DocTestRunner(), doctest.DocTestFinder()
        for name in module.__all__:
            item = getattr(module, name)
            if callable(item) and item.__module__.startswith("downslope"):
                assert ">>>" in item.__doc__, name
                for example in finder.find(item, name, module=False, globs=names):
                    runner.run(example)
        print("failures:", runner.failures)
    """
    quiet = {"DS_ACCELERATOR": "cpu"}  # Or DeepSpeed, if it is installed, prints a warning.
    assert run_python(f"import doctest\n{textwrap.dedent(code)}", **quiet) == "failures: 0"
