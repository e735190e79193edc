"""Every call that the release took is still taken. Additions are free."""

import pytest

from tests.released import signatures
from tests.released.golden import recorded

pytestmark = pytest.mark.xdist_group("frameworks")  # That process has imported them already.


def test_public_names(tmp_path):
    instances = signatures.examples(tmp_path)
    released = recorded("signatures.json")
    changes = {name: signatures.changes(name, released[name], instances) for name in released}
    assert {name: found for name, found in changes.items() if found} == {}


@pytest.mark.parametrize("command", ["audit", "plan"])
def test_flags(command):
    released, now = recorded("commands.json")[command], signatures.commands()[command]
    for flag, old in released.items():
        assert flag in now
        assert set(old["choices"] or ()) <= set(now[flag]["choices"] or old["choices"] or ()), flag
        assert now[flag]["required"] <= old["required"], flag
        for name in ("nargs", "default", "const"):
            assert now[flag][name] == old[name], flag
    assert [flag for flag in now if flag not in released and now[flag]["required"]] == []


@pytest.mark.parametrize(
    ("new", "breaks"),
    [
        (lambda a, b=1, *, c=2: None, False),
        (lambda a, b=1, d=0, *, e=0, c=2, **rest: None, False),
        (lambda a=0, b=1, *, c=2: None, False),
        (lambda a, d=0, b=1, *, c=2: None, True),
        (lambda a, b=1, *, c=2, d: None, True),
        (lambda a, b=1, *, c=3: None, True),
        (lambda a, b, *, c=2: None, True),
        (lambda a, *, b=1, c=2: None, True),
        (lambda z, b=1, *, c=2: None, True),
        (lambda a, b=1: None, True),
    ],
)
def test_only_additions_pass(new, breaks):
    old = signatures.parameters(lambda a, b=1, *, c=2: None)
    assert signatures.breaks_calls(old, signatures.parameters(new)) == breaks
