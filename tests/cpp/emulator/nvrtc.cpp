// Compiles a kernel's own text with the host compiler. The "cubin" is a length, and then a shared library.
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <mutex>
#include <sstream>

#include "devices/gpu/runtime/disk_cache.h"
#include "emulator/emulator.h"
#include "emulator/kernel_abi.h"
#include "emulator/temporary_file.h"

namespace weft::emulator {
namespace {

constexpr Status kCompilationFailed = 6;

// The checks call the handlers below, so nothing is linked. The process has the C and maths libraries.
constexpr const char* kHostCompiler[] = {"c++",
                                         "-std=c++17",
                                         "-O1",
                                         "-w",
                                         "-fPIC",
                                         "-shared",
                                         "-nostdlib",
                                         "-s",
                                         "-fvisibility=hidden",
                                         "-fno-exceptions",
                                         "-fno-strict-aliasing",
                                         "-ffp-contract=off",
                                         "-fno-math-errno",
                                         "-fsanitize=alignment,bounds",
                                         "-xc++"};

// CUDA C++, as far as Weft uses it. It includes no header, since parsing one takes longer than the kernel.
constexpr std::string_view kBeforeKernel = R"(
static const Hardware* hardware;
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) { hardware->trap("misaligned address"); }
extern "C" void __ubsan_handle_out_of_bounds(void*, void*) { hardware->trap("an index is outside its array"); }
extern "C" char __start_kernel_shared[] __attribute__((weak, visibility("hidden")));
extern "C" char __stop_kernel_shared[] __attribute__((weak, visibility("hidden")));

namespace device {
#define __global__ __attribute__((visibility("hidden")))
#define __device__
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("kernel_shared")))
#define threadIdx (Index{hardware->thread})
#define blockIdx (Index{hardware->block})
#define __syncthreads() hardware->barrier(__COUNTER__)
#define __shfl_xor_sync(mask, value, lanes) shuffle_at(__COUNTER__, mask, value, lanes)
typedef __SIZE_TYPE__ size_t;
struct Index { unsigned x; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };

template <class To, class From> inline To as(From from) {
  To to = 0;
  __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}
template <class T> inline T shuffle_at(int site, unsigned mask, T value, int lanes) {
  return as<T>(hardware->shuffle_xor(site, mask, as<unsigned long long>(value), lanes));
}
inline float __uint_as_float(unsigned x) { return as<float>(x); }
inline unsigned __float_as_uint(float x) { return as<unsigned>(x); }
inline double __longlong_as_double(long long x) { return as<double>(x); }
inline long long __double_as_longlong(double x) { return as<long long>(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline int __dp4a(int a, int b, int sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += (signed char)(a >> shift) * (signed char)(b >> shift);
  return sum;
}
inline int atomicCAS(int* at, int expected, int value) { return __sync_val_compare_and_swap(at, expected, value); }

#define FOR_BOTH(DEFINE, name) DEFINE(float, name, name##f) DEFINE(double, name, name)
#define OF_1(T, name, builtin) inline T name(T a) { return __builtin_##builtin(a); }
#define OF_2(T, name, builtin) inline T name(T a, T b) { return __builtin_##builtin(a, b); }
#define OF_3(T, name, builtin) inline T name(T a, T b, T c) { return __builtin_##builtin(a, b, c); }
#define TEST_OF_1(T, name, builtin) inline bool name(T a) { return __builtin_##name(a); }
)";

constexpr std::pair<const char*, const char*> kMaths[] = {
    {"OF_1",
     "acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 fabs floor lgamma log log10 "
     "log1p log2 rint sin sinh sqrt tan tanh tgamma trunc"},
    {"OF_2", "atan2 copysign fmax fmin fmod hypot nextafter pow"},
    {"OF_3", "fma"},
    {"TEST_OF_1", "isfinite isinf isnan signbit"}};

// Any other PTX fails to compile.
constexpr std::pair<std::string_view, std::string_view> kPtx[] = {
    {R"(asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));)", "value = hardware->widen_half(bits);"},
    {R"(asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));)", "bits = hardware->narrow_half(value);"}};

constexpr std::string_view kAfterKernel = R"(
}

