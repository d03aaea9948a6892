import enum
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

version: str

class DType(enum.Enum):
    """Its members have PyTorch's names."""

    bool = ...
    uint8 = ...
    int8 = ...
    int16 = ...
    int32 = ...
    int64 = ...
    float16 = ...
    bfloat16 = ...
    float32 = ...
    float64 = ...
    complex64 = ...
    complex128 = ...

class InputKind(enum.Enum):
    TENSOR = ...
    FROZEN_TENSOR = ...
    SIZE = ...
    NUMBER = ...

class NodeRef:
    node: int

class Failure:
    node: int
    message: str
    unsupported: bool

Argument: TypeAlias = bool | int | float | str | DType | NodeRef | list[Argument] | None
Binding: TypeAlias = bool | int | float | tuple[DType, list[int]]

class Graph:
    def add_input(self, kind: InputKind, name: int | None = None) -> NodeRef: ...
    def add_node(self, op: str, args: list[Argument], /) -> NodeRef: ...
    def add_output(
        self,
        value: NodeRef,
        order: Sequence[int] | None = None,
        caller_allocates: bool = False,
        overwrites_input: int | None = None,
        writes_directly: bool = False,
    ) -> None: ...
    def probe(self, inputs: list[Binding], is_on_cpu: bool = True) -> Failure | None:
        """Decomposes the graph for these sizes and types, and gives the first error."""

    def element_cost(self, inputs: list[Binding], /) -> int | None:
        """Of its first output, in additions for each element. None unless that is element-wise."""

class FrozenConstants:
    """What the engine folded and packed from one set of frozen inputs."""

class Slots:
    def __init__(self, indices: Sequence[int], /) -> None: ...

class Append:
    """python/bindings/segment.h describes it."""

    def __init__(self, output: int, axis: int, length_slot: int, capacity_slot: int, /) -> None: ...

class Segment:
    """A graph that reads and writes numbered slots of a list."""

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[int],
        outputs: Sequence[int],
        allocate: Callable[[int, DType, list[int], list[int]], Any],
        weft_index: int | None = None,
        cuda_index: int | None = None,
        appends: Sequence[Append] = (),
    ) -> None:
        """It runs on that weft device, or on PyTorch's own tensors on that GPU, or else on the CPU."""

    def run(
        self,
        slots: list[Any],
        spent: Slots,
        seed: int,
        constants: FrozenConstants | None,
        profiler: Profiler | None = None,
    ) -> None: ...
    def frozen_identity(self, slots: list[Any], versions: bool, /) -> bytes: ...

def overlapping_pairs(items: tuple[Any, ...], tensors: Slots, written: Slots, /) -> list[tuple[int, int]]:
    """The places of the tensors that may share memory, where one of the two is written."""

class Watch:
    """python/bindings/watch.h describes it."""

    def add(self, container: Any, keys: set[str] | None) -> None: ...
    def first_change(self) -> int: ...
    def add_object(self, object: Any, /) -> list[Any]: ...
    def has_an_object_changed(self) -> bool: ...

class TensorPattern:
    """python/bindings/patterns.h describes these two."""

    def __init__(
        self,
        dtype: DType,
        sizes: Sequence[int],
        order: Sequence[int],
        is_dense: bool,
        weft_index: int | None,
        cuda_index: int | None,
    ) -> None: ...

class TensorPatterns:
    def __init__(self, patterns: Sequence[TensorPattern], symbols: int, /) -> None: ...
    def match(self, tensors: list[Any], /) -> list[int] | None: ...

def identity(tensors: Sequence[Any], versions: bool, samples: bool, /) -> bytes:
    """python/bindings/tensors.h describes it."""

def has_room(tensor: Any, /) -> bool:
    """python/bindings/room.h describes these two."""

def shares_room(tensor: Any, /) -> bool: ...
def quantize(weight: Any, bits: int, /) -> tuple[Any, Any, float]:
    """The codes, scales and error of src/ops/quantization.h."""

class BufferProfile:
    id: int
    bytes: int
    dtype: DType
    sizes: list[int]
    strides: list[int]
    input: int
    output: int

class StepProfile:
    """runtime/engine.h describes these."""

    description: str
    start: float
    seconds: float
    flops: float
    bytes: float
    graph_nodes: list[int]
    reads: list[BufferProfile]
    writes: list[BufferProfile]
    live_bytes: int
    layout_copies: int

class Profiler:
    steps: list[StepProfile]

    def __init__(self, mark: Callable[[str, list[int]], Any] | None = None) -> None:
        """Each step runs inside the context manager `mark(description, graph_nodes)`."""

class Role(enum.Enum):
    PARAMETER = ...
    FIXED_PARAMETER = ...
    BUFFER = ...
    CONSTANT = ...

