"""Train a tiny wav2vec2 on speech in two languages, in batches of similar duration.

    python examples/speech_by_duration.py

One language is in tar shards and the other in Parquet. The script writes both, with a tone for each
letter. It needs the `files` and `transformers` extras. All before `make_clip` is the part to
copy.
"""

import io
import json
import tarfile
import tempfile
import wave
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.nn.functional import ctc_loss
from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

import evenfeed
from evenfeed.torch import DataLoader

RATE = 4000
LETTERS = "_abcdef"  # The first is the blank of CTC.


def decode(sample: dict, context: evenfeed.Context) -> dict:
    """A tar file's sample has its text in a member, and Parquet's in a column."""
    text = json.loads(sample["json"])["text"] if "json" in sample else sample["text"]
    with wave.open(io.BytesIO(sample["wav"])) as audio:
        waveform = np.frombuffer(audio.readframes(audio.getnframes()), np.int16)
    labels = [LETTERS.index(letter) for letter in text]
    return {"input_values": waveform.astype(np.float32) / 2**15, "labels": np.array(labels)}


def speech_loader(folder: Path) -> DataLoader:
    english = evenfeed.Tar(folder / "en-*.tar", cache_dir=folder / "cache")
    swahili = evenfeed.Parquet(folder / "sw.parquet", cache_dir=folder / "cache")
    mix = evenfeed.Mix({"en": english, "sw": swahili}, {"en": 0.7, "sw": 0.3}, num_samples=600)
    # If all sources have one name for the column, give the budget that name instead.
    seconds = np.concatenate([english.column("json.duration"), swahili.column("duration")])
    budget = evenfeed.TokenBudget(seconds, 5.0, num_buckets=4, rows_multiple_of=4)
    return DataLoader(
        mix, batching=budget, transform=decode, collate_fn=evenfeed.Pad(0), shuffle=True, seed=0
    )


def clip_losses(model: Wav2Vec2ForCTC, batch: dict) -> torch.Tensor:
    """The model's own loss is one sum, from which filler could not be left out."""
    logits = model(batch["input_values"], batch["attention_mask"]).logits
    frames = batch["attention_mask"].sum(1)
    for kernel, stride in zip(model.config.conv_kernel, model.config.conv_stride, strict=True):
        frames = (frames - kernel) // stride + 1
    is_letter = batch["labels"] >= 0
    scores = logits.log_softmax(-1).transpose(0, 1)
    return ctc_loss(scores, batch["labels"][is_letter], frames, is_letter.sum(1), reduction="none")


def train(loader: DataLoader) -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    features = {"conv_dim": (32, 32), "conv_kernel": (40, 4), "conv_stride": (20, 4)}
    config = Wav2Vec2Config(
        vocab_size=len(LETTERS),
        num_attention_heads=2,
        num_conv_pos_embeddings=4,
        feat_extract_norm="layer",
        mask_time_prob=0,
        **sizes,
        **features,
    )
    model = Wav2Vec2ForCTC(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    languages: Counter[str] = Counter()
    for batch, step in loader.steps():
        losses = clip_losses(model, batch)
        loss = (losses * step.mask).sum() / step.global_tokens
        (loss * step.loss_scale).backward()
        optimizer.step()
        optimizer.zero_grad()
        languages.update(loader.dataset.source_of(step.ids[step.mask]))
        if step.update % 10 == 0 or step.is_last:
            print(f"{step.global_size} clips of up to {step.spec:.2f} s: loss {loss:.2f} a second")
    print(f"Clips by language: {dict(sorted(languages.items()))}")


def make_clip(rng: np.random.Generator, letters: str) -> dict:
    text = "".join(rng.choice(list(letters), rng.integers(2, 9)))
    times = np.arange(int(RATE * rng.uniform(0.06, 0.08))) / RATE
    tones = [np.sin(2 * np.pi * 250 * LETTERS.index(letter) * times) for letter in text]
    waveform = (np.concatenate(tones * np.hanning(len(times))) * 2**14).astype(np.int16)
    stored = io.BytesIO()
    with wave.open(stored, "wb") as audio:
        audio.setparams((1, 2, RATE, 0, "NONE", ""))
        audio.writeframes(waveform.tobytes())
    return {"wav": stored.getvalue(), "text": text, "duration": len(waveform) / RATE}


def write_corpus(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for shard in range(4):
        with tarfile.open(folder / f"en-{shard}.tar", "w") as tar:
            for number in range(50):
                clip = make_clip(rng, "abcd")
                members = {"wav": clip.pop("wav"), "json": json.dumps(clip).encode()}
                for suffix, content in members.items():
                    member = tarfile.TarInfo(f"{shard}-{number}.{suffix}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))
    clips = [make_clip(rng, "cdef") for _ in range(60)]
    pq.write_table(pa.Table.from_pylist(clips), folder / "sw.parquet", row_group_size=20)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(Path(folder))
        train(speech_loader(Path(folder)))


if __name__ == "__main__":
    main()
