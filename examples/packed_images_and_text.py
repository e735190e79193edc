"""Train a tiny LLaVA on packed rows, in which some documents have images and some have none.

    python examples/packed_images_and_text.py

The script needs the `transformers` extra and Pillow. For a real model, take the processor and the
model `from_pretrained`, and keep `encode` and `train`.
"""

import tokenizers
import torch
import transformers
from PIL import Image

import evenfeed
from evenfeed.torch import DataLoader

COLOURS = ["red", "green", "blue"]
WORDS = ["<pad>", "<image>", "is", "and", "are", "colours", *COLOURS]


def make_samples() -> list[dict]:
    samples = [{"text": "red and green and blue are colours", "images": None}]
    for number, colour in enumerate(COLOURS):
        image = Image.new("RGB", (20 + number, 30), colour)
        samples.append({"text": f"<image> is {colour}", "images": [image]})
        samples.append({"text": f"<image> and <image> are {colour}", "images": [image, image]})
    return samples * 4


def make_processor() -> transformers.LlavaProcessor:
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", additional_special_tokens=["<image>"]
    )
    images = transformers.CLIPImageProcessor(size=16, crop_size=16)
    return transformers.LlavaProcessor(images, tokenizer, patch_size=8)


def make_model() -> transformers.LlavaForConditionalGeneration:
    torch.manual_seed(0)
    small = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(vocab_size=len(WORDS), num_hidden_layers=1, **small),
        vision_config=transformers.CLIPVisionConfig(
            image_size=16, patch_size=8, num_hidden_layers=2, **small
        ),
        image_token_index=WORDS.index("<image>"),
    )
    return transformers.LlavaForConditionalGeneration(config)


def train(model, processor, samples: list[dict], epochs: int) -> list[float]:
    def encode(sample: dict) -> dict:
        inputs = processor(text=sample["text"], images=sample["images"], return_tensors="np")
        inputs["completion_mask"] = inputs["input_ids"] != processor.image_token_id
        return inputs

    rows = evenfeed.Packed(samples, 32, tokens=encode, carry=["pixel_values"])
    loader = DataLoader(rows, global_batch_size=4, last_batch="pad", shuffle=True, seed=0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.005)
    losses = []
    for batch, step in loader.steps(epochs=epochs):
        # input_ids is [rows, 32], and pixel_values is [images in all rows, 3, 16, 16].
        del batch["segment_ids"]
        batch["labels"][~step.mask] = -100
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> None:
    model = make_model()
    processor = make_processor()
    losses = train(model, processor, make_samples(), epochs=30)
    print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}")
    for colour in COLOURS:
        image = Image.new("RGB", (25, 25), colour)
        logits = model(**processor(text="<image> is", images=image, return_tensors="pt")).logits
        print(f"A {colour} image is {WORDS[logits[0, -1].argmax()]}")


if __name__ == "__main__":
    main()