# Conditions with their texts, the graph, the outputs' names and the updated weights.
Variant: TypeAlias = tuple[list[tuple[str, Graph]], Graph, list[str], list[int]]

def save_model(
    path: bytes,
    axes: list[str],
    inputs: list[tuple[str, DType, list[int | str]]],
    weights: list[tuple[list[str], Role, Any]],
    inference: list[Variant],
    training: list[Variant],
    /,
) -> None:
    """src/serialize/model.h describes the parts. The weights are contiguous tensors on the CPU."""

class StoredModel:
    def __init__(self, path: bytes, /) -> None: ...
    def input_names(self) -> list[str]: ...
    def state(self) -> list[Any]:
        """The weights that inference writes to."""

    def run(self, inputs: list[Any], draw_seed: Callable[[], int], /) -> dict[str, Any]: ...

class Trait(enum.Enum):
    """src/ops/traits.h describes these."""

    TAKES_COMPLEX = ...
    RANDOM = ...
    SIZED_BY_DATA = ...
    READS_ONLY_TYPE = ...
    UNINITIALISED = ...
    REVERSIBLE_VIEW = ...
    ASSEMBLES = ...
    WRITES_BY_INDEX = ...
    MULTILINEAR = ...
    RANKS = ...
    GIVES_STATISTICS = ...
    RUN_TIME_OPERAND = ...
    LEFT_TO_PYTORCH = ...
    MISTRACED_STRIDES = ...

class Cost(enum.Enum):
    FEW_TERMS = ...
    SUMMING = ...
    MULTIPLYING = ...

class Op:
    name: str
    arguments: list[str]
    cost: Cost
    is_row_major: bool
    # For a view, the op that gives its base with the view replaced.
    def related(self, attribute: str, /) -> Op | None:
        """The op that an attribute names."""

    def has_attribute(self, name: str, /) -> bool: ...
    def has(self, trait: Trait, /) -> bool: ...

class Holder(enum.Enum):
    NOBODY = ...
    INPUT = ...
    OUTPUT = ...

class Activation:
    """src/ops/gradients/rematerialisation.h describes it."""

    def __init__(
        self, reads: list[int], cost: int | None, elements: int, bytes: int, holder: Holder, is_never_saved: bool
    ) -> None: ...

def choose_saved(describe: Callable[[int], Activation], needed: list[int], /) -> set[int]: ...
def definitions() -> list[Op]: ...
def has_op(op: str, /) -> bool: ...
def op_names() -> list[str]: ...
def draw_bernoulli(state: Any, p: float, mask: Any, /) -> bool: ...
def fingerprint(tensor: Any, /) -> int:
    """A hash of samples of its bytes, or 0 if it is not in the host's memory."""

def stats() -> dict[str, int]: ...
def reset_stats() -> None: ...
def count_layout_copies(count: int, /) -> None: ...
def count_fallbacks(count: int, /) -> None: ...
def are_fallbacks_errors() -> bool: ...
def announce_fallbacks(fallbacks: list[tuple[str, str]], /) -> list[str]: ...
def forget_announced_fallbacks() -> None: ...
def empty_cache() -> None: ...
def collide_hashes(collide: bool, /) -> None:
    """For tests: empties the plan cache, in which all keys then have one hash, or their own again."""

class PartRecord:
    def steps(self) -> list[tuple[float, list[float]]]:
        """For each piece of work that was split: when it began, by `time.monotonic`, and each part's seconds."""

def record_parts(threads: int, /) -> PartRecord:
    """While the result lives, graphs are planned for so many threads, and their parts run one after another."""

def assume_cache_sizes(l1: int, l2: int, l3: int, /) -> tuple[int, int, int]:
    """For tests: empties the plan cache, and plans for caches of so many bytes. Gives the sizes that it replaces."""

def start_coverage() -> None: ...
def coverage() -> dict[str, int]:
    """For tests: how often planning has reached each pass, chain and kernel since `start_coverage`."""

def memory_in_use() -> int: ...
def cpu_targets() -> list[str]: ...
def launches_and_waits(index: int, /) -> tuple[int, int]: ...
def replays(index: int, is_pytorchs: bool, /) -> int:
    """How many CUDA graphs have been launched for a weft device, or else for the tensors of one of PyTorch's GPUs."""

def missing_devices() -> list[str]:
    """For each kind of device that is not offered, a line that says why."""

def offered_devices() -> list[tuple[str, str]]:
    """The kind and description of each, in the order of their indices."""

def is_cuda_named() -> bool:
    """By WEFT_DEVICES, which is read once."""

def uses_openmp() -> bool: ...
