"""Writes v3.0 folders whose episodes lie in many files, which lerobot would take minutes for."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FPS = 10
SIDE = 16


def video_path(root, camera, number):
    return root / f"videos/{camera}/chunk-{number // 40:03d}/file-{number % 40:03d}.mp4"


def write_folder(root, lengths, cameras, data_files=None):
    """`cameras` has each episode's video file, for each camera. No video is written."""
    lengths = np.asarray(lengths)
    numbers = np.arange(len(lengths))
    data_files = numbers * 0 if data_files is None else np.asarray(data_files)
    episodes = {"episode_index": numbers, "length": lengths}
    episodes |= {"data/chunk_index": data_files * 0, "data/file_index": data_files}
    for camera, files in cameras.items():
        before = [lengths[:n][files[:n] == files[n]].sum() / FPS for n in numbers]
        episodes[f"videos/{camera}/chunk_index"] = files // 40
        episodes[f"videos/{camera}/file_index"] = files % 40
        episodes[f"videos/{camera}/from_timestamp"] = before
    _write(root / "meta/episodes/chunk-000/file-000.parquet", pa.table(episodes))
    _write(root / "meta/tasks.parquet", pa.table({"task_index": [0], "task": ["reach"]}))
    features = {camera: {"dtype": "video", "shape": [SIDE, SIDE, 3]} for camera in cameras}
    info = {"codebase_version": "v3.0", "fps": FPS, "features": features}
    (root / "meta/info.json").write_text(json.dumps(info))

    frames = np.concatenate([np.arange(length) for length in lengths])
    table = pa.table(
        {
            "timestamp": (frames / FPS).astype(np.float32),
            "frame_index": frames,
            "episode_index": numbers.repeat(lengths),
            "index": np.arange(len(frames)),
            "task_index": frames * 0,
        }
    )
    for number in np.unique(data_files):
        rows = table.filter(data_files.repeat(lengths) == number)
        _write(root / f"data/chunk-000/file-{number:03d}.parquet", rows)
    return root


def write_video(path, frames, grey):
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    picture = np.full((SIDE, SIDE, 3), grey, np.uint8)
    with av.open(str(path), "w") as file:
        stream = file.add_stream("mpeg4", FPS, width=SIDE, height=SIDE)
        for _ in range(frames):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        file.mux(stream.encode())


def _write(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)
