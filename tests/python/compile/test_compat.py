"""What _compat.py assumes of PyTorch. A failure here says which private name a new PyTorch has changed."""

import ast
import inspect
import re
from pathlib import Path

import pytest
import sympy
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.testing._internal.two_tensor import TwoTensor

from torch_weft import _compat
from torch_weft._nodes import placeholders

aten = torch.ops.aten


def under_dynamo(function, inspect_graph, *inputs):
    def backend(module, examples):
        inspect_graph(module)
        return module

    compiled = torch.compile(function, backend=backend)
    compiled(*inputs)
    return compiled


def under_aot_autograd(function, inspect_graph, **callbacks):
    def compiler(module, examples):
        inspect_graph(module)
        return _compat.boxed(lambda args: module(*args))

    def backend(module, examples):
        return _compat.through_aot_autograd(module, examples, **{"fw_compiler": compiler, **callbacks})

    return torch.compile(function, backend=backend)


def origins_of(function, *inputs):
    found = []
    under_aot_autograd(function, lambda module: found.extend(placeholders(module.graph)))(*inputs)
    return [_compat.input_origin(node.meta["desc"]) for node in found]


def test_each_name_has_a_test_here():
    defined = {
        name for name in vars(_compat) if re.search(rf"^(def )?{name}(\(| =|: Any =)", inspect.getsource(_compat), re.M)
    }
    tested = set(re.findall(r"_compat\.(\w+)", Path(__file__).read_text()))
    assert {name for name in {*defined, *_compat.__all__} if not name.startswith("_")} <= tested


def test_no_other_module_reaches_a_private_name_or_a_class_through_a_string():
    for path in Path(_compat.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())) if path.name != "_compat.py" else ():
            line = ast.unparse(node) if isinstance(node, (ast.Call, ast.Compare, ast.Import)) else ""
            assert not re.match(r"[gsh]\w+attr\(.*, '_(?!_|fields)|import torch\S*\._", line), (path, line)
            assert not (isinstance(node, ast.Compare) and re.match(r"type\(.*\)\.__name__", line)), (path, line)


def test_a_traced_kernel_can_be_wrapped_and_the_native_one_called():
    op, keys = aten.upsample_nearest1d.default, []
    assert _compat.call_kernel(op, "CPU", torch.ones(1, 1, 2), [4]).shape == (1, 1, 4)
    _compat.wrap_traced_kernels(op, lambda key, kernel: keys.append(key) or kernel)
    assert sorted(keys) == ["Autograd", "CompositeImplicitAutograd"]


def test_both_vmaps_show_their_level_and_their_batch():
    whole = torch.randn(3, 2)

    def look(row, is_legacy=False):
        level = _compat.vmap_level(row)
        assert isinstance(level, _compat.VmapLevel) and level.is_legacy == is_legacy and _compat.is_transformed(row)
        plain = level.unbatched(row)
        with _compat.without_transforms():
            assert not _compat.is_transformed() and torch.equal(plain, whole)
        return level.batched(plain)

    assert torch.equal(torch.vmap(look)(whole), whole) and _compat.vmap_level(whole) is None
    with _compat.legacy_vmap() as level:
        assert look(level.batched(whole), True).shape == (2,)


@pytest.mark.parametrize("keeps", [False, True])
def test_a_backward_pass_says_what_it_will_use_and_keep(keeps):
    x, y = (torch.ones(2, requires_grad=True).sin() for _ in range(2))
    z, seen = x * y, []
    z.register_hook(
        lambda _: seen.extend([*(_compat.will_use_gradient(t.grad_fn) for t in (x, y)), _compat.keeps_graph()])
    )
    torch.autograd.grad(z.sum(), x, retain_graph=keeps)
    assert seen == [True, False, keeps]


def test_outputs_say_where_they_come_from():
    found = []
    under_aot_autograd(lambda x: (x.sin(), x.cos()), lambda m: found.extend(m.graph.output_node().meta["desc"]))(
        torch.ones(2)
    )
    assert list(map(_compat.output_origin, found)) == [(0, False), (1, False)]


