"""Holds the ops' definitions to ATen's own schemas and tags."""

import pytest
import torch

from torch_weft import _native, _ops
from torch_weft._native import Trait

aten = torch.ops.aten
DEFINED = [(op, found) for op in _native.definitions() if (found := _ops.aten_op(op.name))]
# Ops that share a decomposition share the names of its arguments, where ATen's differ.
SYNONYMS = {
    "B": {"self"},
    "dim": {"dimension"},
    "dtype": {"out_dtype"},
    "elements": {"element"},
    "fill_value": {"value"},
    "from_left": {"left"},
    "g": {"saved_g"},
    "grad": {"grad_in", "grad_out", "grad_output", "grad_w"},
    "high": {"to"},
    "low": {"from"},
    "mat1": {"batch1", "mat"},
    "mat2": {"batch2", "other", "tensor", "vec"},
    "num_heads": {"num_head"},
    "ord": {"p"},
    "other": {"alpha", "exponent", "input3", "n", "output"},
    "pivots": {"LU_pivots"},
    "save_invstd": {"save_var"},
    "scales_w": {"scales"},
    "self": {"A", "LU", "LU_data", "input", "input2", "log_probs", "repeats", "src", "x"},
    "size": {"output_size", "shape"},
    "tau": {"input2"},
    "test_elements": {"test_element"},
    "third": {"total"},
    "training": {"train", "update"},
    "v": {"saved_v"},
}


def test_arguments_have_atens_names_in_atens_order():
    wrong = [
        (op.name, name, formal.name)
        for op, found in DEFINED
        for name, formal in zip(op.arguments, found._schema.arguments, strict=False)
        if formal.name not in {name, *SYNONYMS.get(name, ())}
    ]
    assert len(DEFINED) > 600 and not wrong


def test_the_random_ops_are_those_that_pytorch_seeds():
    differing = {
        op.name
        for op, found in DEFINED
        if _native.has_op(op.name) and op.has(Trait.RANDOM) != (torch.Tag.nondeterministic_seeded in found.tags)
    }
    assert differing <= {"_scaled_dot_product_flash_attention_for_cpu"}  # whose dropout is refused


def test_an_op_that_reads_only_a_type_gives_the_same_for_other_values():
    for op in _ops.ops_with(Trait.READS_ONLY_TYPE):
        required = [formal for formal in op._schema.arguments[1:] if not formal.has_default_value()]
        given = {"p": 0.5, "from": 1, "low": 1, "to": 5, "high": 5, "size": [3], "stride": [1], "fill_value": 2}
        if _ops.has_trait(op, Trait.UNINITIALISED) or any(str(formal.type) == "Tensor" for formal in required):
            continue
        results = []
        for x in (torch.zeros(8), torch.full((8,), 0.5)):
            torch.manual_seed(0)
            results.append(op(x, *(given[formal.name] for formal in required)))
        assert torch.equal(*results), op


def test_reversible_and_scattered_views_are_pytorchs_views():
    assert all(op.is_view for op in _ops.ops_with(Trait.REVERSIBLE_VIEW))
    assert _ops.views_by_scatter()[aten.slice_scatter.default] is aten.slice.Tensor


@pytest.mark.parametrize(
    ("op", "form"),
    [
        (aten.bernoulli.p, aten.bernoulli_.float),
        (aten.normal_functional.default, aten.normal_.default),
        (aten.scatter.value_reduce, aten.scatter_.value_reduce),
        (aten.rand_like.default, None),
    ],
)
def test_in_place_forms_are_found_by_their_arguments(op, form):
    assert _ops.in_place_form(op) is form


def test_an_overload_without_a_definition_has_the_traits_that_all_others_share():
    assert _ops.has_trait(aten.rand_like.out, Trait.READS_ONLY_TYPE)
    assert _ops.has_trait("bernoulli", Trait.RANDOM) and not _ops.has_trait("bernoulli", Trait.READS_ONLY_TYPE)
    assert not _ops.has_trait(aten.linalg_eig.default, Trait.RANDOM) and not _ops.has_trait(print, Trait.RANDOM)


def test_an_error_names_the_argument():
    graph = _native.Graph()
    graph.add_output(graph.add_node("unsqueeze", [graph.add_input(_native.InputKind.TENSOR), "first"]))
    assert graph.probe([(_native.DType.float32, [2])]).message == "unsqueeze: got 'first' as 'dim', expected a number"
