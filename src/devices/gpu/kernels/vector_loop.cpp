#include "devices/gpu/kernels/vector_loop.h"

#include <algorithm>

#include "devices/gpu/kernels/loop_body.h"

namespace weft::gpu {
namespace {

constexpr int64_t kWidestAccess = 16;
constexpr int64_t kNarrowestVector = 4;

bool is_moved_whole(const HostValues& host, const Instruction& load, int64_t axis) {
  return load.kind == Instruction::Kind::Load && load.place.strides[axis] != 0 &&
         host.find(load.place.buffer) == nullptr;
}

// One operand's elements at the thread's positions, in registers. The row ends after `left` of them.
// They are packed into words by shifts: of a union, compilers make 128-bit integers, which not every driver takes.
class HeldVector {
 public:
  HeldVector(Writer& w, const Loop& loop, const Place& place, DType dtype, const Names& first, int64_t width,
             std::string name)
      : w_(w),
        form_(form_in(w, loop, dtype)),
        bits_type_(ElementForm::of_bits(w.stored(dtype)).memory_type),
        element_bytes_(size_of(w.stored(dtype))),
        width_(width),
        name_(std::move(name)) {
    w.add("$0 $1[$2];\nGLOBAL $0* const $1_at = $3 + $4;",
          {form_.memory_type, name_, width, w.pointer(operand_at(loop, place, dtype), form_.memory_type),
           loop_offset(w, first, place.strides)});
  }

  Array elements() const { return form_.array(name_); }

  void load() const {
    open_words();
    for (int64_t i = 0; i < words(); ++i) w_.add("word$0 = ((GLOBAL $1*)$2_at)[$0];", {i, word_type(), name_});
    for (int64_t i = 0; i < width_; ++i) {
      const int64_t byte = i * element_bytes_;
      const std::string bits = element_bytes_ == 8 ? fill("(u64)$1 << 32 | $0", {part_at(byte), part_at(byte + 4)})
                                                   : fill("$0 >> $1", {part_at(byte), byte % 4 * 8});
      w_.add(is_float_in_memory() ? "$0[$1] = $2_of_bits($3);" : "$0[$1] = ($2)($3);",
             {name_, i, form_.memory_type, bits});
    }
    // Past the end it repeats the last element, so that no made-up value can raise a fault.
    close_with_elements("$0[i] = $0_at[lesser(i, left - 1)];");
  }

  void store() const {
    open_words();
    for (int64_t byte = 0; byte < bytes(); byte += 4) {
      Names terms;
      for (int64_t at = byte; at < byte + 4; at += element_bytes_) {
        terms.push_back(
            fill("(u32)($0 >> $1) << $2", {bits_of(at / element_bytes_), at % element_bytes_ * 8, at % 4 * 8}));
      }
      w_.add("$0 = $1;", {part_at(byte), join(terms, " | ")});
    }
    for (int64_t i = 0; i < words(); ++i) w_.add("((GLOBAL $1*)$2_at)[$0] = word$0;", {i, word_type(), name_});
    close_with_elements("if (i < left) $0_at[i] = $0[i];");
  }

 private:
  int64_t bytes() const { return width_ * element_bytes_; }
  int64_t words() const { return ceil_div(bytes(), kWidestAccess); }
  // OpenCL and CUDA give these types the same names, and align them to their sizes.
  const char* word_type() const { return bytes() == 4 ? "u32" : bytes() == 8 ? "uint2" : "uint4"; }
  bool is_float_in_memory() const { return form_.memory_type == "float" || form_.memory_type == "double"; }

  // The 32 bits of the words that hold this byte.
  std::string part_at(int64_t byte) const {
    constexpr const char* kParts[] = {".x", ".y", ".z", ".w"};
    return fill("word$0$1", {byte / kWidestAccess, bytes() == 4 ? "" : kParts[byte % kWidestAccess / 4]});
  }

  std::string bits_of(int64_t element) const {
    return fill(is_float_in_memory() ? "($0)bits_of_$3($1[$2])" : "($0)$1[$2]",
                {bits_type_, name_, element, form_.memory_type});
  }

