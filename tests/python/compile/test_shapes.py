"""One graph serves changing sizes and numbers."""

import pytest
import torch
import torch.nn.functional as F

import torch_weft
from support import assert_close, check, conv_block, moved, weft


@pytest.mark.parametrize("dynamic", [None, True])
def test_training_on_changing_shapes(dynamic):
    model = torch.nn.Sequential(conv_block(), torch.nn.MaxPool2d(2), torch.nn.Flatten())
    run = weft(model, dynamic=dynamic)
    for batch, size in [(2, 6), (3, 6), (4, 9), (1, 5), (2, 6)]:
        check(model, torch.randn(batch, 8, size, size, requires_grad=True), compiled=run)


def test_a_plan_for_each_shape_and_no_new_graph():
    run = weft(lambda x: x.view(-1, 2).softmax(0) * x.shape[0] ** 0.5, dynamic=True)
    run(torch.randn(6))
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert moved("plans_built", lambda: run(torch.randn(38))) == 1
        assert moved("plans_built", lambda: [run(torch.randn(size)) for size in (6, 38)]) == 0


def test_arithmetic_on_sizes():
    def function(x, n):
        rows, columns = x.shape
        kept = x[: max(rows // 2, 1), -(columns % 3 + 1) :]
        return kept.sum() / (rows * columns - n) + rows / columns, torch.arange(rows + n), rows * 2 + 1

    run = weft(function, dynamic=True)
    for rows, columns, n in [(4, 5, 2), (7, 9, 3), (10, 4, 6)]:
        check(function, torch.randn(rows, columns, requires_grad=True), n, compiled=run)


def test_attention_over_changing_lengths():
    def function(x):
        q, k, v = x.unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)

    run = weft(function)
    for length in (5, 9, 20):
        check(function, torch.randn(2, length, 48, requires_grad=True), compiled=run)


@pytest.mark.parametrize("numbers", [(2, 3, 4, 5, 6), (0.1, 0.2, 0.3, 0.4, 0.5)])
def test_a_changing_operand_needs_no_new_plan(numbers):
    run, x = weft(lambda x, number: x * number), torch.randn(4)
    for number in numbers[:2]:
        run(x, number)
    torch_weft.reset_stats()
    for number in numbers[2:]:
        assert_close(run(x, number), x * number)
    assert torch_weft.stats()["plans_built"] == 0


def test_another_address_or_offset_needs_no_new_plan():
    run, x = weft(lambda x: x.exp()), torch.randn(40)
    run(x[:8])
    assert moved("plans_built", lambda: [assert_close(run(x[i : i + 8]), x[i : i + 8].exp()) for i in (1, 7)]) == 0
