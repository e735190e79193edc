import pickle

import pytest

from evenfeed import EvenfeedError, Loader
from tests.support import ROOT


@pytest.mark.parametrize("read", [lambda data: data[0], lambda data: list(Loader(data, 2))])
def test_a_source_of_the_release_opens_and_says_to_build_it_again(read):
    """Version 0.2.0 pickled this `JsonLines`, whose file had two lines."""
    data = pickle.loads((ROOT / "tests/fixtures/json_lines-0.2.0.pickle").read_bytes())
    assert len(data) == 2
    with pytest.raises(EvenfeedError, match=r"pickled by evenfeed 0.2.0.*Build it again"):
        read(data)
