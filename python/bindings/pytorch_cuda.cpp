#include "pytorch_cuda.h"

#include <algorithm>

#include "core/error.h"
#include "devices/offered.h"
#include "tensors.h"

namespace weft::python {
namespace {

// The rest of DLPack's table. These two functions need no GIL.
using SetError = void (*)(void* context, const char* kind, const char* message);
using Allocate = int (*)(dlpack::View* like, dlpack::Managed** made, void* context, SetError set_error);
struct WholeExchange {
  dlpack::Exchange start;
  int (*current_stream)(int32_t device_type, int32_t device_index, void** stream);
};

void* current_stream(int gpu) {
  void* stream = nullptr;
  const int failed = reinterpret_cast<const WholeExchange&>(exchange()).current_stream(Place::kCuda, gpu, &stream);
  check(failed == 0, "PyTorch has no current stream for cuda:", gpu);
  return stream;
}

Storage allocate_on(int gpu, int64_t bytes) {
  int64_t size = std::max<int64_t>(bytes, 1);
  dlpack::View like{.device_type = Place::kCuda,
                    .device_index = gpu,
                    .rank = 1,
                    .dtype = dlpack::DataType::of(DType::U8),
                    .sizes = &size};
  dlpack::Managed* made = nullptr;
  std::string message;
  const SetError keep = [](void* kept, const char*, const char* what) { *static_cast<std::string*>(kept) = what; };
  if (reinterpret_cast<Allocate>(exchange().allocate)(&like, &made, &message, keep) != 0) {
    fail(ErrorKind::Memory, "PyTorch could not allocate ", bytes, " bytes on cuda:", gpu, ". ", message);
  }
  return {static_cast<char*>(made->view.data) + made->view.byte_offset, [made](void*) { made->release(made); }};
}

}  // namespace

const Device& pytorch_cuda_device(int gpu) {
  check(is_cuda_named(), "got a tensor on cuda:", gpu, ", but WEFT_DEVICES does not name cuda");
  exchange();  // looked up while the GIL is held
  return borrowed_cuda_device(gpu, {current_stream, allocate_on});
}

Tf32 pytorch_tf32() {
  const auto allows = [](const char* op) { return Torch::get().get_fp32_precision("cuda", op).equal(nb::str("tf32")); };
  return {allows("matmul"), allows("conv")};
}

}  // namespace weft::python
