#include "devices/cpu/routine.h"

#include <algorithm>

namespace weft::cpu {
namespace {

constexpr int64_t kFewestForVectors = 8;

class RoutineKernel final : public Kernel {
 public:
  RoutineKernel(KernelRequest request, std::string name, RoutineFunction* function, KernelFactory make_kernel)
      : request_(std::move(request)), name_(std::move(name)), function_(function), make_kernel_(make_kernel) {}

  std::string name() const override { return name_; }

  void run(const Launch& launch) const override {
    function_({request_.primitive, tensors(request_.inputs, launch.inputs), tensors(request_.outputs, launch.outputs),
               launch.threads, make_kernel_});
  }

 private:
  static std::vector<Tensor> tensors(const std::vector<OperandSpec>& specs, std::span<void* const> addresses) {
    std::vector<Tensor> all;
    all.reserve(specs.size());
    for (size_t i = 0; i < specs.size(); ++i) all.push_back({specs[i].dtype, specs[i].access.layout(), addresses[i]});
    return all;
  }

  KernelRequest request_;
  std::string name_;
  RoutineFunction* function_;
  KernelFactory make_kernel_;
};

}  // namespace

std::unique_ptr<Kernel> make_routine(const KernelRequest& request, std::string name, RoutineFunction* function,
                                     KernelFactory make_kernel) {
  return std::make_unique<RoutineKernel>(request, std::move(name), function, make_kernel);
}

void* batch_entry(const Tensor& tensor, size_t batch_rank, int64_t index) {
  int64_t offset = 0;
  for (size_t d = batch_rank; d-- > 0; index /= tensor.sizes()[d])
    offset += index % tensor.sizes()[d] * tensor.strides()[d];
  return address_of(tensor, offset);
}

Lines::Lines(std::vector<const Tensor*> tensors, int64_t axis) : tensors_(std::move(tensors)), axis_(axis) {
  Dims order = axes_by_stride(tensors_[0]->strides());
  std::ranges::reverse(order);
  for (const int64_t d : order) {
    Loop loop{tensors_[0]->sizes()[d]};
    if (d == axis || loop.size == 1) continue;
    count_ *= loop.size;
    for (size_t k = 0; k < tensors_.size(); ++k)
      loop.strides[k] = tensors_[k]->data != nullptr ? tensors_[k]->strides()[d] : 0;
    const auto follows = [&](int64_t outer, int64_t inner) { return outer == inner * outer_.back().size; };
    if (!outer_.empty() && std::ranges::equal(loop.strides, outer_.back().strides, follows)) {
      outer_.back().size *= loop.size;
    } else {
      outer_.push_back(loop);
    }
  }
  const auto chosen =
      std::ranges::max_element(outer_, {}, [](const Loop& loop) { return std::min(loop.size, kFewestForVectors); });
  if (chosen == outer_.end()) return;
  across_ = *chosen;
  outer_.erase(chosen);
}

bool Lines::lie_side_by_side() const {
  return across_.size >= kFewestForVectors / 2 &&
         std::abs(across_.strides[0]) < std::abs(tensors_[0]->strides()[axis_]);
}

int64_t Lines::width_for(int64_t least, int64_t most, int threads) const {
  const int64_t even = round_up(ceil_div(count_, threads), least);
  return std::min(across_.size, std::max(least, std::min(most / least * least, even)));
}

Lines::Tile Lines::tile(int64_t index, int64_t width) const {
  const int64_t pieces = ceil_div(across_.size, width);
  const int64_t first = index % pieces * width;
  std::array<int64_t, 4> offsets{};
  index /= pieces;
  for (const Loop& loop : outer_) {
    for (size_t k = 0; k < offsets.size(); ++k) offsets[k] += index % loop.size * loop.strides[k];
    index /= loop.size;
  }
  Tile tile{{}, std::min(width, across_.size - first)};
  for (size_t k = 0; k < tensors_.size(); ++k) {
    const Tensor& tensor = *tensors_[k];
    tile.of[k] = {address_of(tensor, offsets[k] + first * across_.strides[k]), tensor.dtype, tensor.strides()[axis_],
                  across_.strides[k]};
  }
  return tile;
}

}  // namespace weft::cpu
