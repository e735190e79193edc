"""The Trainer tries whether a model keeps packed documents apart."""

import random

import pytest
import torch
import transformers

from evenfeed import ConfigError, Packed
from evenfeed.transformers import Trainer
from tests.frameworks.trainer_scenarios import arguments, language_model, outcome

TOKENS = torch.randint(3, 60, (6, 6), generator=torch.Generator().manual_seed(0))
SMALL = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
}
TEXT = {**SMALL, "num_key_value_heads": 2, "vocab_size": 64, "pad_token_id": 0, "eos_token_id": 2}
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


def rows():
    return Packed([{"input_ids": tokens} for tokens in TOKENS.tolist()], 19)


def causal(model_type, **options):
    config = transformers.AutoConfig.for_model(model_type, **TEXT, **options)
    return transformers.AutoModelForCausalLM.from_config(config)


def with_vision(model_type, text, vision):
    config = transformers.AutoConfig.for_model(
        model_type, text_config=TEXT | text, vision_config=vision
    )
    return transformers.AutoModelForImageTextToText.from_config(config)


def qwen(model_type, **vision):
    rope = {"rope_type": "default", "type": "default", "mrope_section": [2, 3, 3]}
    vision |= {"depth": 1, "hidden_size": 32, "num_heads": 2}
    return with_vision(model_type, {"rope_scaling": rope, "head_dim": 16}, vision)


def masked(model_type):
    config = transformers.AutoConfig.for_model(model_type, **TEXT)
    return transformers.AutoModelForMaskedLM.from_config(config)


def hybrid():
    return causal("lfm2", layer_types=["full_attention", "conv"])


def zeroed(model, *names):
    for name, parameter in model.named_parameters():
        if any(part in name for part in names):
            parameter.data.zero_()
    return model


APART = {
    "GPT-2": lambda: causal("gpt2", **NO_DROPOUT),
    "experts": lambda: causal("mixtral", num_local_experts=4),
    "LLaVA": lambda: with_vision(
        "llava", {"model_type": "llama"}, SMALL | {"model_type": "clip_vision_model"}
    ),
    "Qwen2-VL": lambda: qwen("qwen2_vl", embed_dim=32),
    "Qwen2.5-VL": lambda: qwen("qwen2_5_vl", intermediate_size=32, out_hidden_size=32),
    "Qwen3-VL": lambda: qwen(
        "qwen3_vl", intermediate_size=32, out_hidden_size=32, deepstack_visual_indexes=[]
    ),
}
MIXING = {
    "a hybrid": hybrid,
    "a hybrid whose convolution starts at zero": lambda: zeroed(hybrid(), "conv.conv"),
    "a hybrid whose output starts at zero": lambda: zeroed(hybrid(), "out_proj", "embed"),
    "a state-space layer": lambda: causal(
        "jamba", attn_layer_offset=1, attn_layer_period=2, num_experts=2, use_mamba_kernels=False
    ),
    "no positions": lambda: causal("bloom"),
    "an encoder": lambda: masked("distilbert"),
    "an encoder that counts positions from 1": lambda: masked("roberta"),
}


