// Products by a weight in the panels of ops/quantization.h. The weight is decoded as it is read, and never stored.
#include "devices/gpu/kernels/live_count.h"
#include "devices/gpu/kernels/matmul.h"
#include "devices/gpu/kernels/thin_product.h"
#include "devices/gpu/kernels/wide_reader.h"
#include "ops/quantization.h"

namespace weft::gpu {
namespace {

constexpr int64_t kQuadsInBlock = kBlockDepth / kQuad;
// A vector of codes holds a word for each of so many columns.
constexpr int64_t kColumnsInVector = 4;

// It avoids the slow conversion unit.
constexpr const char* kByteFunctions = R"(FUNCTION float float_of_byte(u32 word, int place) {
  return float_of_bits((word >> 8 * place & 0xffu) ^ 0x4b000080u) - 8388736.0f;
}
)";

// Activations in 8 bits: codes [rows, depth in whole blocks], and scales [rows, blocks].
struct RoundedRows {
  Operand codes;
  Operand scales;
};

// As BlockScale says. A thread makes one word of codes.
RoundedRows add_rounding(StepCode& step, const Product& product) {
  const int64_t blocks = ceil_div(product.depth, kBlockDepth);
  RoundedRows rounded{step.scratch(DType::I8, {product.rows, blocks * kBlockDepth}),
                      step.scratch(DType::F32, {product.rows, blocks})};
  Writer w(step);
  const std::string thread = w.threads(product.rows * blocks * kQuadsInBlock);
  w.declare_split(thread, {{"row", product.rows}, {"block", blocks}, {"quad", kQuadsInBlock}});
  w.name("depth", product.depth);
  declare_live_count(w, "live_rows", product.row_count, product.rows);
  const auto activation = [&](std::string_view place) {
    const std::string k = w.let("I", "block * $0 + $1", {kBlockDepth, place});
    return w.let("float", "$0 < depth ? $1 : 0",
                 {k, product.left.element(w, "0", "row", w.let("I", "lesser($0, depth - 1)", {k}))});
  };
  // Magnitudes are compared as integers, among which a NaN is the greatest.
  w.add("if (row >= live_rows) return;\nu32 top = 0, word = 0;");
  w.repeat("i", kBlockDepth);
  w.add("const u32 magnitude = bits_of_float($0) & 0x7fffffffu;", {activation("i")});
  w.add(R"(top = magnitude > top ? magnitude : top;
}
const float largest = float_of_bits(top), bounded = fmax(largest, float_of_bits(0x03800000u)), inverse = 127 / bounded;)");
  // Adding 1.5 * 2^23 leaves a whole number in the low bits.
  w.repeat("i", kQuad);
  w.add("word |= (bits_of_float(rint($0 * inverse) + 12582912.0f) & 0xffu) << 8 * i;\n}",
        {activation(fill("quad * $0 + i", {kQuad}))});
  w.add("$0[$1] = word;\nif (quad == 0) {", {w.pointer(rounded.codes, "u32"), thread});
  w.store(rounded.scales, {"row", "block"}, "largest == 0 ? 0 : bounded * (1.0f / 127) + largest * 0");
  w.add("}");
  w.finish("round activations");
  return rounded;
}

class PanelReader {
 public:
  explicit PanelReader(const KernelCall& call)
      : codes_(call.inputs[1]),
        scales_(call.inputs[2]),
        offsets_(call.inputs.size() > 3 && !call.inputs[3].access.axes.empty() ? &call.inputs[3] : nullptr),
        span_(depth_of_quad(codes_.dtype)),
        group_depth_(codes_.access.sizes()[1] * span_ / scales_.access.sizes()[1]) {}

  std::string weight(Writer& w, Name column, Name k) const {
    const Names at = table_place(w, column, k);
    std::string code =
        w.let("int", "(int)$0", {w.load(codes_, {at[0], fill("($0 / $1)", {k, span_}), at[2], fill("($0 % 4)", {k})})});
    if (has_nibbles()) code = fill("(($0 >> ($1 & 4) & 15) - $2)", {code, k, kNibbleZero});
    return fill("fma((float)$0, $1, $2)", {code, w.load(scales_, at), offset(w, at)});
  }

  // A thread takes a block of four columns.
  Product::Thin thin_form(const StepCode& step, const Product::Factor& x,
                          const std::optional<RoundedRows>& rounded) const {
    const Dims sizes = codes_.access.sizes();
    const std::optional<Access> rows = codes_.access.reshaped({sizes[0], sizes[1], kPanelColumns * kQuad});
    const bool is_wide = rows && WideReader::fits(step, {codes_.buffer, codes_.dtype, *rows}, 2);
    const auto add_terms = [x, rounded](Writer& w, Name row) {
      rounded ? add_integer_terms(w, *rounded, row) : add_float_terms(w, x, row);
    };
    return {.columns = kColumnsInVector,
            .depth = kBlockDepth,
            .neighbours = kPanelColumns / kColumnsInVector,
            .load = [this, is_wide](Writer& w) { load_block(w, is_wide); },
            .add_terms = add_terms};
  }

