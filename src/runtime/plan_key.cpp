#include "runtime/plan_key.h"

#include <algorithm>

#include "core/error.h"

namespace weft {

PlanKey::PlanKey(const Device& device, std::shared_ptr<const Graph> graph, std::span<const RunValue> inputs,
                 int threads, Optimisations disabled)
    : device_(&device),
      graph_(std::move(graph)),
      threads_(threads),
      disabled_(disabled),
      hash_(mix_hash(graph_->hash(), threads)) {
  check(inputs.size() == graph_->inputs().size(), "got ", inputs.size(), " inputs, expected ", graph_->inputs().size());
  words_.reserve(inputs.size() * 8);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const InputKind kind = graph_->inputs()[i].kind;
    const auto* tensor = std::get_if<Tensor>(&inputs[i]);
    if (kind == InputKind::Size || kind == InputKind::Number) {
      check(tensor == nullptr, "got a tensor for input ", i, ", expected a number");
      const auto& scalar = std::get<Scalar>(inputs[i]);
      words_.insert(words_.end(), {static_cast<int64_t>(scalar.dtype()), kind == InputKind::Size ? scalar.bits() : 0});
      continue;
    }
    if (tensor == nullptr) fail(ErrorKind::Value, "got a number for input ", i, ", expected a tensor");
    const auto& [sizes, strides] = tensor->layout;
    check(sizes.size() == strides.size(), "got sizes ", sizes, " and strides ", strides, " for input ", i,
          ", expected a stride for each size");
    const bool empty = std::ranges::count(sizes, 0) > 0;
    check(empty || tensor->data != nullptr, "got no data for input ", i, " of sizes ", sizes);
    words_.push_back(static_cast<int64_t>(tensor->dtype));
    words_.push_back(std::ssize(sizes));
    for (size_t d = 0; d < sizes.size(); ++d) {
      words_.push_back(sizes[d]);
      words_.push_back(empty || sizes[d] == 1 ? 0 : strides[d]);  // a stride that is never taken does not count
    }
  }
  uint64_t sum = 0;
  for (const int64_t word : words_) sum = sum * 0x100000001b3ULL + static_cast<uint64_t>(word);
  hash_ = mix_hash(hash_, sum);
}

std::vector<RunValue> PlanKey::inputs() const {
  std::vector<RunValue> values;
  auto word = words_.begin();
  for (const GraphInput& input : graph_->inputs()) {
    const auto dtype = static_cast<DType>(*word++);
    const int64_t payload = *word++;
    if (input.kind == InputKind::Size) {
      values.emplace_back(Scalar::load(&payload, dtype));
      continue;
    }
    Tensor tensor{dtype};
    for (int64_t d = 0; d < payload; ++d) {
      tensor.layout.sizes.push_back(*word++);
      tensor.layout.strides.push_back(*word++);
    }
    values.emplace_back(std::move(tensor));
  }
  return values;
}

int64_t PlanKey::bytes() const { return graph_->bytes() + static_cast<int64_t>(words_.capacity() * sizeof(int64_t)); }

bool PlanKey::operator==(const PlanKey& other) const {
  return device_ == other.device_ && threads_ == other.threads_ && disabled_ == other.disabled_ &&
         words_ == other.words_ && (graph_ == other.graph_ || *graph_ == *other.graph_);
}

}  // namespace weft
