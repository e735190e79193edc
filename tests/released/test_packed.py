import json

import pytest

from evenfeed import StateError
from tests.released import packed
from tests.support import flat

SAVED = json.loads((packed.FIXTURE / "states.json").read_text())


@pytest.mark.parametrize("name", SAVED)
def test_states_go_on_over_split_conversations_and_documents_that_fail(name, tmp_path):
    loader = packed.loaders(tmp_path, packed.FAILED, overflow="split")[name]
    loader.load_state_dict(SAVED[name]["state"])
    rest = SAVED[name]["rest"]
    if name != "chats":
        rest = [[row for row in step if row[0] not in packed.FAILED] for step in rest]
    # A mixture deals each step's rows to the ranks in another order than it did then.
    arrange = sorted if name == "mix" else list
    assert flat(map(arrange, packed.rest_of(loader))) == flat(map(arrange, rest))


@pytest.mark.parametrize("name", ["text", "mix"])
def test_a_state_is_refused_once_its_failed_documents_pass(name, tmp_path):
    with pytest.raises(StateError):
        packed.loaders(tmp_path, overflow="split")[name].load_state_dict(SAVED[name]["state"])
