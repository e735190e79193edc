"""Seeking through the index of packets finds the frames that decoding from the start does."""

import gc

import av
import numpy as np
import psutil
import pytest

from evenfeed.lerobot import episodes, video
from evenfeed.sources.files.cache import Cache
from tests.lerobot.support import assert_equal, everything, recorded

QUIET = "log-level=none"
ENCODINGS = {
    "h264 short": ("mp4", "libx264", {"g": "2"}),
    "h264": ("mp4", "libx264", {"g": "12"}),
    "h264 open": ("mp4", "libx264", {"g": "12", "x264-params": "open-gop=1:b-adapt=0"}),
    "h264 refresh": ("mp4", "libx264", {"g": "8", "x264-params": "intra-refresh=1"}),
    "h264 matroska": ("mkv", "libx264", {"g": "12"}),
    "hevc short": ("mp4", "libx265", {"g": "2", "x265-params": QUIET}),
    "hevc open": ("mp4", "libx265", {"g": "12", "x265-params": QUIET}),
    "av1": ("mp4", "libsvtav1", {"g": "12", "preset": "12"}),
}


def write(path, codec="libx264", options=None, *, seed=0, first=0, colour_range=0):
    """Returns the frames as a player shows them. Those before time 0 are cut by an edit list."""
    texture = np.random.default_rng(seed).integers(0, 256, (16, 30, 3), np.uint8)
    texture = texture.repeat(4, 0).repeat(4, 1)
    with av.open(path, "w") as file:
        stream = file.add_stream(codec, 25, options, width=64, height=64)
        stream.codec_context.color_range = colour_range
        for number in range(40):
            frame = av.VideoFrame.from_ndarray(texture[:, number : number + 64].copy())
            frame.pts = first + number
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    with av.open(path) as file:
        return np.array([frame.to_ndarray(format="rgb24") for frame in file.decode()])


@pytest.fixture
def decoders(tmp_path):
    return video.Decoders(Cache(str(tmp_path / "indexes")))


def read(decoders, path, frames, tolerance=1e-4):
    found = {}
    for places, pixels in decoders.frames_at(path, np.array(frames) / 25, tolerance, "rgb24"):
        found |= dict.fromkeys(places, pixels.copy())
    return np.array([found[place] for place in range(len(frames))])


@pytest.mark.parametrize(("suffix", "codec", "options"), ENCODINGS.values(), ids=ENCODINGS)
def test_any_frames_are_found(tmp_path, decoders, suffix, codec, options):
    if codec not in av.codecs_available:
        pytest.skip(f"this PyAV cannot write {codec}")
    path = tmp_path / f"video.{suffix}"
    expected = write(path, codec, options)
    rng = np.random.default_rng(0)
    for frames in [*rng.permutation(40)[:, None], *rng.integers(0, 40, (8, 5)), range(40)]:
        assert np.array_equal(read(decoders, path, frames), expected[frames])


def test_frames_that_an_edit_list_hides_are_not_counted(tmp_path, decoders):
    path = tmp_path / "video.mp4"
    expected = write(path, first=-3)
    assert len(expected) == 37
    assert np.array_equal(read(decoders, path, [36, 0, 1]), expected[[36, 0, 1]])


def test_the_nearest_frame_within_the_tolerance_is_taken(tmp_path, decoders):
    path = tmp_path / "video.mp4"
    expected = write(path)
    assert np.array_equal(read(decoders, path, [-0.4, 3.4, 3.6, 41], 0.1), expected[[0, 3, 4, 39]])
    with pytest.raises(OSError, match=r"no frame within 0\.1 s of 1\.6800 s.*tolerance_s"):
        read(decoders, path, [42], 0.1)


def test_files_share_a_decoder_only_if_it_gives_each_its_own_frames(tmp_path, decoders):
    variants = [{}, {"seed": 1}, {"colour_range": 2}, {"options": {"x264-params": "cabac=0"}}]
    expected = [write(tmp_path / f"{n}.mp4", **variant) for n, variant in enumerate(variants)]
    for frame in (20, 21):
        for n, frames in enumerate(expected):
            assert np.array_equal(read(decoders, tmp_path / f"{n}.mp4", [frame])[0], frames[frame])


def test_parameter_sets_in_one_files_packets_do_not_reach_another(tmp_path, decoders):
    """Joining recordings gives a file with the first one's header, and the others' in packets."""
    expected = write(tmp_path / "a.mp4", options={"crf": "30"})
    joined = tmp_path / "b.mp4"
    write(joined, options={"crf": "33", "x264-params": "repeat-headers=1"})
    with av.open(tmp_path / "a.mp4") as a, av.open(joined) as b:
        first, own = (file.streams.video[0].codec_context.extradata for file in (a, b))
    assert len(first) == len(own)
    joined.write_bytes(joined.read_bytes().replace(own, first))
    read(decoders, joined, [3])
    assert np.array_equal(read(decoders, tmp_path / "a.mp4", [3])[0], expected[3])


def test_an_index_is_made_once_for_each_version_of_a_file(tmp_path, decoders):
    path = tmp_path / "video.mp4"
    write(path)
    read(decoders, path, [5])
    (entry,) = (tmp_path / "indexes").iterdir()
    made = entry.stat().st_ino
    read(video.Decoders(Cache(str(tmp_path / "indexes"))), path, [5])
    assert [each.stat().st_ino for each in (tmp_path / "indexes").iterdir()] == [made]
    expected = write(path, seed=1)
    assert np.array_equal(read(decoders, path, [5])[0], expected[5])


def test_a_container_that_splits_its_packets_is_refused(tmp_path, decoders):
    write(tmp_path / "video.ts")
    with pytest.raises(OSError, match="Copy the stream to an MP4 file"):
        read(decoders, tmp_path / "video.ts", [5])


@pytest.mark.parametrize(("most", "count"), [(1, 1), (16, 2)])
def test_few_decoders_stay_open(root, monkeypatch, most, count):
    def open_videos():
        return sum(file.path.startswith(f"{root}/") for file in psutil.Process().open_files())

    monkeypatch.setattr(video, "_OPEN_DECODERS", most)
    dataset = episodes(root)
    assert_equal(everything(dataset), recorded(root, "plain"), np.arange(24))
    assert open_videos() == count
    del dataset
    gc.collect()
    assert open_videos() == 0
