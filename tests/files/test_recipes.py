"""A function's fingerprint changes with all that decides its tokens, and with nothing else."""

import os
import subprocess
import sys
import types

import pytest

from evenfeed.sources.recipes import Unknowable, fingerprint

PROGRAM = """
import argparse, functools, re
import numpy as np
import helpers

args = argparse.Namespace(most=10, rank=0)
STOP = {"a", "b"}
PATTERN = re.compile("x+")
RULES = {"first": 1, "second": 2}
TABLE = np.arange(5000)
SEEN = ["earlier"]
sample = "what a loop has left"

@functools.cache
def clean(text, end="."):
    SEEN.append(text)
    return PATTERN.sub("", text) + end

class Base:
    def weigh(self):
        return 7

class Scorer(Base):
    least = 0.8

    def __init__(self, bonus):
        self.bonus = bonus

    def __getstate__(self):
        return {}

    def __call__(self, sample):
        return sample["score"] + self.bonus + self.weigh() >= self.least

class Module:
    def __init__(self):
        self.scorer = Scorer(0.25)
        self.learning_rate = 0.001

    @property
    def start(self):
        return [101]

    def tokens(self, sample):  # A comment.
        words = [word for word in clean(sample["text"]).split() if word not in STOP]
        ids = [TABLE[helpers.number(word)] for word in words if word in RULES][: args.most]
        return self.start + ids * self.scorer(sample)

def ending(function, end):
    return lambda sample, *, times=3: function(sample) + [end] * times

tokens = functools.partial(ending(Module().tokens, 102), times=4)
"""
HELPERS = "def number(word): return len(word) + OFFSET\nOFFSET = 50\nUNUSED = 60"


@pytest.fixture
def of_program(monkeypatch):
    def run(old="", new=""):
        assert old in PROGRAM + HELPERS
        for name, source in {"helpers": HELPERS, "program": PROGRAM}.items():
            module = types.ModuleType(name)
            monkeypatch.setitem(sys.modules, name, module)
            exec(source.replace(old, new), vars(module))
        return fingerprint(module.tokens)

    return run


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (">= self", "> self"),
        ("most=10", "most=11"),
        ('"b"}', '"c"}'),
        ("x+", "y+"),
        ('"first": 1, "second": 2', '"second": 2, "first": 1'),
        ("np.arange(5000)", "np.arange(5000); TABLE[2500] = 0"),
        ('end="."', 'end="!"'),
        ("return 7", "return 8"),
        ("0.8", "0.85"),
        ("0.25", "0.5"),
        ("101", "100"),
        ("102", "103"),
        ("times=3", "times=2"),
        ("times=4", "times=5"),
        ("len(word)", "hash(word)"),
        ("OFFSET = 50", "OFFSET = 51"),
    ],
)
def test_whatever_the_function_uses_counts(of_program, old, new):
    assert of_program(old, new) != of_program()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("rank=0", "rank=1"),
        ("earlier", "later"),
        ("0.001", "0.002"),
        ("UNUSED = 60", "UNUSED = 61"),
        ("what a loop has left", "something else"),
        ("# A comment.", "\n\n"),
    ],
)
def test_what_it_does_not_use_does_not(of_program, old, new):
    assert of_program(old, new) == of_program()


@pytest.mark.parametrize(
    ("new", "reason"),
    [
        ("import os; return os.environ['N']", "uses environ in Base.weigh"),
        ("return open('n.txt').read()", "uses open"),
        ("return np.load('n.npy')", "uses load"),
        ("return np.Tokenizer.from_pretrained('a')", "uses from_pretrained"),
        ("import helpers; return helpers.OFFSET", "the module helpers"),
        ("return getattr(helpers, 'OFFSET')", "the module helpers"),
    ],
)
def test_what_comes_from_outside_cannot_be_known(of_program, new, reason):
    with pytest.raises(Unknowable, match=reason):
        of_program("return 7", new)


WITH_TOKENIZERS = """
import functools, sys
import regex, transformers
from evenfeed.sources.recipes import fingerprint

fast = transformers.AutoTokenizer.from_pretrained(sys.argv[1], model_max_length=4)
slow = transformers.ByT5Tokenizer()
WORDS = {"one", "two", "three", "four"}
LETTERS = regex.compile("[a-z]+")

def plain(text):
    return fast(LETTERS.sub("", text) * (text not in WORDS))["input_ids"] + [fast.eos_token_id]

def given(text, tokenizer):
    return tokenizer(text, truncation=True, max_length=3, padding="max_length")

functions = [plain, fast.encode, lambda text: slow(text), functools.partial(given, tokenizer=fast)]
print(*map(fingerprint, functions))
for function in functions:
    function("1 2 3 4 5 6 7 8 9")
print(*map(fingerprint, functions))
fast.add_tokens(["new"])
slow.add_tokens(["new"])
print(*map(fingerprint, functions))
"""


@pytest.mark.slow
def test_a_tokenizer_counts_by_its_contents_in_every_process(tmp_path):
    from tests.frameworks.trainer_scenarios import tokenizer

    tokenizer().save_pretrained(tmp_path)
    command = [sys.executable, "-c", WITH_TOKENIZERS, tmp_path]
    runs = [
        subprocess.Popen(command, env=os.environ | {"PYTHONHASHSEED": seed}, stdout=subprocess.PIPE)
        for seed in "12"
    ]
    first, second = (run.communicate()[0] for run in runs)
    assert first == second
    fresh, used, extended = map(bytes.split, first.splitlines())
    assert fresh == used
    assert len({*fresh, *extended}) == 8
