// Ops whose results' sizes, or whose outcome, depend on their operands' values. A plan cannot hold those, so each
// counts with one op of the table, reads the count, and passes it to another.
#include "counting_ops.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>

#include "core/error.h"
#include "fallback.h"
#include "registration.h"
#include "run_form.h"

namespace weft::shim {
namespace {

using Values = std::span<const c10::IValue>;

class EngineOp {
 public:
  EngineOp(const char* name, int arguments, int results = 1, StrideRule rule = StrideRule::Contiguous)
      : form_(new Form(plain_form(name, arguments, results, rule))) {}

  c10::Stack operator()(c10::Stack arguments) const {
    if (const Refusal refusal = run_form(*form_, arguments)) fail(ErrorKind::Unsupported, *refusal);
    return arguments;
  }
  // For an op that gives one number.
  c10::Scalar read(c10::Stack arguments) const { return (*this)(std::move(arguments))[0].toTensor().item(); }

 private:
  const Form* form_;
};

c10::Stack nonzero(Values x) {
  static const EngineOp count("count_nonzero", 2);
  static const EngineOp find("nonzero_static", 3, 1, StrideRule::ColumnMajor);
  return find({x[0], count.read({x[0], {}}), -1});
}

c10::Stack masked_select(Values x) {
  static const EngineOp count("weft.masked_count", 2);
  static const EngineOp select("weft.masked_select", 3);
  return select({x[0], x[1], count.read({x[0], x[1]})});
}

c10::Stack repeat_interleave(Values x) {
  static const EngineOp total("sum", 2);
  static const EngineOp repeat("repeat_interleave.Tensor", 2);
  return repeat({x[0], x[1].isNone() ? c10::IValue(total.read({x[0], {}})) : x[1]});
}

c10::Stack bincount(Values x) {
  static const EngineOp length("weft.bincount_length", 2);
  static const EngineOp tally("weft.bincount", 3);
  return tally({x[0], x[1], length.read({x[0], x[2]})});
}

c10::Stack matrix_exp(Values x) {
  static const EngineOp squarings("weft.matrix_exp_squarings", 1);
  static const EngineOp exponential("weft.matrix_exp", 2);
  return exponential({x[0], squarings.read({x[0]})});
}

// The distinct values, the place of each given one among them, and their counts.
c10::Stack distinct(const c10::IValue& x, bool consecutive, const c10::IValue& axis) {
  static const EngineOp count("weft.unique_count", 3);
  static const EngineOp find("weft.unique", 4, 3);
  c10::Stack results = find({x, consecutive, axis, count.read({x, consecutive, axis})});
  // The CPU has that axis outermost.
  if (axis.isInt()) results[0] = results[0].toTensor().movedim(axis.toInt(), 0).contiguous().movedim(0, axis.toInt());
  return results;
}

// Without an axis, a result that is not asked for is empty.
c10::Stack distinct_elements(const c10::IValue& x, bool consecutive, bool with_inverse, bool with_counts) {
  c10::Stack results = distinct(x, consecutive, {});
  if (!with_inverse) results[1] = results[1].toTensor().new_empty({0});
  if (!with_counts) results[2] = results[2].toTensor().new_empty({0});
  return results;
}

c10::Stack unique_consecutive(Values x) {
  return x[3].isNone() ? distinct_elements(x[0], true, x[1].toBool(), x[2].toBool()) : distinct(x[0], true, x[3]);
}

c10::Stack are_equal(Values x) {
  static const EngineOp equal("weft.equal", 2);
  TORCH_CHECK(x[0].toTensor().device() == x[1].toTensor().device(),
              "equal: Expected all tensors to be on the same device, but got ", x[0].toTensor().device(), " and ",
              x[1].toTensor().device());
  return {equal.read({x[0], x[1]})};
}

c10::Stack assert_nonzero(Values x) {
  TORCH_CHECK(x[0].toTensor().is_nonzero(), x.size() > 1 ? x[1].toStringRef() : "got zero, expected another value");
  return {};
}

class CountingKernel final : public c10::OperatorKernel {
 public:
  // It may give more results than the op has.
  using Compute = c10::Stack (*)(Values arguments);