@pytest.mark.parametrize("name", APART)
def test_the_packed_loss_is_that_of_the_documents_alone(name, tmp_path):
    def trainer():
        torch.manual_seed(0)
        return Trainer(APART[name](), arguments(tmp_path, max_steps=1), train_dataset=rows())

    alone = trainer().model(input_ids=TOKENS, labels=TOKENS).loss.item()
    assert trainer().evaluate(rows())["eval_loss"] == pytest.approx(alone, abs=1e-5)
    assert trainer().train().training_loss == pytest.approx(alone, abs=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", MIXING)
def test_a_model_that_mixes_documents_is_an_error(name, dtype, tmp_path):
    torch.manual_seed(0)
    trainer = Trainer(MIXING[name]().to(dtype), arguments(tmp_path), train_dataset=rows())
    for run in (trainer.train, lambda: trainer.evaluate(rows())):
        with pytest.raises(ConfigError, match=r"would see each other.*keep_documents_apart=False"):
            run()


def test_mixing_can_be_accepted(tmp_path):
    args = arguments(tmp_path, max_steps=1)
    trainer = Trainer(hybrid(), args, train_dataset=rows(), keep_documents_apart=False)
    assert trainer.train().global_step == 1


def test_experts_in_bf16_and_a_request_for_a_cache_pass(tmp_path):
    model = causal("mixtral", num_local_experts=8, attention_dropout=0.5).bfloat16()
    trainer = Trainer(model, arguments(tmp_path, max_steps=1), train_dataset=rows())
    model.config.use_cache = True
    assert trainer.train().global_step == 1
    assert not model.config.use_cache


def test_the_trial_leaves_no_trace_in_the_training(tmp_path):
    def draw(module, _):
        drawn = random.random() + torch.rand(())
        if module.training:
            module.drawn += drawn

    def train(**options):
        model = zeroed(language_model(dropout=0.5), "o_proj")
        model.config.use_cache = False
        model.register_buffer("drawn", torch.tensor(0.0))
        model.register_forward_pre_hook(draw)
        args = arguments(tmp_path, max_steps=2)
        result = outcome(Trainer(model, args, train_dataset=rows(), **options))
        modes = [module.training for module in model.modules()]
        return result, model.drawn.item(), modes

    assert train() == train(keep_documents_apart=False)


def test_the_trial_goes_through_the_trainers_own_loss(tmp_path):
    class Forgets(Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(input_ids=inputs["input_ids"], labels=inputs["labels"]).loss

    class Masks(Trainer):
        def compute_loss(self, model, inputs, **_):
            segments = inputs.pop("segment_ids")
            mask = (segments[:, None, :, None] == segments[:, None, None, :]).tril()
            loss = model(**inputs, attention_mask=mask).loss
            losses.append(loss.item())
            return loss

    losses = []
    args = arguments(tmp_path, max_steps=1, remove_unused_columns=False)
    with pytest.raises(ConfigError, match="one document changed another"):
        Forgets(language_model(), args, train_dataset=rows()).train()
    Masks(language_model(), args, train_dataset=rows()).train()
    alone = language_model()(input_ids=TOKENS, labels=TOKENS).loss.item()
    assert losses == pytest.approx([alone], abs=1e-5)


def test_a_mask_that_a_transform_adds_is_found(tmp_path):
    def transform(row, _):
        return row | {"attention_mask": row["segment_ids"] > 0}

    options = {"train_dataset": rows(), "loader_options": {"transform": transform}}
    with pytest.raises(ConfigError, match="has an attention_mask"):
        Trainer(language_model(), arguments(tmp_path), **options).train()


def test_a_transform_may_make_the_mask_that_keeps_documents_apart(tmp_path):
    def transform(row, _):
        segments = torch.as_tensor(row["segment_ids"])
        return row | {"attention_mask": (segments[:, None] == segments).tril()[None]}

    options = {"train_dataset": rows(), "loader_options": {"transform": transform}}
    trainer = Trainer(language_model(), arguments(tmp_path, max_steps=1), **options)
    alone = language_model()(input_ids=TOKENS, labels=TOKENS).loss.item()
    assert trainer.train().training_loss == pytest.approx(alone, abs=1e-5)


class Reshaping(torch.nn.Module):
    """After the embedding, no layer sees the tokens in the shape of the batch."""

    def __init__(self, reshape, mixes):
        super().__init__()
        self.embed = torch.nn.Embedding(3, 8)
        self.head = torch.nn.Linear(8, 3)
        self.reshape = reshape
        self.mixes = mixes

    def forward(self, input_ids, position_ids):
        hidden = self.embed(input_ids)
        if self.mixes:
            hidden = hidden.cumsum(1)
        return {"loss": self.head(self.reshape(hidden)).mean()}


RESHAPES = {
    "rows joined": lambda hidden: hidden.flatten(0, 1),
    "time first": lambda hidden: hidden.transpose(0, 1),
    "a prompt put before": lambda hidden: torch.nn.functional.pad(hidden, (0, 0, 3, 0)),
}


@pytest.mark.parametrize("reshape", RESHAPES.values(), ids=RESHAPES)
def test_a_model_of_three_tokens_is_judged_in_any_layout(reshape, tmp_path):
    def train(mixes):
        data = Packed([{"input_ids": [1, 2, 0, 1]}] * 8, 8)
        args = arguments(tmp_path, max_steps=1)
        return Trainer(Reshaping(reshape, mixes), args, train_dataset=data).train()

    assert train(mixes=False).global_step == 1
    with pytest.raises(ConfigError, match="one document changed another"):
        train(mixes=True)


def test_a_model_that_cannot_be_tried_is_an_error(tmp_path):
    def require_full_rows(_, inputs):
        assert inputs[0].shape[1] == 19

    model = language_model()
    model.get_input_embeddings().register_forward_pre_hook(require_full_rows)
    with pytest.raises(ConfigError, match=r"could not be tried.*AssertionError"):
        Trainer(model, arguments(tmp_path), train_dataset=rows()).train()


def test_context_parallelism_is_refused(tmp_path, monkeypatch):
    from accelerate import ParallelismConfig

    trainer = Trainer(language_model(), arguments(tmp_path), train_dataset=rows())
    # An accelerator takes this only on several GPUs.
    monkeypatch.setattr(
        trainer.accelerator.state, "parallelism_config", ParallelismConfig(cp_size=2)
    )
    for get_loader in (trainer.get_train_dataloader, lambda: trainer.get_eval_dataloader(rows())):
        with pytest.raises(ConfigError, match="Context parallelism"):
            get_loader()
