// Which graphs cuDNN's manual offers an engine for, on an H100.
#include <algorithm>
#include <set>

#include "emulator/cudnn_graph.h"

namespace weft::emulator {
namespace {

namespace dnn = cuda::dnn;

// For each tensor that a graph writes, how it is made: h is a stored short float, f a stored float32 and n a number.
using Formulas = std::multiset<std::string>;

Formulas formulas_of(const GraphOperations& operations, DType short_float) {
  const std::map<int, const char*> maps{{dnn::kAdd, "add"},    {dnn::kSubtract, "sub"}, {dnn::kMultiply, "mul"},
                                        {dnn::kDivide, "div"}, {dnn::kExp, "exp"},      {dnn::kLog, "log"},
                                        {dnn::kAtLeast, "ge"}, {dnn::kIndex, "index"},  {dnn::kSelect, "select"}};
  const auto stored = [&](const GraphTensor& t) {
    return t.dtype == short_float ? "h" : (t.dtype == DType::F32 ? "f" : "?");
  };
  std::map<int64_t, std::string> made;
  Formulas written;
  for (const GraphOperation& op : operations) {
    std::string formula = op.kind == dnn::kMatmulOp ? "mm" : "transpose";
    if (op.kind == dnn::kReductionOp) formula = op.mode == dnn::kMax ? "max" : "sum";
    if (op.kind == dnn::kPointwiseOp) formula = maps.at(op.mode);
    for (size_t i = 0; i + 1 < op.tensors.size(); ++i) {
      const GraphTensor& t = op.tensors[i];
      formula += text(i == 0 ? "(" : ",", made.contains(t.id) ? made[t.id] : (t.is_number ? "n" : stored(t)));
    }
    const GraphTensor& result = op.tensors.back();
    made[result.id] = formula += ")";
    if (!result.is_virtual) written.insert(text(stored(result), "=", formula));
  }
  return written;
}

struct AttentionPattern {
  bool has_bias, is_causal, drops, shares_keys;

  std::string scores() const { return has_bias ? "add(mul(mm(h,h),n),h)" : "mul(mm(h,h),n)"; }
  std::string masked(const std::string& x) const {
    return is_causal ? text("select(", x, ",n,ge(index(", x, "),index(", x, ")))") : x;
  }
  std::string times(const std::string& x, const char* factor) const {
    return drops ? text("mul(", x, ",", factor, ")") : x;
  }

  Formulas forward() const {
    const std::string s = masked(scores());
    const std::string e = text("exp(sub(", s, ",max(", s, ")))");
    return {text("f=add(max(", s, "),log(sum(", e, ")))"),
            text("h=mm(", times(times(text("div(", e, ",sum(", e, "))"), "h"), "n"), ",h)")};
  }