def test_views_share_a_memory_a_base_and_a_version():
    x = torch.zeros(4)
    view = x[1:]
    assert _compat.memory_of(view) == _compat.memory_of(x) != _compat.memory_of(x.clone())
    assert _compat.view_base(view) is x and _compat.view_base(x) is None
    view.add_(1)
    assert _compat.version_of(x) == 1
    _compat.set_version(x, 7)
    assert _compat.version_of(view) == getattr(view, _compat.VERSION_ATTRIBUTE) == 7
    assert _compat.has_storage(x) and not _compat.has_storage(x.to_sparse())


def test_a_tensor_without_memory_says_that_it_is_zero():
    assert _compat.is_zero_tensor(torch._efficientzerotensor(3)) and not _compat.is_zero_tensor(torch.zeros(3))


@pytest.mark.parametrize("precision", ["tf32", "ieee"])
def test_the_precision_of_products_is_read(request, precision):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(lambda usual=matmul.fp32_precision: setattr(matmul, "fp32_precision", usual))
    matmul.fp32_precision = precision
    assert _compat.fp32_precision("cuda", "matmul") == precision


def test_ops_say_what_they_write():
    assert isinstance(aten.add_, _compat.OpOverloadPacket) and isinstance(aten.add_.Tensor, _compat.OpOverload)
    assert isinstance(torch.ops.higher_order.cond, _compat.HigherOrderOperator)
    assert _compat.is_mutable(aten.add_.Tensor) and not _compat.is_mutable(aten.add.Tensor)
    first, _, alpha = _compat.formal_arguments(aten.add_.Tensor)
    assert first.alias_info.is_write and (alpha.name, alpha.default_value) == ("alpha", 1)


