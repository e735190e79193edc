import multiprocessing

import pytest


@pytest.fixture
def engine(request):
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn" if request.param == "spawn" else before, force=True)
    yield {
        "inline": {},
        "threads": {"num_workers": 2, "worker_type": "thread"},
    }.get(request.param, {"num_workers": 2})
    multiprocessing.set_start_method(before, force=True)