template <class... Parameters> struct Call {
  Call(Parameters... values) { device::weft_kernel(values...); }
};
template <class... Parameters> static Entry entry_of(void (*)(Parameters...)) {
  const int bytes[] = {sizeof(Parameters)...};
  const int pointers = sizeof...(Parameters) - 1;
  return {[](const void* const* next) { Call<Parameters...>{*(const Parameters*)*next++...}; }, pointers,
          bytes[pointers], __start_kernel_shared, __stop_kernel_shared};
}
extern "C" __attribute__((visibility("default"))) Entry connect_kernel(const Hardware* given) {
  hardware = given;
  return entry_of(device::weft_kernel);
}
)";

std::string host_source(std::string kernel) {
  for (const auto& [ptx, played] : kPtx) {
    if (const size_t at = kernel.find(ptx); at != std::string::npos) kernel.replace(at, ptx.size(), played);
  }
  std::string source = "//";
  for (const char* const word : kHostCompiler) source += text(" ", word);
  source += text("\n", kAbiSource, kBeforeKernel);
  for (const auto& [macro, names] : kMaths) {
    std::istringstream words(names);
    for (std::string name; words >> name;) source += text("FOR_BOTH(", macro, ", ", name, ")\n");
  }
  return text(source, "#line 1\n", kernel, kAfterKernel);
}

struct Program {
  std::string source;
  std::string log;
  std::string cubin;

  bool run_compiler() {
    const TemporaryFile input(source);
    const TemporaryFile output;
    const TemporaryFile errors;
    std::vector<const char*> command(std::begin(kHostCompiler), std::end(kHostCompiler));
    command.insert(command.end(), {input.path(), "-o", output.path(), nullptr});
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, errors.path(), O_WRONLY, 0);
    pid_t child = 0;
    const int error =
        posix_spawnp(&child, command[0], &actions, nullptr, const_cast<char* const*>(command.data()), environ);
    posix_spawn_file_actions_destroy(&actions);
    int status = 1;
    if (error == 0) TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
    log = error == 0 ? errors.contents() : text(command[0], " could not be started: ", std::strerror(error));
    if (status != 0) return false;
    const std::string library = output.contents();
    const uint64_t bytes = library.size();
    cubin = std::string(reinterpret_cast<const char*>(&bytes), sizeof bytes) + library;
    return true;
  }

  bool compile() {
    static std::mutex mutex;
    static gpu::DiskCache& cache = *new gpu::DiskCache(gpu::DiskCache::from_settings());
    const std::lock_guard lock(mutex);
    cubin = cache.find(source).value_or("");
    if (!cubin.empty()) return true;
    if (!run_compiler()) return false;
    cache.store(source, cubin);
    return true;
  }
};

Program& program_at(Handle handle) { return *static_cast<Program*>(handle); }

Status give_bytes(char* to, const std::string& bytes) {
  bytes.copy(to, bytes.size());
  return 0;
}

}  // namespace

const cuda::NvrtcApi& nvrtc() {
  static const cuda::NvrtcApi api{
      // The version changes with the text above, so that Weft keeps no binary from before.
      .nvrtcVersion =
          [](int* major, int* minor) {
            *major = 0;
            return give(minor, static_cast<int>(std::hash<std::string>()(host_source("")) % 1000000007));
          },
      .nvrtcGetErrorString = [](Status) { return "the host compiler failed"; },
      .nvrtcCreateProgram = [](Handle* made, const char* source, const char*, int, const char* const*,
                               const char* const*) { return give(made, new Program{host_source(source)}); },
      .nvrtcDestroyProgram =
          [](Handle* program) {
            delete &program_at(*program);
            return give(program, nullptr);
          },
      .nvrtcCompileProgram = [](Handle program, int,
                                const char* const*) { return program_at(program).compile() ? 0 : kCompilationFailed; },
      .nvrtcGetProgramLogSize = [](Handle program,
                                   size_t* bytes) { return give(bytes, program_at(program).log.size()); },
      .nvrtcGetProgramLog = [](Handle program, char* to) { return give_bytes(to, program_at(program).log); },
      .nvrtcGetCUBINSize = [](Handle program, size_t* bytes) { return give(bytes, program_at(program).cubin.size()); },
      .nvrtcGetCUBIN = [](Handle program, char* to) { return give_bytes(to, program_at(program).cubin); }};
  return api;
}

}  // namespace weft::emulator
