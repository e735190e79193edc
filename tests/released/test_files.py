import json
import shutil

import pytest

from evenfeed.sources.files.json_lines import JsonLinesFormat
from evenfeed.sources.files.parquet import ParquetFormat
from tests.files.conftest import default_caches_are_scratch  # noqa: F401
from tests.released import files
from tests.support import flat, take


# The fixture has files of several formats in one folder.
@pytest.mark.filterwarnings("ignore:.*are left out")
@pytest.mark.parametrize("name", ["files-v1"])
@pytest.mark.parametrize("has_index", [True, False])
def test_states_continue_with_the_same_samples_and_draws(name, has_index, tmp_path, monkeypatch):
    fixture = files.FIXTURES / name
    if has_index:
        shutil.copytree(fixture / "indexes", tmp_path / "indexes")
        # Tar files and tokens without a header are scanned again, for faults that were missed.
        for kind in (JsonLinesFormat, ParquetFormat):
            monkeypatch.setattr(kind, "index", None)
    sources = files.sources(files.filesystem_of(fixture), tmp_path)
    for kind, saved in json.loads((fixture / "states.json").read_text()).items():
        loader = files.loader_of(sources[kind])
        loader.load_state_dict(saved["state"])
        if kind != "mix":
            assert take(loader.forever(), 4) == saved["next"], kind
            continue
        # The sources take turns by another rule now, and each must go on as it would have.
        # A step's rows are sorted by lane, so only steps of one row show a source's own order.
        loader = files.loader_of(sources[kind], 1)
        loader.load_state_dict(saved["state"], resize=True)
        found = by_source(sources[kind], take(loader.forever(), 36))
        for source, rows in by_source(sources[kind], saved["next"]).items():
            assert sorted(found[source][: len(rows)]) == sorted(rows)


def by_source(mix, batches):
    rows = flat(batches)
    return {name: [row for row in rows if mix.source_of(row[0]) == name] for name in mix.sources}