 private:
  bool has_nibbles() const { return span_ > kQuad; }
  std::string offset(Writer& w, const Names& at) const { return offsets_ != nullptr ? w.load(*offsets_, at) : "0.0f"; }

  Names table_place(Writer& w, Name column, Name k) const {
    return {w.let("I", "($0) / $1", {column, kPanelColumns}), w.quotient(k, group_depth_),
            w.let("I", "($0) % $1", {column, kPanelColumns})};
  }

  // Declares the words packed[number][j]. Codes that a plan has made may lie in any order, and are then read singly.
  void load_words(Writer& w, Name panel, Name column, bool is_wide) const {
    const int64_t count = kBlockDepth / span_;
    const auto quad = [&](Name number) { return fill("(k / $0 + $1)", {span_, number}); };
    if (is_wide) {
      return WideReader(w, codes_).load("packed", count, [&](Name number) {
        return w.offset({panel, quad(number), column, "0"}, codes_.access.layout().strides);
      });
    }
    w.add("u32 packed[$0][$1] = {{0}};", {count, kColumnsInVector});
    w.repeat("number", count);
    w.repeat("j", kColumnsInVector);
    w.repeat("place", kQuad);
    w.add("packed[number][j] |= ((u32)$0 & 0xffu) << 8 * place;\n}\n}\n}",
          {w.load(codes_, {panel, quad("number"), fill("($0 + j)", {column}), "place"})});
  }

  // Declares codes[quad][j], as words of signed bytes, and scales[j] and offsets[j].
  void load_block(Writer& w, bool is_wide) const {
    w.define(kByteFunctions);
    const Names at = table_place(w, "first_column", "k");
    load_words(w, at[0], at[2], is_wide);
    w.add("u32 codes[$0][$1];\nfloat scales[$1], offsets[$1];", {kQuadsInBlock, kColumnsInVector});
    w.repeat("j", kColumnsInVector);
    const Names own{at[0], at[1], fill("($0 + j)", {at[2]})};
    // A nibble goes to the top of its byte, where one flip of a bit makes it 16 times its code.
    w.add("scales[j] = $0$1;\noffsets[j] = $2;", {w.load(scales_, own), has_nibbles() ? " / 16" : "", offset(w, own)});
    w.repeat("quad", kQuadsInBlock);
    w.add("codes[quad][j] = $0;\n}\n}",
          {has_nibbles() ? "(packed[quad / 2][j] << (1 - quad % 2) * 4 & 0xf0f0f0f0u) ^ 0x80808080u"
                         : "packed[quad][j]"});
  }

  static void add_integer_terms(Writer& w, const RoundedRows& x, Name row) {
    WideReader(w, x.codes).load("row_codes", kQuadsInBlock / 4, [&](Name number) {
      return fill("$0 * $1 + k + $2 * 16", {row, w.size(x.codes.access.sizes()[1]), number});
    });
    const std::string row_scale = w.let("float", "$0", {w.load(x.scales, {row, fill("(k / $0)", {kBlockDepth})})});
    w.repeat("j", kColumnsInVector);
    w.add("int whole_sum = 0;");
    w.repeat("quad", kQuadsInBlock);
    w.add(R"(whole_sum = dot_bytes(row_codes[quad / 4][quad % 4], codes[quad][j], whole_sum);
}
sums[i][j] = fma((float)whole_sum, $0 * scales[j], sums[i][j]);
})",
          {row_scale});
  }

  static void add_float_terms(Writer& w, const Product::Factor& x, Name row) {
    w.repeat("term", kBlockDepth);
    const std::string k = w.let("I", "k + term");
    w.add("if ($0 < depth) {", {k});
    const std::string activation = w.let("float", "$0", {x.element(w, "0", row, k)});
    w.repeat("j", kColumnsInVector);
    w.add(R"(const float weight = fma(float_of_byte(codes[term / 4][j], term % 4), scales[j], offsets[j]);
sums[i][j] = fma($0, weight, sums[i][j]);
}
}
})",
          {activation});
  }

  const Operand& codes_;
  const Operand& scales_;
  const Operand* offsets_;
  int64_t span_;  // the depth in one word of codes
  int64_t group_depth_;
};

}  // namespace

void add_quantized_matmul(StepCode& step, const KernelCall& call, prim::Activations activations,
                          const std::optional<Loop>& epilogue) {
  Product product = product_of_left_matrix(call);
  std::optional<RoundedRows> rounded;
  if (activations == prim::Activations::Rounded) {
    const RoundedRows& x = rounded.emplace(add_rounding(step, product));
    product.left = {true, [&x](Writer& w, Name /*batch*/, Name row, Name k) {
                      return fill(
                          "((float)(int)$0 * $1)",
                          {w.load(x.codes, {row, k}), w.load(x.scales, {row, fill("($0 / $1)", {k, kBlockDepth})})});
                    }};
  }
  const PanelReader panels(call);
  product.right = {false, [&](Writer& w, Name /*batch*/, Name column, Name k) { return panels.weight(w, column, k); }};
  if (product.rows <= kMostThinRows) product.thin = panels.thin_form(step, product.left, rounded);
  add_matrix_product(step, call, product, epilogue);
}

}  // namespace weft::gpu
