import pytest

from tests.jax import one_host, two_hosts
from tests.jax.hosts import checks_in, launch
from tests.support import run_script


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return launch(two_hosts, 2, tmp_path_factory.mktemp("two"))


@pytest.fixture(scope="module")
def one(tmp_path_factory, two):
    folder = tmp_path_factory.mktemp("one")
    (folder / "saved").symlink_to(two.folder / "saved")
    return launch(one_host, 1, folder)


@pytest.mark.parametrize("name", [check.__name__ for check in checks_in(two_hosts)])
def test_on_two_hosts(two, name):
    assert two[name] == [None, None]


@pytest.mark.parametrize("name", [check.__name__ for check in checks_in(one_host)])
def test_on_one_host(one, name):
    assert one[name] == [None]


@pytest.mark.slow
def test_workers_need_no_torch_no_fork_no_main_guard_and_no_accelerator(tmp_path):
    source = """
        import dataclasses, os, sys, warnings
        sys.modules["torch"] = None  # as if it were not installed
        os.environ.pop("JAX_PLATFORMS")
        import jax, jax.numpy as jnp, numpy as np
        from evenfeed.jax import DataLoader

        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_threefry_partitionable", False)
        print(jax.jit(lambda x: x + 1)(1))
        warnings.simplefilter("error")
        table = jnp.arange(64) * 2

        @dataclasses.dataclass
        class Sample:
            value: float
            platforms: str

        def look_up(id, context):
            noise = jax.random.uniform(jax.random.key(id), (2,))[1] + context.rng.random()
            return Sample(table[id] + noise, os.environ.get("JAX_PLATFORMS", ""))

        def run(workers):
            loader = DataLoader(range(64), 8, shuffle=True, transform=look_up, num_workers=workers)
            batches = [batch for batch, _ in loader.steps(2)]
            assert {type(batch) for batch in batches} == {Sample}
            return np.array([batch.value for batch in batches]), set(batches[-1].platforms)

        (alone, here), (spread, there) = run(0), run(2)
        print(np.array_equal(alone, spread), here, there, os.environ.get("JAX_PLATFORMS"))
    """
    assert run_script(tmp_path, source) == "2\nTrue {''} {'cpu'} None\n"
