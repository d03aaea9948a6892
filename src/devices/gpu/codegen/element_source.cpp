#include "devices/gpu/codegen/element_source.h"

#include <algorithm>
#include <cctype>

#include "core/error.h"
#include "devices/gpu/codegen/fill.h"
#include "ops/element_ops.h"

namespace weft::gpu {
namespace {

using Helpers = std::map<std::string_view, std::string_view>;

// Fine names in C++, but keywords in OpenCL C.
constexpr std::string_view kOpenClKeywords[] = {"constant", "generic", "global", "half", "kernel", "local", "pipe"};

bool is_word_letter(char letter) { return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_'; }

bool starts_number(std::string_view source) {
  const size_t first = source.size() > 1 && source[0] == '.' ? 1 : 0;
  return std::isdigit(static_cast<unsigned char>(source[first])) != 0;
}

// A word, a number or one other character.
std::string_view take_token(std::string_view& source) {
  const bool is_number = starts_number(source);
  const auto continues = [&](size_t i) {
    const bool is_sign = (source[i] == '-' || source[i] == '+') && std::string_view("eEpP").find(source[i - 1]) < 4;
    return is_word_letter(source[i]) || (is_number && (source[i] == '.' || is_sign));
  };
  size_t length = 1;
  while ((is_number || is_word_letter(source[0])) && length < source.size() && continues(length)) ++length;
  const std::string_view token = source.substr(0, length);
  source.remove_prefix(length);
  return token;
}

bool is_float64_literal(std::string_view token) {
  if (!starts_number(token) || token.back() == 'f' || token.back() == 'F') return false;
  return token.find_first_of(token.starts_with("0x") ? "pP" : ".eE") != std::string_view::npos;
}

Helpers split_helpers(std::string_view source) {
  Helpers helpers;
  for (size_t i = 0, first = 0, depth = 0; i < source.size(); ++i) {
    if (source[i] == '{') ++depth;
    if (source[i] != '}' || --depth > 0) continue;
    const std::string_view definition = source.substr(first, i + 1 - first);
    const std::string_view head = definition.substr(0, definition.find('('));
    helpers[head.substr(head.rfind(' ') + 1)] = definition;
    first = i + 1;
  }
  return helpers;
}

const Helpers& helpers_on(DType compute) {
  static const auto* const on_floats = new Helpers(split_helpers(element_helpers().on_floats));
  static const auto* const on_integers = new Helpers(split_helpers(element_helpers().on_integers));
  return compute == DType::I64 ? *on_integers : *on_floats;
}

std::string spelled_in(DType compute, std::string_view token) {
  if (token == "U" && compute == DType::I64) return "u64";
  if (token == "T" || token == "U") return std::string(dtype_info(compute).gpu_type);
  if (compute != DType::F64 && is_float64_literal(token)) return fill("$0f", {token});
  return fill(std::ranges::count(kOpenClKeywords, token) > 0 ? "$0_" : "$0", {token});
}

}  // namespace

const ElementSource::Function& ElementSource::define(const ElementOp& op, DType compute) {
  const auto entry = std::ranges::find(element_entries(), op.name, [](const ElementEntry& e) { return e.op.name; });
  check(op.loop(compute) != nullptr, op.name, " is not defined for ", compute);
  const std::string name = fill("op_$0", {op.name});
  const std::string_view parameters = std::string_view("T a, T b, T c").substr(0, 5 * op.arity - 2);
  const std::string_view value = compute == DType::I64 ? entry->expression.on_integers : entry->expression.on_floats;
  return define(name, fill("T $0($1) { return (T)($2); }", {name, parameters, value}), compute);
}

const ElementSource::Function& ElementSource::define(std::string_view name, std::string_view definition,
                                                     DType compute) {
  Function function{fill("$0_$1", {name, dtype_info(compute).gpu_type})};
  if (const auto known = functions_.find(function.name); known != functions_.end()) return known->second;

  const size_t opening = definition.find('(');
  std::string_view head = definition.substr(0, opening - name.size());
  std::string result_type;
  while (!head.empty()) result_type += spelled_in(compute, take_token(head));

  std::string rest;
  for (std::string_view source = definition.substr(opening + 1); !source.empty();) {
    const std::string_view token = take_token(source);
    const auto helper = helpers_on(compute).find(token);
    if (token == "zero_divisor" || token == "broken_rule") {
      rest += fill(source.starts_with("()") ? "$0(broken" : "$0(broken, ", {token});
      source.remove_prefix(1);
      function.may_fail = true;
    } else if (helper != helpers_on(compute).end() && source.starts_with('(')) {
      const Function& callee = define(helper->first, helper->second, compute);
      rest += fill(callee.may_fail ? "$0(broken, " : "$0(", {callee.name});
      source.remove_prefix(1);
      function.may_fail |= callee.may_fail;
    } else {
      rest += spelled_in(compute, token);
    }
  }
  definitions_ += fill("FUNCTION $0$1($2$3\n",
                       {result_type, function.name, function.may_fail ? "PRIVATE i64* broken, " : "", rest});
  return functions_[function.name] = function;
}

}  // namespace weft::gpu
