"""Has lerobot 0.7 write a tiny dataset with depth and language, and record what it reads back.

python -m tests.lerobot.write_sensors FOLDER
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

LENGTHS, FPS, SIZE = (7, 5), 10, 64
RGB, DEPTH = "observation.images.rgb", "observation.images.depth"
# These two are depth images, which were recorded in these units.
METRES, MILLIMETRES = "observation.images.metres", "observation.images.millimetres"
LANGUAGE = ("language_persistent", "language_events")
READINGS = {
    "plain": {},
    "other": {
        "depth_output_unit": "m",
        "return_uint8": True,
        "delta_timestamps": {DEPTH: [-0.1, 0.0], METRES: [0.0, 0.2], RGB: [0.0, 0.0, 0.1]},
    },
}


def frame(index):
    # The top left corner of frame 7 is 1,600 mm away in the video, and 1.5 m in the image.
    ramp = np.arange(SIZE)[None, :, None] + np.zeros((SIZE, SIZE, 1))
    return {
        "action": np.array([index, -index], np.float32),
        RGB: (ramp + np.array([16 * index, 180 - 16 * index, 60])).astype(np.uint8),
        DEPTH: (900 + 100 * index + 140 * ramp).astype(np.uint16),
        METRES: (0.8 + 0.1 * index + ramp[:4, :6] / 7).astype(np.float32),
        MILLIMETRES: (333 * index + 9001 * ramp[:4, :6]).astype(np.uint16),
    }


def record(root):
    from lerobot.datasets import LeRobotDataset

    features = {}
    for key, value in frame(0).items():
        dtype = {"action": "float32", RGB: "video", DEPTH: "video"}.get(key, "image")
        names = None if key == "action" else ["height", "width", "channels"]
        features[key] = {"dtype": dtype, "shape": value.shape, "names": names}
        if key in (DEPTH, METRES, MILLIMETRES):
            features[key]["info"] = {"is_depth_map": True}
    dataset = LeRobotDataset.create("local/sensors", FPS, features, root)
    for episode, length in enumerate(LENGTHS):
        for index in range(sum(LENGTHS[:episode]), sum(LENGTHS[:episode]) + length):
            dataset.add_frame(frame(index) | {"task": ["reach", "wave"][episode]})
        dataset.save_episode()
    dataset.finalize()
    shutil.rmtree(root / "images", ignore_errors=True)


def annotate(root):
    from lerobot.annotations.steerable_pipeline.reader import iter_episodes
    from lerobot.annotations.steerable_pipeline.staging import EpisodeStaging
    from lerobot.annotations.steerable_pipeline.writer import LanguageColumnsWriter, speech_atom
    from lerobot.datasets.language import language_feature_info

    records = list(iter_episodes(root))
    with tempfile.TemporaryDirectory() as folder:
        for episode in records:
            times = episode.frame_timestamps
            subtask = {"role": "assistant", "style": "subtask", "tool_calls": None}
            steps = range(episode.episode_index + 1)
            plan = [subtask | {"content": f"étape {n}", "timestamp": 0.3 * n} for n in steps]
            staging = EpisodeStaging(Path(folder), episode.episode_index)
            staging.write("plan", plan)
            staging.write("interjections", [speech_atom(times[2], "Got it.")])
        LanguageColumnsWriter().write_all(records, Path(folder), root)
    info = json.loads((root / "meta/info.json").read_text())
    info["features"] |= language_feature_info()
    (root / "meta/info.json").write_text(json.dumps(info, indent=4))


def main(folder):
    from lerobot.datasets import LeRobotDataset

    root = folder / "sensors"
    shutil.rmtree(root, ignore_errors=True)
    record(root)
    annotate(root)
    recorded = {}
    for name, options in READINGS.items():
        dataset = LeRobotDataset("local/sensors", root, video_backend="torchcodec", **options)
        samples = [dataset[index] for index in range(len(dataset))]
        for key in samples[0]:
            values = [json.dumps(s[key]) if key in LANGUAGE else s[key] for s in samples]
            recorded[f"{name}/{key}"] = np.array(values)
        for key, stats in dataset.meta.stats.items():
            recorded |= {f"{name} stats/{key}/{kind}": array for kind, array in stats.items()}
    np.savez_compressed(folder / "sensors.npz", **recorded)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
