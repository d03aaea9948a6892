#include "devices/cpu/kernels/factories.h"

namespace weft::cpu::HWY_NAMESPACE {

std::unique_ptr<Kernel> make_winograd(const KernelRequest& /*request*/) { return nullptr; }

}  // namespace weft::cpu::HWY_NAMESPACE
