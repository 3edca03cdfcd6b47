"""Which jobs' micro-batches can be replayed as CUDA graphs, from the flags alone."""

from megatron.config.job import Config

EXPERTS_READ_DEVICE = "experts without the fused kernels read their token counts on the host"


def obstacle(config: Config) -> str | None:
    """Returns the reason why this job must run eagerly, in words that follow "since"."""
    parallel = config.parallel
    unfused = config.compute.fused_kernels == "off" or config.compute.fp64
    # Megatron's spellings do not count: a script that has one has not been told what it would mean for its own code.
    vouched = config.compute.cuda_graphs == "on" and not config.given & {"enable_cuda_graph", "cuda_graph_impl"}
    found = {
        EXPERTS_READ_DEVICE: config.moe.num_experts and unfused,
        "a pipeline's graphs cannot place the tensors that --compile's kernels allocate": (
            config.compute.compile and parallel.pipeline_model_parallel_size > 1
        ),
        "the padding of a graph's documents changes the order of attention's sums, which --deterministic-mode fixes": (
            config.data.masks_documents and config.compute.deterministic_mode
        ),
        "a replay would skip your block's or loss's Python (if that does the same every time, pass --cuda-graphs on, "
        "in place of any of Megatron's flags for graphs)": config.own_code and not vouched,
    }
    return next((reason for reason, applies in found.items() if applies), None)


def uses_graphs(config: Config) -> bool:
    """Says whether the job runs as CUDA graphs on a GPU, unless start-up finds a reason against."""
    return config.compute.cuda_graphs != "off" and obstacle(config) is None


def sliced_pairs_leave_gaps(config: Config) -> bool:
    """Says whether, on a GPU, this job's whole micro-batches must reuse graph memory that slices have cut up.

    That raises the peak by more than pairs may, so `auto` does not choose it.
    """
    parallel = config.parallel
    sliced_pairs = parallel.pair_micro_batches == "on" and parallel.input_split_dim != "none"
    return sliced_pairs and parallel.pipeline_model_parallel_size == 1 and uses_graphs(config)


def high_priority_groups(config: Config) -> tuple[str, ...]:
    """A graph keeps no order of launches, so priority is what starts a collective before the matmul that hides it."""
    asked = config.parallel.high_priority_stream_groups
    if asked or not uses_graphs(config) or config.parallel.nccl_communicator_config_path:
        return asked
    return "tp", "cp", "ep"
