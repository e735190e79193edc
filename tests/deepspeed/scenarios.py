"""Each framework trains one model under real DeepSpeed, on CPU ranks that talk through gloo."""

import os
import warnings

import deepspeed
import lightning
import torch
import transformers
from accelerate import Accelerator, DeepSpeedPlugin, DistributedType, PartialState
from accelerate.state import AcceleratorState, GradientState
from lightning.fabric import strategies as fabric_strategies
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

from evenfeed import EvenfeedWarning
from evenfeed.torch import DataLoader
from evenfeed.transformers import Trainer
from tests.distributed.launch import run_scenarios, shared_folder
from tests.docs.blocks import blocks_of
from tests.support import ROOT

UPDATE = 8
MICRO_BATCHES = 2
EPOCHS = 2
RATE = 0.1
DEVICES = [torch.device("cpu", rank) for rank in range(2)]
# The last step of an epoch has 5 samples or 1, so a rank and a micro-batch may have filler alone.
RUNS = [(stage, length) for stage in (0, 2, 3) for length in (21, 17)]


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([0.5, -0.5]))

    def forward(self, x):
        losses = (x @ self.weight - x[:, 0].sin()).square()
        return {"loss": losses.mean(), "losses": losses}


def rows(length):
    return torch.randn(length, 2, generator=torch.Generator().manual_seed(0))


def in_one_process(length):
    model = Regression()
    optimizer = sgd(model)
    for batch in rows(length).split(UPDATE) * EPOCHS:
        optimizer.zero_grad()
        model(batch)["loss"].backward()
        optimizer.step()
    return model.weight.tolist()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=RATE)


def loader_of(length):
    return DataLoader(rows(length), global_batch_size=UPDATE, micro_batches=MICRO_BATCHES)


def loss_of(model, batch, step):
    return (model(batch)["losses"] * step.weights).sum() * step.loss_scale


def weight_of(model):
    with deepspeed.zero.GatheredParameters(model.weight):
        return model.weight.tolist()


def config_of(stage, **more):
    zero = {"stage": stage, "reduce_bucket_size": 64, "allgather_bucket_size": 64}
    return {
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0.0,
        **more,
    }


def full_config_of(stage):
    return config_of(
        stage, train_micro_batch_size_per_gpu=2, gradient_accumulation_steps=MICRO_BATCHES
    )


def plain_loop(stage, length):
    [recipe] = [block for block in blocks_of(ROOT / "docs/hugging-face.md") if block.excuse]
    model = Regression()
    names = {"model": model, "optimizer": sgd(model), "config": full_config_of(stage)}
    exec(recipe.code, names | {"DataLoader": DataLoader, "data": rows(length), "epochs": EPOCHS})
    return weight_of(model)


def choose_deepspeed():
    """Accelerate chooses it by itself only where there is a GPU."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    PartialState(cpu=True).distributed_type = DistributedType.DEEPSPEED


def under_accelerate(stage, length):
    choose_deepspeed()
    config = full_config_of(stage) | {"train_micro_batch_size_per_gpu": "auto"}
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config))
    model = Regression()
    engine, optimizer, loader = accelerator.prepare(model, sgd(model), loader_of(length))
    assert isinstance(engine, deepspeed.DeepSpeedEngine)
    for batch, step in loader.steps(EPOCHS):
        with accelerator.accumulate(engine):
            accelerator.backward(loss_of(engine, batch, step))
            optimizer.step()
            optimizer.zero_grad()
    return weight_of(model)


class IgnoresTheCount(Regression):
    """Like Whisper, it takes the Trainer's count and gives its own mean."""

    def forward(self, x, labels, **kwargs):
        return super().forward(x)


def under_the_trainer(stage, length):
    choose_deepspeed()
    arguments = transformers.TrainingArguments(
        str(shared_folder() / "trainer"),
        deepspeed=full_config_of(stage),
        accelerator_config={"use_configured_state": True},
        per_device_train_batch_size=2,
        gradient_accumulation_steps=MICRO_BATCHES,
        num_train_epochs=EPOCHS,
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0.0,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    model = IgnoresTheCount() if length == 21 else Regression()
    samples = [{"x": row, "labels": 0} for row in rows(length)]
    trainer = Trainer(model, arguments, train_dataset=samples, loader_options={"shuffle": False})
    trainer.train()
    assert isinstance(trainer.model_wrapped, deepspeed.DeepSpeedEngine)
    return weight_of(model)


class Module(lightning.LightningModule, Regression):
    forward = Regression.forward

    def training_step(self, batch):
        return loss_of(self, batch, self.trainer.train_dataloader.step)

    def on_train_end(self):
        self.trained = weight_of(self)

    def configure_optimizers(self):
        return sgd(self)


class OnCpu(DeepSpeedStrategy):
    """Lightning's own strategies insist on a GPU."""

    root_device = torch.device("cpu", 0)
    setup_environment = DDPStrategy.setup_environment


class FabricOnCpu(fabric_strategies.DeepSpeedStrategy):
    root_device = torch.device("cpu", 0)
    setup_environment = fabric_strategies.DDPStrategy.setup_environment


def under_lightning(stage, length):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=OnCpu(config=config_of(stage), process_group_backend="gloo"),
        max_epochs=EPOCHS,
        accumulate_grad_batches=MICRO_BATCHES,
        default_root_dir=shared_folder(),
        barebones=True,
    )
    trainer.strategy.parallel_devices = DEVICES
    module = Module()
    trainer.fit(module, loader_of(length))
    return module.trained


def under_fabric(stage, length):
    strategy = FabricOnCpu(config=full_config_of(stage), process_group_backend="gloo")
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy=strategy)
    strategy.parallel_devices = DEVICES
    fabric.launch()
    model = Regression()
    engine, _ = fabric.setup(model, sgd(model))
    loader = loader_of(length)
    wrapped = fabric.setup_dataloaders(loader, use_distributed_sampler=stage != 2)
    for _ in range(EPOCHS):
        for batch in wrapped:
            fabric.backward(loss_of(engine, batch, loader.step))
            strategy.model.step()
    return weight_of(model)


FRAMEWORKS = [plain_loop, under_lightning, under_fabric, under_accelerate, under_the_trainer]


def scenarios(world_size):
    def for_each_run(train):
        def scenario():
            return [train(stage, length) for stage, length in RUNS]

        scenario.__name__ = train.__name__
        return scenario

    return [for_each_run(train) for train in FRAMEWORKS]


def main():
    warnings.simplefilter("error", EvenfeedWarning)
    # This would compile an extension, and gloo does the same work.
    deepspeed.comm.torch.build_shm_op = lambda: None
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    run_scenarios(scenarios(int(os.environ["WORLD_SIZE"])))
