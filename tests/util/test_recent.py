import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

from evenfeed.util.recent import Recent


def test_the_value_that_was_used_longest_ago_is_made_again():
    recent = Recent(2)
    made = []
    for key in "abacab":
        recent.recall(key, lambda key=key: made.append(key))
    assert made == ["a", "b", "c", "b"]


def test_copies_and_pickles_start_empty():
    recent = Recent(1)
    recent.recall("key", lambda: "old")
    for other in (copy.deepcopy(recent), pickle.loads(pickle.dumps(recent))):
        assert other.recall("key", lambda: "new") == "new"


def test_threads_that_share_one_get_the_values_of_their_own_keys():
    recent = Recent(2)
    keys = [number % 5 for number in range(5000)]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda key: recent.recall(key, lambda: key), keys)) == keys
