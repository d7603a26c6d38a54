"""SessionOptions and RunOptions. What only tunes onnxruntime has no effect, and what we cannot honour is refused."""

from dataclasses import dataclass, field
from enum import IntEnum
from numbers import Integral
from typing import NoReturn

from cvdnn_onnx.onnxruntime.errors import Misuse, WrongType, unavailable

EXTERNAL_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_OTHER_RESULTS = "it asks for other results than the model defines"
_NO_FILES = "it writes no optimized or compiled model"
# Entries that do more than tune: the value that asks for it, and why we refuse.
_REFUSED_ENTRIES = {
    "optimization.enable_gelu_approximation": ("1", _OTHER_RESULTS),
    "optimization.enable_cast_chain_elimination": ("1", _OTHER_RESULTS),
    "session.enable_quant_qdq_cleanup": ("1", _OTHER_RESULTS),
    "mlas.enable_gemm_fastmath_arm64_bfloat16": ("1", _OTHER_RESULTS),
    "session.load_model_format": ("ORT", "it reads ONNX files only"),
    "session.disable_cpu_ep_fallback": ("1", "it has only the CPU provider"),
    "session.compile_only": ("1", _NO_FILES),
    "ep.context_enable": ("1", _NO_FILES),
}


class GraphOptimizationLevel(IntEnum):
    """Every level runs the same plan here."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """Layers always run one after the other here."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    """It has no effect here."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, eq=False)  # with slots, a misspelt option is an AttributeError, as in onnxruntime
class SessionOptions:
    """A session reads these when it is made."""

    intra_op_num_threads: int = 0  # 0 follows `cvdnn_onnx.setNumThreads`
    sizes_by_name: dict[str, int] = field(default_factory=dict)
    sizes_by_denotation: dict[str, int] = field(default_factory=dict)
    config_entries: dict[str, str] = field(default_factory=dict)
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""  # refused
    # Without effect:
    inter_op_num_threads: int = 0
    use_per_session_threads: bool = True
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False  # results always repeat
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    def add_free_dimension_override_by_name(self, dim_name: str, dim_value: int) -> None:
        """Fix the size of the inputs' axes of this name."""
        self.sizes_by_name[dim_name] = _whole(f"the size of {dim_name!r}", dim_value)

    def add_free_dimension_override_by_denotation(self, dim_denotation: str, dim_value: int) -> None:
        """Fix the size of the inputs' axes with this denotation, such as DATA_BATCH."""
        self.sizes_by_denotation[dim_denotation.lower()] = _whole(f"the size of {dim_denotation!r}", dim_value)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Keep an entry, unless it asks for other results, another format or a file."""
        refused_value, reason = _REFUSED_ENTRIES.get(key, (None, ""))
        if value == refused_value:
            raise unavailable(f"{key}={value}", reason)
        self.config_entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """The value that `add_session_config_entry` was given."""
        return _entry(self.config_entries, key)

    def has_providers(self) -> bool:
        """False: providers are given to the session."""
        return False

    def register_custom_ops_library(self, library_name: str) -> NoReturn:
        """Refused."""
        raise unavailable("register_custom_ops_library", "supply the ops with cvdnn_onnx.registerLayer")

    def add_initializer(self, name: str, ort_value: object) -> NoReturn:
        """Refused."""
        raise unavailable("add_initializer", "the weights must be in the model, or be fed to run")

    def add_external_initializers(self, names: object, ort_values: object) -> NoReturn:
        """Refused."""
        raise unavailable("add_external_initializers", "the weights must be in the model's files")

    def add_external_initializers_from_files_in_memory(self, names: object, buffers: object, sizes: object) -> NoReturn:
        """Refused."""
        raise unavailable("add_external_initializers_from_files_in_memory", "the weights must be in the model's files")


def refuse_saving(options: SessionOptions) -> None:
    if options.optimized_model_filepath:
        raise unavailable("optimized_model_filepath", _NO_FILES)


def thread_count(options: SessionOptions) -> int | None:
    """None for the process's count."""
    count = _whole("intra_op_num_threads", options.intra_op_num_threads)
    return count if count > 0 else None


@dataclass(slots=True, eq=False)
class RunOptions:
    """`terminate` stops the runs that have not begun. The rest has no effect."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False  # no other path ever runs
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    config_entries: dict[str, str] = field(default_factory=dict)

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Keep an entry. They all tune onnxruntime's memory and devices."""
        self.config_entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        """The value that `add_run_config_entry` was given."""
        return _entry(self.config_entries, key)

    def add_active_adapter(self, adapter: object) -> NoReturn:
        """Refused."""
        raise unavailable("add_active_adapter", "feed the adapter's weights to run")


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise Misuse(f"the options have no entry {key!r}")
    return entries[key]


def _whole(name: str, value: int) -> int:
    if not isinstance(value, Integral):
        raise WrongType(f"{name} is {value!r}, but must be a whole number")
    return int(value)
