"""The main program of a rank, which runs the scenarios for its world size."""

import os
import warnings

from evenfeed import EvenfeedWarning
from tests.distributed.launch import run_scenarios
from tests.frameworks import accelerate_scenarios as accelerate
from tests.frameworks import context_scenarios as context
from tests.frameworks import mesh_scenarios as mesh


def scenarios(world_size):
    """What is imported here is imported once for all ranks, before they are forked."""
    if world_size == 3:
        return [accelerate.gathers_exactly, accelerate.trains_a_robot_policy]

    from tests.frameworks import scan_scenarios as scan
    from tests.frameworks import trainer_scenarios as trainer

    if world_size == 4:
        return [
            accelerate.schedules,
            trainer.resumes_on_more_ranks,
            accelerate.shares_batches_among_model_parallel_peers,
            mesh.splits_along_the_data_axes,
            mesh.trains_a_sharded_model,
            mesh.saves_a_stream_from_some_processes,
            scan.saves_a_scan_on_one_rank,
            scan.saves_a_scan_in_a_distributed_checkpoint,
            context.splits_the_context,
            mesh.refuses_the_second_mesh_of_experts,
            mesh.refuses_doubtful_meshes,
        ]

    # Each rank would otherwise pay for these slow imports at their first use.
    import sentence_transformers  # noqa: F401
    from trl import DPOTrainer, GRPOTrainer, KTOTrainer, RewardTrainer, RLOOTrainer  # noqa: F401

    from tests.frameworks import library_scenarios as library
    from tests.frameworks import lightning_scenarios as lightning
    from tests.frameworks import packing_scenarios as packing
    from tests.frameworks import sampler_scenarios as sampler
    from tests.frameworks import sampling_scenarios as sampling
    from tests.frameworks import stock_scenarios as stock
    from tests.frameworks import stream_scenarios as stream

    return [
        accelerate.passes_through_prepare,
        accelerate.takes_any_loader,
        accelerate.keeps_loaders_that_read_alone_apart,
        accelerate.gathers_exactly,
        accelerate.finds_ranks_with_other_costs,
        accelerate.syncs_at_the_end,
        accelerate.resumes_from_every_checkpoint,
        accelerate.trains_for_another_world_size,
        accelerate.trains_a_robot_policy,
        stock.trains_without_a_trainer,
        stock.prepares_as_stock,
        stock.splits_anything_once,
        stock.skips_with_the_function,
        stock.own_prepare_splits_batches,
        stock.shares_the_first_ranks_seeds,
        stock.resumes_as_a_stateful_loader,
        stock.saves_to_a_folder_for_each_rank,
        stock.loses_one_ranks_position,
        stock.samples_lists_of_keys,
        sampler.real_samplers,
        sampler.resumes_one_iterator_for_all_epochs,
        sampler.evens_unequal_shares,
        sampler.repeats_a_share_for_ever,
        sampler.evens_batches_without_a_length,
        sampler.leaves_an_empty_rank_alone,
        sampler.samplers_disagree,
        sampler.names_doubtful_ranks,
        sampler.shares_the_first_ranks_augmentation_seed,
        stream.streams_end_together,
        stream.stream_split_by_node_is_read_once,
        stream.streams_resume_after_a_rank_has_run_out,
        stream.ranks_see_different_streams,
        stream.finds_ranks_that_would_lose_samples,
        stream.reads_right_programs_once,
        stream.takes_over_from_one_rank,
        stream.saves_a_prepared_stream,
        stream.warns_of_uneven_shares,
        stream.saves_a_stream_for_other_ranks,
        stream.shares_tell_each_other_their_sizes,
        stream.shares_notice_other_contents_on_any_rank,
        stream.saves_a_distributed_checkpoint,
        trainer.resumes_from_every_trainer_checkpoint,
        trainer.trains_with_filler,
        trainer.predicts,
        trainer.uses_shares_and_streams,
        trainer.trains_on_groups,
        trainer.trains_on_variable_batches,
        trainer.runs_seq2seq,
        trainer.runs_sft,
        trainer.saves_halfway,
        trainer.stock_trainer_takes_a_loader,
        sampling.trains_by_every_strategy,
        sampling.saves_with_and_without_evenfeed,
        sampling.trains_with_its_own_methods,
        sampling.trains_with_overrides,
        library.runs_every_trainer,
        library.accumulates_a_partial_update,
        library.precomputes_the_reference,
        library.counts_tokens_among_peers,
        packing.trains_on_a_packed_mixture,
        packing.tries_a_sharded_model,
        scan.trains_on_scans,
        scan.accelerates_scans,
        scan.fits_scans,
        lightning.lightning_resumes,
        lightning.lightning_splits_once,
        lightning.lightning_predicts,
        lightning.lightning_is_exact,
        lightning.lightning_resumes_a_stream,
        lightning.lightning_tensor_parallel,
    ]


def main():
    warnings.simplefilter("error", EvenfeedWarning)
    warnings.filterwarnings("ignore", "Before datasets 5.1")
    run_scenarios(scenarios(int(os.environ["WORLD_SIZE"])))