  Formulas backward() const {
    const auto for_keys = [&](const std::string& x) {
      return text(shares_keys ? "h=sum(" : "h=", "mm(transpose(", x, "),h)", shares_keys ? ")" : "");
    };
    const std::string expected = "mul(sum(mul(h,h)),n)";
    const std::string p = text("exp(", masked(text("sub(", scores(), ",f)")), ")");
    const std::string ds =
        text("mul(", times(text("mul(sub(", times("mm(h,h)", "h"), ",", expected, "),", p, ")"), "n"), ",n)");
    return {"f=" + expected, for_keys(times(times(p, "h"), "n")), for_keys(ds), text("h=mm(", ds, ",transpose(h))")};
  }
};

bool is_attention_pattern(const Formulas& formulas) {
  for (int options = 0; options < 16; ++options) {
    const AttentionPattern pattern{(options & 1) != 0, (options & 2) != 0, (options & 4) != 0, (options & 8) != 0};
    if (formulas == pattern.forward() || formulas == pattern.backward()) return true;
  }
  return false;
}

bool lies_in_order(const GraphTensor& t, const Dims& order) {
  return lies_as(t.layout, Layout::dense(t.layout.sizes, order));
}

// A head's elements are adjacent. They are the last axis, or the one before in a transposed key or value.
bool are_heads(const GraphTensor& t) {
  const auto& [sizes, strides] = t.layout;
  const size_t inner = strides[3] == 1 ? 3 : 2;
  const bool starts_aligned = strides[0] % 8 == 0 && strides[1] % 8 == 0 && strides[5 - inner] % 8 == 0;
  return strides[inner] == 1 && sizes[inner] % 8 == 0 && sizes[inner] <= 256 && starts_aligned;
}

// A bias may be shared by the batch and the heads, but dropout's mask is whole.
bool fits_scores(const GraphTensor& t, const Dims& scores, bool is_bias) {
  for (size_t d = 0; d < 4; ++d) {
    if (t.layout.sizes[d] != scores[d] && !(is_bias && d < 2 && t.layout.sizes[d] == 1)) return false;
  }
  return t.layout.strides[3] == 1;
}

bool has_attention_engine(const GraphOperations& operations) {
  const auto first = std::ranges::find(operations, dnn::kMatmulOp, &GraphOperation::kind);
  if (first == operations.end()) return false;
  const DType dtype = first->tensors[0].dtype;
  if (!is_short_float(dtype) || !is_attention_pattern(formulas_of(operations, dtype))) return false;
  for (const GraphOperation& op : operations) {
    const GraphTensor& x = op.tensors[0];
    if (op.kind == dnn::kMatmulOp && x.layout.sizes[1] % op.tensors[1].layout.sizes[1] != 0) return false;
    for (const GraphTensor& t : op.tensors) {
      if (t.is_virtual || t.is_number) continue;
      if (t.alignment < 16 || t.layout.sizes.size() != 4) return false;
      if (t.dtype == DType::F32) {
        if (!lies_in_order(t, identity_order(4))) return false;
      } else if (op.kind == dnn::kPointwiseOp && x.is_virtual) {
        if (!fits_scores(t, x.layout.sizes, op.mode == dnn::kAdd)) return false;
      } else if (!are_heads(t)) {
        return false;
      }
    }
  }
  return true;
}

bool has_convolution_engine(const GraphOperation& op) {
  const GraphTensor& x = op.tensors[0];
  const GraphTensor& weight = op.tensors[1];
  const GraphTensor& y = op.tensors[2];
  const Dims& filter = weight.layout.sizes;
  const int compute_type = x.dtype == DType::F64 ? dnn::kFloat64 : dnn::kFloat32;
  if (weight.dtype != x.dtype || y.dtype != x.dtype || op.settings->one<int>(dnn::kConvComputeType) != compute_type ||
      filter.size() < 4 || filter.size() > 5 || x.layout.sizes[1] % filter[1] != 0 ||
      filter[0] % (x.layout.sizes[1] / filter[1]) != 0) {
    return false;
  }
  Dims result{x.layout.sizes[0], filter[0]};
  for (size_t d = 2; d < filter.size(); ++d) {
    const auto setting = [&](int attribute) { return op.settings->all<int64_t>(attribute).at(d - 2); };
    const int64_t reach = (filter[d] - 1) * setting(dnn::kConvDilations) + 1;
    result.push_back((x.layout.sizes[d] + 2 * setting(dnn::kConvPaddingBefore) - reach) / setting(dnn::kConvStrides) +
                     1);
  }
  const Dims channels_first = identity_order(filter.size());
  Dims channels_last = channels_first;
  std::rotate(channels_last.begin() + 1, channels_last.begin() + 2, channels_last.end());
  return y.layout.sizes == result && (lies_in_order(weight, channels_first) || lies_in_order(weight, channels_last));
}

}  // namespace

bool has_engine(const GraphOperations& operations) {
  if (std::ranges::none_of(operations, &GraphOperation::is_convolution)) return has_attention_engine(operations);
  return operations.size() == 1 && has_convolution_engine(operations[0]);
}

}  // namespace weft::emulator
