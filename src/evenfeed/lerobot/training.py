"""What `lerobot_train` calls in place of its own two functions for datasets and loaders.

Unlike the rest of this package, this module needs lerobot and PyTorch.
"""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lerobot.common.train_utils import load_training_metadata
from lerobot.datasets import LeRobotDataset
from lerobot.datasets.factory import resolve_delta_timestamps
from lerobot.datasets.storage import load_dataset_metadata
from lerobot.datasets.utils import resolve_episode_indices
from lerobot.transforms import ImageTransforms
from lerobot.utils.constants import IMAGENET_STATS, TRAINING_STATE_DIR

from evenfeed.errors import ConfigError
from evenfeed.lerobot.dataset import Episodes, episodes
from evenfeed.lerobot.metadata import Metadata
from evenfeed.loader import Loader
from evenfeed.sources.ranges import Ranges
from evenfeed.step import Step
from evenfeed.torch import DataLoader


def make_train_eval_datasets(
    cfg: Any, *, by_file: bool = False
) -> tuple[Episodes, Episodes | None]:
    """The datasets of a `TrainPipelineConfig`. The second holds the episodes that are held out.

    `by_file` is that of `episodes`. LeRobot's checkpoints do not hold the order, so a script must
    resume with the value that it began with.
    """
    options = cfg.dataset
    if options.streaming or options.repo_type != "dataset" or "://" in str(options.root):
        raise ConfigError(
            "evenfeed reads a LeRobot dataset from a local folder. Download it, and pass "
            "--dataset.root without --dataset.streaming and --dataset.repo_type."
        )
    root, revision = _find_folder(options)
    meta = episodes(root, columns=[]).meta
    chosen = resolve_episode_indices(
        options.episodes, meta.total_episodes, options.exclude_episodes
    )
    if chosen is None:
        chosen = list(range(meta.total_episodes))
    if not by_file:
        # Every rank needs all files, and only the first to come here has to fetch them.
        _download_missing(options, meta, chosen)

    def open_episodes(indices: list[int], image_transforms: Any) -> Episodes:
        dataset = episodes(
            root,
            episodes=indices,
            delta_timestamps=resolve_delta_timestamps(cfg.trainable_config, meta, cfg.rename_map),
            tolerance_s=cfg.tolerance_s,
            return_uint8=True,
            depth_output_unit=options.depth_output_unit,
            image_transforms=image_transforms,
            by_file=by_file,
            **_dropped_frames(cfg),
        )
        dataset.meta.repo_id = options.repo_id
        dataset.meta.revision = revision
        dataset.meta.subfolder = options.subfolder
        if options.use_imagenet_stats:
            _use_imagenet_stats(dataset.meta)
        return dataset

    transforms = options.image_transforms
    runs_in_workers = transforms.enable and transforms.backend == "dataloader"
    augment = ImageTransforms(transforms) if runs_in_workers else None
    if not options.eval_split:
        return open_episodes(chosen, augment), None
    kept, held_out = _hold_out(meta, chosen, options.eval_split)
    _download_missing(options, meta, held_out)
    return open_episodes(kept, augment), open_episodes(held_out, None)


def make_dataloaders(
    cfg: Any, dataset: Episodes, eval_dataset: Episodes | None, step: int, parallel_dims: Any
) -> tuple[DataLoader[Any], DataLoader[Any] | None]:
    """Loaders that split themselves among the ranks. To resume, call the first one's `seek`."""
    world_size = parallel_dims.dp_world_size
    if cfg.resume and step > 0:
        _require_same_global_batch(cfg, world_size)
    options = {
        "global_batch_size": cfg.batch_size * world_size,
        "rank": parallel_dims.dp_rank,
        "world_size": world_size,
        "seed": cfg.seed or 0,
        "num_workers": cfg.num_workers,
    }
    if parallel_dims.device_type != "cpu":
        options["device"] = parallel_dims.device_type
    if cfg.num_workers:
        options["prefetch_factor"] = cfg.prefetch_factor
        options["persistent_workers"] = cfg.persistent_workers
        options["multiprocessing_context"] = cfg.dataloader_multiprocessing_context
    # The script knows no mask. Its last batch is short on one rank, and filled up on several.
    if world_size == 1:
        options["batch_transform"] = _without_filler
    loader: DataLoader[Any] = DataLoader(dataset, shuffle=True, **options)
    _download_missing(cfg.dataset, dataset.meta, dataset.episodes_for(loader))
    if eval_dataset is None:
        return loader, None
    if cfg.max_eval_samples > 0:
        return loader, DataLoader(_first_of_each_task(cfg, eval_dataset), **options)
    return loader, DataLoader(eval_dataset, **options)