def test_helpers_on_tensors_and_trees():
    image = torch.zeros(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    assert _compat.suggest_memory_format(image) == torch.channels_last
    assert _compat.tree_leaves(_compat.tree_map_only(int, str, {"a": [1, 2.0]})) == ["1", 2.0]
    assert _compat.sym_sqrt(4) == 2


def test_modules_show_their_weights_and_hooks():
    norm = torch.nn.BatchNorm1d(2)
    assert _compat.uncompiled(torch.compile(norm)) is norm and _compat.uncompiled(norm) is norm
    parameters, buffers = _compat.weight_tables(norm)
    buffers["running_mean"] = replacement = torch.ones(2)
    assert parameters["weight"] is norm.weight and norm.running_mean is replacement
    for register in (norm.register_full_backward_hook, norm.register_full_backward_pre_hook):
        assert not _compat.has_backward_hooks(norm)
        with register(print):
            assert _compat.has_backward_hooks(norm)
    for register in (norm.weight.register_hook, norm.weight.register_post_accumulate_grad_hook):
        assert not _compat.has_gradient_hooks(norm.weight)
        with register(print):
            assert _compat.has_gradient_hooks(norm.weight)


def test_modes_can_be_seen_and_left():
    seen = []

    class Dispatch(_compat.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **kwargs)

    class Function(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, op, types, args=(), kwargs=None):
            raise AssertionError(op)

    x = torch.ones(2, 2)
    with Dispatch():
        x.neg()
        with _compat.without_dispatch_modes():
            x.abs()
    assert seen == [aten.neg.default]
    with Function(), _compat.without_torch_function():
        x.neg()
    with torch.autocast("cpu"), _compat.without_autocast():
        assert (x @ x).dtype == torch.float32
    with _compat.FakeTensorMode():
        assert _compat.is_in_fake_mode() and type(torch.ones(1)) is _compat.FakeTensor
    with forward_ad.dual_level():
        assert _compat.is_in_dual_level()
    assert not (_compat.is_in_fake_mode() or _compat.is_in_dual_level())


def test_a_backward_pass_can_be_seen_from_inside():
    seen = []
    y = torch.ones(1, requires_grad=True).exp()
    y.grad_fn.register_prehook(lambda _: seen.append((_compat.is_in_backward(), _compat.running_autograd_node())))
    y.backward()
    assert seen == [(True, y.grad_fn)] and not _compat.is_in_backward()


def test_the_profiler_can_be_seen_and_given_a_range():
    with torch.profiler.profile() as profile, _compat.profiler_range("a range", {"step": "words"}):
        assert _compat.is_profiling()
    assert not _compat.is_profiling() and "a range" in [event.name for event in profile.events()]


def test_dynamo_tells_buffers_from_other_inputs():
    found = {}

    def note(module):
        found.update({node.name: _compat.is_buffer(node) for node in placeholders(module.graph)})
        found["compiling"] = _compat.is_being_compiled()

    under_dynamo(torch.nn.BatchNorm1d(2).eval(), note, torch.ones(3, 2))
    assert found.pop("compiling") and not _compat.is_being_compiled()
    assert len(found) == 5 and all(is_buffer == ("running" in name) for name, is_buffer in found.items())


def test_a_guarded_offset_recompiles():
    graphs = []

    def guard(module):
        graphs.append(module)
        _compat.guard_storage_offset(placeholders(module.graph)[0])

    x = torch.ones(8)
    compiled = under_dynamo(lambda x: x + 1, guard, x[:4])
    compiled(x[:4])
    assert len(graphs) == 1
    compiled(x[4:])
    assert len(graphs) == 2


def test_lists_can_be_flattened():
    module = torch.fx.symbolic_trace(lambda pair: pair[0] + pair[1])
    pair, seen = [torch.ones(1), torch.ones(1)], []
    compiled = _compat.compile_with_flat_inputs(module, [pair], lambda flat, examples: seen.append(examples) or sum)
    assert len(seen[0]) == 2 and compiled(pair) == 2


def test_compiled_autograd_asks_a_function_for_its_key_first():
    class Doubled(torch.autograd.Function):
        forward = backward = staticmethod(lambda context, x: x * 2)

    x, seen = torch.ones(1, requires_grad=True), []
    _compat.before_compiled_autograd(Doubled, seen.append)
    y = Doubled.apply(x)
    with torch._dynamo.compiled_autograd._enable(lambda graph: graph):
        y.backward()
    assert seen[0] is y.grad_fn and x.grad == 2


def test_dynamos_settings_and_breaks():
    with torch._dynamo.config.patch(compiled_autograd=True):
        assert _compat.uses_compiled_autograd()
    assert not _compat.uses_compiled_autograd()

    graphs = []
    with _compat.without_recompile_limit():
        compiled = under_dynamo(lambda x, word: x + len(word), graphs.append, torch.ones(1), "")
        for length in range(1, 12):
            compiled(torch.ones(1), "a" * length)
    assert len(graphs) == 12

    under_dynamo(lambda x: x + 1 if x.sum() > 0 else x, graphs.append, torch.ones(1))
    assert _compat.graph_breaks()[-1].reason and _compat.graph_breaks()[-1].user_stack[-1].filename == __file__


def test_dynamo_leaves_marked_functions_alone():
    def opaque(x):
        return x.sin()

    graphs = []
    _compat.never_inline(opaque)
    _compat.never_compile([opaque])
    under_dynamo(lambda x: opaque(x + 1), graphs.append, torch.ones(1))
    assert graphs and not any("sin" in graph.code for graph in graphs)


def test_inputs_are_described_by_their_places():
    origins = origins_of(lambda x, y: x * y, torch.ones(2), torch.ones(2))
    assert origins == [_compat.InputOrigin(0), _compat.InputOrigin(1)]
    origins = origins_of(lambda x: x * 2, TwoTensor(torch.ones(2), torch.ones(2)))
    assert origins == [_compat.InputOrigin(0, is_part=True)] * 2


def test_overlapping_inputs_are_described_by_their_base():
    x = torch.ones(4)
    (origin,) = origins_of(lambda a, b: a.add_(1) + b, x[:3], x[1:])
    assert origin.is_base and origin.index in (0, 1)


def test_a_modules_own_weights_are_described_as_such():
    found = []
    module = make_fx(torch.nn.BatchNorm1d(2).eval())(torch.ones(3, 2))
    module.graph.output_node().args = (module.graph.output_node().args,)
    module.recompile()

    def compiler(graph, _):
        found.extend(_compat.input_origin(node.meta["desc"]) for node in placeholders(graph.graph))
        return _compat.boxed(lambda args: graph(*args))

    _compat.through_aot_autograd(module, [torch.ones(3, 2)], fw_compiler=compiler)
    assert sum(origin.is_parameter for origin in found) == 2 and found[-1] == _compat.InputOrigin(0)


def test_an_input_that_autograd_writes_is_named():
    written = []

    def partition(joint, examples, **settings):
        written.extend(map(_compat.input_origin, _compat.written_afterwards(joint.graph)))
        forward, backward = _compat.default_partition(joint, examples, **settings)
        return _compat.graph_module(forward, forward.graph), backward

    def change(x):
        return x.t_().mul_(2).sin()

    x = torch.ones(2, 3, requires_grad=True)
    under_aot_autograd(change, lambda _: None, partition_fn=partition)(x * 1).sum().backward()
    assert written == [_compat.InputOrigin(0)] and torch.allclose(x.grad, 2 * torch.tensor(2.0).cos())


def test_a_tangent_keeps_its_strides_and_saved_tensors_stay():
    accepted, strides = [], []

    def forward(_):
        _compat.keep_saved_tensors()
        accepted.append(_compat.accept_any_tangent_strides())

    def backward(module, _):
        return _compat.boxed(lambda args: strides.append(args[-1].stride()) or module(*args))

    earlier = _compat.autograd_functions()
    y = under_aot_autograd(lambda x: x.sin().sin(), forward, bw_compiler=backward)(torch.ones(2, 3, requires_grad=True))
    y.backward(torch.ones(3, 2).t(), retain_graph=True)
    y.backward(torch.ones(3, 2).t())
    assert accepted == [True] and strides == [(1, 2)] * 2 and len(_compat.autograd_functions() - earlier) == 1


def test_exporting_makes_writes_into_values():
    x = torch.zeros(2)
    with _compat.exporting(), _compat.functionalising():
        assert torch.compiler.is_exporting()
        stand_in = _compat.functional(x)
        assert isinstance(stand_in, _compat.FunctionalTensor) and _compat.current_value(stand_in) is x
        written = _compat.current_value(stand_in.add_(1))
    assert (x.tolist(), written.tolist()) == ([0, 0], [1, 1])


def test_arithmetic_on_sizes_has_known_classes():
    environment = ShapeEnv()
    symbol = _compat.size_symbol(environment, "axis", 1)
    assert isinstance(symbol, sympy.Symbol)
    n = environment.create_symintnode(symbol, hint=1)
    terms = {"floordiv": n // 2, "mod": n % 3, "truediv": n / 2, "min": torch.sym_min(n, 5), "lt": n < 9, "mul": n * 2}
    for name, term in terms.items():
        assert _compat.size_functions()[type(term.node.expr)] == f"sym.{name}"


def test_inductor_names_its_modes_and_options():
    assert "max-autotune" in _compat.inductor_modes() and "freezing" in _compat.inductor_options()


def test_a_graph_is_saved_when_compiling_ahead():
    seen = []
    under_dynamo(torch.sin, lambda module: seen.append(_compat.is_compiling_ahead()), torch.ones(2))
    assert seen == [False] and hasattr(_compat.serializable_callable(), "serialize_compile_artifacts")
    module = _compat.graph_from_bytes(_compat.graph_to_bytes(make_fx(lambda x: x * 2)(torch.ones(2))))
    assert module(torch.ones(2)).tolist() == [2, 2]


def test_a_wrapper_subclass_has_no_memory():
    class Wrapper(torch.Tensor):
        __torch_function__ = _compat.NO_TORCH_FUNCTION

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return torch.ones(1)

    wrapper = _compat.wrapper_subclass(Wrapper, (2**20, 2**20))
    assert wrapper.shape == (2**20, 2**20) and type(wrapper.sin()) is torch.Tensor


def test_a_module_calls_its_call_attribute():
    module = torch.nn.Identity()
    module.register_forward_hook(lambda _, args, result: result + 1)
    setattr(module, _compat.CALL_ATTRIBUTE, lambda x: 10 * _compat.call_with_hooks(module, x))
    assert module(1) == 20 and _compat.CALL_ATTRIBUTE not in module.__getstate__()


def test_modes_and_transforms_are_seen():
    assert _compat.function_mode_count() == 0 and not _compat.is_intercepted()
    with torch.device("cpu"):
        assert _compat.function_mode_count() == 1
    for context in (_compat.FakeTensorMode, forward_ad.dual_level):
        with context():
            assert _compat.is_intercepted()
    assert torch.vmap(lambda x: x + _compat.is_intercepted())(torch.zeros(1)) == 1
    with _compat.python_dispatcher():
        assert torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PythonDispatcher)


def test_a_hook_that_comes_later_is_guarded():
    module = torch.nn.Linear(2, 2)
    with _compat.tracing_all_modules():
        compiled = under_dynamo(lambda x: module(x), id, torch.ones(2))
        module.register_forward_hook(lambda _, args, result: result * 0)
        assert not compiled(torch.ones(2)).any()


def test_a_frame_is_skipped_but_not_what_it_calls():
    def inner(x):
        return x.cos()

    def outer(x):
        assert _compat.dynamo_callback() is not None
        return inner(x.sin())

    graphs = []
    assert _compat.dynamo_callback() is None
    _compat.never_compile_alone(outer)
    under_dynamo(outer, lambda module: graphs.append(module.code), torch.ones(2))
    assert len(graphs) == 1 and "sin" not in graphs[0]


def test_what_is_assumed_of_a_size_is_listed():
    environment = ShapeEnv()
    symbol = _compat.size_symbol(environment, "length", 7, may_be_one=False)
    assert environment.create_symintnode(symbol, hint=7) > 5
    assert _compat.size_conditions(environment) == [symbol > 5]


def test_the_device_is_registered_by_name(device):
    assert _compat.outside_device_name() == "weft" and torch.get_device_module("weft") is torch.weft
    with pytest.raises(RuntimeError, match="already"):
        _compat.register_device_module("weft", torch.weft)


def test_tracing_goes_by_its_tables(monkeypatch):
    fake_kernels, decompositions = _compat.tracing_tables()
    assert aten.convolution.default in fake_kernels and aten.max_unpool2d.default in decompositions
    assert _compat.has_meta_kernel(aten.rand_like.default) and not _compat.has_meta_kernel(aten.binomial.default)
    monkeypatch.setitem(fake_kernels, aten.binomial.default, lambda mode, op, count, *_, **__: count.new_empty(7))
    with _compat.FakeTensorMode():
        assert torch.binomial(torch.ones(2), torch.ones(2)).shape == (7,)


def test_data_parallel_copies_through_replaceable_functions(device, monkeypatch):
    assert _compat.data_parallel_device_type() in ("weft", "cuda")
    monkeypatch.setattr(torch._C, "_gather", torch._C._gather)
    _compat.wrap_data_parallel_copy("gather", lambda _: lambda *args: "gathered")
    assert torch.nn.parallel.comm.gather([torch.ones(1, device=device)], destination=0) == "gathered"


def test_collectives_can_be_replaced(monkeypatch):
    assert {"allreduce_", "send"} <= set(_compat.collectives())
    future = torch.futures.Future()
    future.set_result([torch.ones(1)])
    assert torch.distributed.Work.unbox(_compat.work_of(future)).wait()
    group = torch.distributed.ProcessGroup
    monkeypatch.setattr(group, "_get_backend", group._get_backend)
    _compat.wrap_backend_lookup(lambda _: lambda *args: "found")
    assert group(0, 1)._get_backend(torch.device("cpu")) == "found"
