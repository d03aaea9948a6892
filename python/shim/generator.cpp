#include "generator.h"

#include <ATen/EmptyTensor.h>

#include <array>
#include <atomic>
#include <cstring>

#include "conversions.h"
#include "core/random.h"
#include "session.h"

namespace weft::shim {
namespace {

class CountingGenerator final : public c10::GeneratorImpl {
 public:
  explicit CountingGenerator(int device)
      : GeneratorImpl(torch_device(device), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  uint64_t draw() { return threefry(seed_, offset_++); }

  void set_current_seed(uint64_t seed) override {
    seed_ = seed;
    offset_ = 0;
  }
  uint64_t current_seed() const override { return seed_; }
  void set_offset(uint64_t offset) override { offset_ = offset; }
  uint64_t get_offset() const override { return offset_; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return seed_;
  }

  void set_state(const c10::TensorImpl& given) override {
    at::detail::check_rng_state(given);
    State state{};
    TORCH_CHECK(given.numel() == sizeof state, "got a random state of ", given.numel(), " bytes, expected the ",
                sizeof state, " of a weft generator");
    std::memcpy(&state, given.data(), sizeof state);
    seed_ = state[0];
    offset_ = state[1];
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const State state{seed_, offset_};
    const at::TensorBase bytes = at::detail::empty_cpu({sizeof state}, c10::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state, sizeof state);
    return bytes.getIntrusivePtr();
  }

 private:
  using State = std::array<uint64_t, 2>;

  CountingGenerator* clone_impl() const override {
    auto* copy = new CountingGenerator(device().index());
    copy->set_current_seed(seed_);
    copy->set_offset(offset_);
    return copy;
  }

  std::atomic<uint64_t> seed_{c10::default_rng_seed_val};
  std::atomic<uint64_t> offset_{0};
};

}  // namespace

at::Generator new_generator(int device) { return at::make_generator<CountingGenerator>(checked_index(device)); }

const at::Generator& default_generator(int device) {
  static const auto* const generators = [] {
    auto* made = new std::vector<at::Generator>;
    for (int index = 0; index < device_count(); ++index) made->emplace_back(new_generator(index)).seed();
    return made;
  }();
  return (*generators)[checked_index(device)];
}

uint64_t draw_seed(const std::optional<at::Generator>& given, int device) {
  const at::Generator& generator = given && given->defined() ? *given : default_generator(device);
  TORCH_CHECK(generator.device().is_privateuseone(), "Expected a 'weft' device type for generator but found '",
              generator.device().type(), "'");
  return static_cast<CountingGenerator*>(generator.unsafeGetGeneratorImpl())->draw();
}

}  // namespace weft::shim