def _hub_options(options: Any) -> dict[str, Any]:
    return {"revision": options.revision, "subfolder": options.subfolder}


def _dropped_frames(cfg: Any) -> dict[str, Any]:
    names = ("drop_n_first_frames", "drop_n_last_frames")
    return {name: getattr(cfg.trainable_config, name, 0) for name in names}


def _find_folder(options: Any) -> tuple[Path, str | None]:
    """The folder and its revision. LeRobot downloads its metadata if that is not there yet."""
    if options.root is not None:
        root = Path(options.root, options.subfolder or "")
        if (root / "meta/info.json").exists():
            return root, options.revision
    meta = load_dataset_metadata(options.repo_id, options.root, **_hub_options(options))
    return meta.root, meta.revision


def _download_missing(options: Any, meta: Metadata, rows: list[int]) -> None:
    folder = meta.folders[0]
    if folder.version != "v3.0":
        return
    paths = {folder.data_file(row) for row in rows}
    paths |= {folder.video(row, key).path for row in rows for key in folder.videos}
    if not all(path.exists() for path in paths):
        LeRobotDataset(options.repo_id, options.root, rows, **_hub_options(options))


def _use_imagenet_stats(meta: Metadata) -> None:
    for key in meta.camera_keys:
        if key not in meta.depth_keys:
            stats: dict[str, Any] = meta.stats.setdefault(key, {})
            for name, values in IMAGENET_STATS.items():
                stats[name] = torch.tensor(values, dtype=torch.float32)


def _hold_out(meta: Metadata, chosen: list[int], share: float) -> tuple[list[int], list[int]]:
    """As in LeRobot, the last episodes of each task are held out."""
    tasks = meta.episodes["tasks"]
    by_task = defaultdict(list)
    for episode in chosen:
        by_task[tasks[episode][0] if tasks[episode] else ""].append(episode)
    kept = []
    held_out = []
    for of_task in by_task.values():
        cut = len(of_task) - math.ceil(len(of_task) * share)
        kept += of_task[:cut]
        held_out += of_task[cut:]
    if not kept:
        raise ConfigError(f"eval_split={share} holds out all {len(chosen)} episodes. Lower it.")
    return kept, held_out


def _first_of_each_task(cfg: Any, dataset: Episodes) -> Ranges:
    """As in LeRobot, the tasks share `max_eval_samples` equally."""
    indices_only = episodes(
        dataset.root, columns=[], episodes=dataset.episode_indices, **_dropped_frames(cfg)
    )
    tasks = Loader(indices_only, len(indices_only), distributed=False).peek()["task_index"]
    distinct = np.unique(tasks)
    per_task = max(cfg.max_eval_samples // len(distinct), 1)
    ids = np.sort(np.concatenate([np.flatnonzero(tasks == task)[:per_task] for task in distinct]))
    return Ranges(dataset, ids.tolist(), (ids + 1).tolist())


def _require_same_global_batch(cfg: Any, world_size: int) -> None:
    saved = load_training_metadata(cfg.checkpoint_path / TRAINING_STATE_DIR)
    before = (saved["batch_size"] or cfg.batch_size) * (saved["dp_world_size"] or world_size)
    now = cfg.batch_size * world_size
    if before == now:
        return
    remedy = f"Pass --batch_size={before // world_size}."
    if before % world_size:
        remedy = f"Resume on a number of ranks that divides {before}."
    raise ConfigError(
        f"The checkpoint's steps have {before} samples over all ranks, and this run's would have "
        f"{now}, so samples would repeat or go missing. {remedy}"
    )


def _without_filler(batch: dict[str, Any], step: Step) -> dict[str, Any]:
    """The real rows of a batch come first."""
    real = int(step.mask.sum())
    return {key: column[:real] for key, column in batch.items()}
