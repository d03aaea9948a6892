// Kernels that are one function, which makes its small plan as it runs.
#pragma once

#include "core/tensor.h"
#include "devices/cpu/kernel.h"

namespace weft::cpu {

struct RoutineCall {
  const Primitive& primitive;
  std::vector<Tensor> in;
  std::vector<Tensor> out;  // one that is not wanted has no data
  const Threads& threads;
  KernelFactory make_kernel;

  int64_t option(size_t index) const { return std::get<prim::Routine>(primitive).option(index); }

  // Calls work(range) on even shares of `count` items, each of so many element operations.
  void share_out(int64_t count, double operations_each, const auto& work) const {
    const int worth = parts_for(static_cast<double>(count) * operations_each, threads.count(), kMostPartsPerThread);
    const auto parts = static_cast<int>(std::min<int64_t>(worth, count));
    threads.run(parts, [&](int part) { work(share(count, parts, part)); });
  }
};

using RoutineFunction = void(const RoutineCall& call);

std::unique_ptr<Kernel> make_routine(const KernelRequest& request, std::string name, RoutineFunction* function,
                                     KernelFactory make_kernel);

inline void* address_of(const Tensor& tensor, int64_t offset) {
  return tensor.data != nullptr ? static_cast<char*>(tensor.data) + offset * size_of(tensor.dtype) : nullptr;
}

// Of the tensor's dtype. The indices are those of its first axes.
template <class T>
T& element_of(const Tensor& tensor, std::integral auto... indices) {
  int64_t offset = 0;
  [[maybe_unused]] const int64_t* stride = tensor.strides().data();
  ((offset += static_cast<int64_t>(indices) * *stride++), ...);
  return static_cast<T*>(tensor.data)[offset];
}

// Where entry `index` of the first `batch_rank` axes starts, in row-major order.
void* batch_entry(const Tensor& tensor, size_t batch_rank, int64_t index);

// Uninitialised memory of the calling thread.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count) : storage_(allocate_scratch(std::max<int64_t>(count, 1) * int64_t{sizeof(T)})) {}
  T* get() const { return static_cast<T*>(storage_.get()); }
  T& operator[](int64_t index) const { return get()[index]; }

 private:
  Storage storage_;
};

// The lines along one axis of up to four tensors, whose other sizes agree, in bundles of neighbours.
class Lines {
 public:
  // Line j has element i at data + i * along + j * across.
  struct Bundle {
    void* data;
    DType dtype;
    int64_t along;
    int64_t across;
  };
  struct Tile {
    std::array<Bundle, 4> of;
    int64_t width;
  };

  Lines(std::vector<const Tensor*> tensors, int64_t axis);

  int64_t count() const { return count_; }
  // Whether, in the first tensor, enough lines lie side by side for vector code.
  bool lie_side_by_side() const;
  int64_t tile_count(int64_t width) const { return count_ / across_.size * ceil_div(across_.size, width); }
  Tile tile(int64_t index, int64_t width) const;
  // At most `most`, and less if the threads would go idle, but not less than `least` if there are that many.
  int64_t width_for(int64_t least, int64_t most, int threads) const;

 private:
  struct Loop {
    int64_t size = 1;
    std::array<int64_t, 4> strides{};
  };

  std::vector<const Tensor*> tensors_;
  int64_t axis_;
  int64_t count_ = 1;
  Loop across_;
  std::vector<Loop> outer_;  // innermost first
};

}  // namespace weft::cpu