  explicit CountingKernel(Compute compute) : compute_(compute) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, c10::Stack* stack) const {
    const c10::FunctionSchema& schema = op.schema();
    const Values arguments = std::span(*stack).last(schema.arguments().size());
    for (size_t i = 0; schema.arguments().back().is_out() && i + 1 < arguments.size(); ++i) {
      if (arguments[i].isTensor()) at::assert_no_overlap(arguments.back().toTensor(), arguments[i].toTensor());
    }
    c10::Stack results;
    try {
      results = compute_(arguments);
    } catch (const Error& unsupported) {
      return fall_back(op, *stack, unsupported.what());
    }
    results.resize(schema.returns().size());
    if (schema.arguments().back().is_out()) results[0] = written_to(arguments.back().toTensor(), results[0].toTensor());
    stack->resize(stack->size() - arguments.size());
    stack->insert(stack->end(), results.begin(), results.end());
  }

 private:
  static at::Tensor written_to(const at::Tensor& out, const at::Tensor& result) {
    TORCH_CHECK(out.dtype() == result.dtype() && out.device() == result.device(), "got an out= tensor of ", out.dtype(),
                " on ", out.device(), ", expected ", result.dtype(), " on ", result.device());
    at::native::resize_output(out, result.sizes());
    return out.copy_(result);
  }

  Compute compute_;
};

bool is_mask(const at::Tensor& index) { return index.scalar_type() == c10::kBool || index.scalar_type() == c10::kByte; }

}  // namespace

bool masks_to_positions(const at::Tensor& table, c10::IValue& indices) {
  c10::List<std::optional<at::Tensor>> positions;
  bool found = false;
  for (const c10::IValue& item : indices.toListRef()) {
    const auto index = item.toOptional<at::Tensor>();
    if (!index || !index->defined() || !is_mask(*index)) {
      positions.push_back(index);
      continue;
    }
    const size_t axis = positions.size();
    TORCH_CHECK_INDEX(
        axis + index->dim() <= table.sizes().size() && table.sizes().slice(axis, index->dim()) == index->sizes(),
        "The shape of the mask ", index->sizes(), " does not match the shape of the indexed tensor ", table.sizes(),
        " from index ", axis, " on");
    for (const at::Tensor& column : index->nonzero().unbind(1)) positions.push_back(column);
    found = true;
  }
  if (found) indices = positions;
  return found;
}

void register_counting_ops(torch::Library& aten) {
  const auto add = [&](std::initializer_list<const char*> names, CountingKernel::Compute compute) {
    for (const char* name : names) {
      aten.impl(name, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<CountingKernel>(compute)));
    }
  };
  add({"nonzero", "nonzero.out"}, nonzero);
  add({"masked_select", "masked_select.out"}, masked_select);
  add({"repeat_interleave.Tensor", "repeat_interleave.Tensor_out"}, repeat_interleave);
  add({"bincount"}, bincount);
  add({"linalg_matrix_exp"}, matrix_exp);
  add({"_unique"}, [](Values x) { return distinct_elements(x[0], false, x[2].toBool(), false); });
  add({"_unique2"}, [](Values x) { return distinct_elements(x[0], false, x[2].toBool(), x[3].toBool()); });
  add({"unique_dim"}, [](Values x) { return distinct(x[0], false, x[1]); });
  add({"unique_dim_consecutive"}, [](Values x) { return distinct(x[0], true, x[1]); });
  add({"unique_consecutive"}, unique_consecutive);
  add({"equal"}, are_equal);
  add({"_assert_async", "_assert_async.msg"}, assert_nonzero);
}

}  // namespace weft::shim