  void open_words() const {
    w_.add("if (left >= $0 && (size_t)$1_at % sizeof($2) == 0) {", {width_, name_, word_type()});
    for (int64_t i = 0; i < words(); ++i) w_.add("$0 word$1;", {word_type(), i});
  }

  void close_with_elements(std::string_view move_one) const {
    w_.add("} else {");
    w_.repeat("i", width_);
    w_.add(move_one, {name_});
    w_.add("}\n}");
  }

  Writer& w_;
  ElementForm form_;
  std::string bits_type_;
  int64_t element_bytes_;
  int64_t width_;
  std::string name_;
};

}  // namespace

int64_t vector_width(const StepCode& step, const Loop& loop, int64_t axis) {
  std::vector<const Place*> places;
  int64_t largest_element = 1;
  const auto add = [&](const Place& place, DType dtype) {
    places.push_back(&place);
    largest_element = std::max(largest_element, size_of(step.target.stored(dtype)));
  };
  for (const Instruction& instruction : loop.body) {
    if (instruction.kind == Instruction::Kind::Result) return 1;
    if (is_moved_whole(step.host, instruction, axis)) add(instruction.place, instruction.dtype);
  }
  for (const Store& store : loop.stores) {
    if (!store.reduction) add(store.place, loop.body[store.value].dtype);
  }
  if (largest_element >= kWidestAccess) return 1;

  // With several rows, each must start as the first does, or most of them would not be aligned.
  const auto fits = [&](int64_t width) {
    if (loop.sizes.size() > 1 && loop.sizes[axis] % width != 0) return false;
    return std::ranges::all_of(places, [&](const Place* place) {
      const auto keeps_alignment = [&](int64_t stride) { return stride % width == 0; };
      return place->strides[axis] == 1 &&
             std::ranges::count_if(place->strides, keeps_alignment) == std::ssize(loop.sizes) - 1;
    });
  };
  if (2 * kNarrowestVector * largest_element <= kWidestAccess && fits(2 * kNarrowestVector))
    return 2 * kNarrowestVector;
  return fits(kNarrowestVector) ? kNarrowestVector : 1;
}

void write_vectors(Writer& w, const Loop& loop, Names at, int64_t axis, int64_t width, Names given) {
  given.resize(loop.body.size());
  for (int64_t i = 0; i < std::ssize(loop.body); ++i) {
    const Instruction& load = loop.body[i];
    if (!is_moved_whole(w.host(), load, axis)) continue;
    const HeldVector input(w, loop, load.place, load.dtype, at, width, fill("input$0", {i}));
    input.load();
    given[i] = fill("($0)", {input.elements().load("item")});
  }
  std::vector<HeldVector> outputs;
  std::vector<Array> results;
  for (int64_t i = 0; i < std::ssize(loop.stores); ++i) {
    const Store& store = loop.stores[i];
    const DType dtype = loop.body[store.value].dtype;
    if (store.reduction) {
      w.add("$0 $1[$2];", {w.type(dtype), held_values(i), width});
      results.push_back(ElementForm{}.array(held_values(i)));
    } else {
      results.push_back(outputs.emplace_back(w, loop, store.place, dtype, at, width, fill("output$0", {i})).elements());
    }
  }

  w.repeat("item", width);
  at[axis] = w.let("I", "$0 + lesser(item, left - 1)", {at[axis]});
  LoopBody body(w, loop, at, {}, std::move(given));
  for (size_t i = 0; i < results.size(); ++i) w.add(results[i].store("item", body.value(loop.stores[i].value)));
  w.add("}");
  for (const HeldVector& output : outputs) output.store();
}

void write_vector_loop(Writer& w, const Loop& loop, int64_t width) {
  Dims vectors = loop.sizes;
  vectors.back() = ceil_div(vectors.back(), width);
  const std::string thread = w.threads(element_count(vectors));
  // A single row is not split, so that a short one needs no kernel of its own.
  Names at = vectors.size() > 1 ? w.split(thread, vectors) : Names{thread};
  w.add("const I first = $0 * $1, left = $2 - first;", {at.back(), width, w.size(loop.sizes.back())});
  at.back() = "first";
  write_vectors(w, loop, at, std::ssize(at) - 1, width);
}

}  // namespace weft::gpu
