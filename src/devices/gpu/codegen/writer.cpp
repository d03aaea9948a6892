#include "devices/gpu/codegen/writer.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/error.h"
#include "devices/gpu/codegen/draft.h"
#include "ops/reference.h"

namespace weft::gpu {
namespace {

// The lowest offset from the first element, and one past the highest.
std::pair<int64_t, int64_t> bounds_of(const Access& access) {
  int64_t low = 0;
  int64_t high = 1;
  for (const Axis& axis : access.axes) {
    for (const Run& run : axis) (run.stride < 0 ? low : high) += (run.size - 1) * run.stride;
  }
  return {low, high};
}

}  // namespace

Operand StepCode::scratch(DType dtype, const Dims& sizes) {
  Operand operand = buffers.add_temporary(-1, dtype, Layout::contiguous(sizes), false);
  scratch_buffers.push_back(operand.buffer);
  return operand;
}

void Writer::add(std::string_view pattern, Pieces pieces) { (body_ += fill(pattern, pieces)) += '\n'; }

std::string Writer::let(std::string_view type, std::string_view pattern, Pieces pieces) {
  std::string variable = fill("v$0", {names_++});
  add("const $0 $1 = $2;", {type, variable, fill(pattern, pieces)});
  return variable;
}

void Writer::repeat(std::string_view variable, int64_t count) {
  add(target().is_cpu ? "#pragma unroll 1" : "#pragma unroll");
  add("for (int $0 = 0; $0 < $1; ++$0) {", {variable, count});
}

void Writer::define(const std::string& source) { definitions_.insert(source); }

void Writer::share(const std::string& name, const std::string& type, int64_t element_bytes, int64_t count) {
  Shared& array = shared_[name];
  array = {type, element_bytes, std::max(array.count, count)};
}

std::string Writer::groups(int64_t count) {
  groups_ = count;
  reach(count, target().group_size());
  return "GROUP";
}

std::string Writer::threads(int64_t count) {
  groups(ceil_div(count, target().group_size()));
  std::string thread = let("I", "GROUP * GROUP_SIZE + THREAD");
  add("if ($0 >= $1) return;", {thread, size(count)});
  return thread;
}

Names Writer::thread_for_each(const Layout& layout) {
  const Dims order = axes_by_stride(layout.strides);
  Dims sizes;
  for (const int64_t d : order) sizes.push_back(layout.sizes[d]);
  const Names ordered = split(threads(element_count(sizes)), sizes);
  Names at(order.size());
  for (size_t i = 0; i < order.size(); ++i) at[order[i]] = ordered[i];
  return at;
}

std::string Writer::size(int64_t value) {
  reach(value);
  return arguments_.size(value);
}

void Writer::name(std::string_view variable, int64_t value) { add("const I $0 = $1;", {variable, size(value)}); }

void Writer::reach(int64_t a, int64_t b) {
  largest_index_ = std::max(largest_index_, std::abs(static_cast<double>(a) * static_cast<double>(b)));
}

void Writer::reach(const Operand& operand) {
  const auto [low, high] = bounds_of(operand.access);
  reach(high - low);
}

std::string Writer::quotient(const std::string& index, int64_t divisor) {
  reach(divisor);
  return let("I", "quotient($0, $1, $2)",
             {index, arguments_.size(divisor, &Divisor::factor), arguments_.size(divisor, &Divisor::shift)});
}

std::string Writer::divide(std::string& index, int64_t divisor) {
  const std::string whole = std::exchange(index, quotient(index, divisor));
  return let("I", "$0 - $1 * $2", {whole, index, size(divisor)});
}

Names Writer::split(const std::string& index, const Dims& sizes) {
  reach(element_count(sizes));
  Names at(sizes.size(), "0");
  const size_t outermost = std::ranges::find_if(sizes, [](int64_t n) { return n > 1; }) - sizes.begin();
  std::string rest = index;
  for (size_t d = sizes.size(); d-- > outermost + 1;) {
    if (sizes[d] != 1) at[d] = divide(rest, sizes[d]);
  }
  if (outermost < sizes.size()) at[outermost] = rest;
  return at;
}

void Writer::declare_split(std::string index, const std::vector<std::pair<const char*, int64_t>>& axes) {
  for (size_t d = axes.size() - 1; d > 0; --d) add("const I $0 = $1;", {axes[d].first, divide(index, axes[d].second)});
  add("const I $0 = $1;", {axes[0].first, index});
}

std::string Writer::offset(const Names& at, const Dims& strides) {
  Names terms;
  for (size_t d = 0; d < at.size(); ++d) {
    if (at[d] != "0") terms.push_back(fill("$0 * $1", {at[d], size(strides[d])}));
  }
  return join(terms, " + ", "0");
}

std::string Writer::offset(const std::string& index, const Axis& axis) {
  // An axis of size 1 is written like any other, so that it needs no kernel of its own.
  if (axis.empty()) return offset(Names{index}, Dims{0});
  Layout runs;
  for (const Run& run : axis) {
    runs.sizes.push_back(run.size);
    runs.strides.push_back(run.stride);
  }
  return offset(split(index, runs.sizes), runs.strides);
}

std::string Writer::pointer(const Operand& operand, std::string_view element_type) {
  check(operand.buffer != kNoBuffer, "a kernel got an operand that has no memory");
  const size_t parameter = arguments_.buffer(operand.buffer);
  reach(operand);
  const auto [low, high] = bounds_of(operand.access);
  const int64_t bytes = size_of(stored(operand.dtype));
  const int64_t first = operand.access.offset;
  const std::string start =
      arguments_.word(word::Start{parameter, first * bytes, (first + low) * bytes, (first + high) * bytes});
  std::string variable = fill("p$0", {names_++});
  pointers_ += fill("GLOBAL $0* const $1 = (GLOBAL $0*)(b$2 + $3);\n",
                    {element_type, variable, static_cast<int64_t>(parameter), start});
  return variable;
}

Array Writer::array(const Operand& operand) {
  if (const HostValue* number = host().find(operand.buffer)) return {type(operand.dtype), value(*number), {}};
  return array(operand, ElementForm::of_values(stored(operand.dtype)));
}

std::pair<Array, Array> Writer::arrays_to_copy(const Operand& to, const Operand& from) {
  if (host().find(from.buffer) != nullptr) return {array(to), array(from)};
  const ElementForm bits = ElementForm::of_bits(stored(to.dtype));
  return {array(to, bits), array(from, bits)};
}

std::string Writer::load(const Operand& operand, const Names& at) {
  const Array elements = array(operand);
  return elements.load(offset(at, operand.access.layout().strides));
}

void Writer::store(const Operand& operand, const Names& at, const std::string& value) {
  if (operand.buffer == kNoBuffer) return;
  const Array elements = array(operand);
  add(elements.store(offset(at, operand.access.layout().strides), value));
}

std::string Writer::value(const HostValue& value) {
  const DType held = compute(value.dtype());
  const bool is_constant = value.body.size() == 1 && value.inputs().empty();
  std::string bits =
      is_constant ? arguments_.constant(value.evaluate(held, {})) : arguments_.word(word::Number{value, held});
  if (held == DType::I64) return bits;
  return fill(held == DType::F32 ? "float_of_bits((u32)$0)" : "double_of_bits($0)", {bits});
}

std::string Writer::random(int64_t stream, const std::string& index) {
  define(random_source());
  return let("float", "random_float((u64)$0, (u64)($1))", {arguments_.word(word::RandomKey{stream}), index});
}

std::string Writer::convert(const std::string& value, DType from, DType to) {
  if (stored(from) == stored(to) || compute(from) == stored(to)) return value;
  const bool truncates = is_integer(to) && compute(from) != DType::I64;
  const ElementForm form = ElementForm::of_values(stored(to));
  const std::string_view truncation = to == DType::I64 || to == DType::U8 ? "TO_I64($0)" : "TO_I32($0)";
  return let(type(to), form.widen, {fill(form.narrow, {truncates ? fill(truncation, {value}) : value})});
}

std::string Writer::apply(const ElementOp& op, DType dtype, const Names& operands) {
  const ElementSource::Function& function = elements_.define(op, compute(dtype));
  if (!function.may_fail) return let(type(dtype), "$0($1)", {function.name, join(operands, ", ")});
  const std::string broken = fill("broken$0", {names_++});
  add("i64 $0 = 0;", {broken});
  std::string result = let(type(dtype), "$0(&$1, $2)", {function.name, broken, join(operands, ", ")});
  add("if ($0 != 0) $1", {broken, report(Fault::Element, broken, "0")});
  return result;
}

std::string Writer::apply(std::string_view op, DType dtype, const Names& operands) {
  return apply(element_op(op), dtype, operands);
}

std::string Writer::report(Fault fault, const std::string& index, const std::string& bound) {
  return fill("report((GLOBAL i64*)fault_bytes, (int)$0 << $1 | $2, $3, $4);",
              {arguments_.fault_origin(), kFaultBits, static_cast<int>(fault), index, bound});
}

void Writer::finish(std::string kernel_name) {
  std::string arrays;
  int64_t shared_bytes = 0;
  for (const auto& [variable, array] : shared_) {
    arrays += fill("LOCAL $0 $1[$2];\n", {array.type, variable, array.count});
    shared_bytes += array.element_bytes * array.count;
  }
  if (shared_bytes > target().local_bytes) {
    fail(ErrorKind::Unsupported, "a kernel needs ", shared_bytes, " bytes of local memory, but the device has ",
         target().local_bytes);
  }

  const bool wide_indices = largest_index_ > static_cast<double>(target().largest_narrow_index);
  std::string before = fill("#define GROUP_SIZE $0\n$1$2$3", {target().group_size(), target().dialect->definitions(),
                                                              prelude(wide_indices), elements_.definitions()});
  for (const std::string& definition : definitions_) before += definition;
  const auto draft = std::make_shared<const Draft>(
      Draft{std::move(before), arrays, pointers_ + body_, wide_indices, groups_, std::move(arguments_)});
  step_.launches.emplace_back(launch_of(std::array{draft.get()}, target())).draft = draft;
  step_.kernel_names.push_back(std::move(kernel_name));
}

}  // namespace weft::gpu
